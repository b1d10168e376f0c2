"""Drives a real server on 127.0.0.1 as NNFusion does, over the driver's double or with no GPU."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from autosched.backends.cuda.cubins import kernels_of
from autosched.backends.registry import spaces_for
from autosched.db.store import Store
from autosched.measure.records import Verdict
from autosched.spaces.schedule import Schedule
from autosched.workloads.lines import parse_line
from tests.antares import nnfusion
from tests.antares.cases import CASES, CELL, SOFTMAX, dot, expression, recorded
from tests.antares.evaluation import assert_matches, random_inputs
from tests.antares.nnfusion import Operator, ask, assert_compiles, exchange, perf, request_bytes
from tests.cli.test_cluster import cluster  # noqa: F401
from tests.support import AUTOSCHED, autosched, gpu, listed_kernels, stored_trials, wait_for

PREDICTING = "--device", "a100", "--include-predicted"
LIGHT, HEAVY = dot(2, 8, 16), dot(16, 32, 32)
SCATTER = expression("output0[input0[N]] =. input1[N]", ("int64", 4), (4,))
HALF = expression("output0[N] = input0[N] * input0[N]", ("float16", 8))


class Server:
    def __init__(self, *flags):
        self._log = Path(f"server{len(list(Path().glob('server*')))}.log")
        with self._log.open("w") as errors:
            command = [*AUTOSCHED, "serve", "--port", "0", *map(str, flags)]
            self.process = subprocess.Popen(command, stderr=errors)
        wait_for(lambda: "Listening on" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.address = re.search(r"Listening on (127\.0\.0\.1:\d+)", self.log)[1]

    @property
    def log(self):
        return self._log.read_text()

    def status(self, text, steps=4):
        return nnfusion.status(self.address, text, steps)

    def complete(self, *texts, steps=4):
        wait_for(lambda: {self.status(text, steps) for text in texts} == {"completed"}, 240)

    def checked_fetch(self, text, name="Op"):
        response, inputs = ask(self.address, text), random_inputs(text)
        assert response, self.log
        assert_matches(Operator(response, name).run(inputs), text, inputs)
        return response

    def error(self, text, step=None):
        response = exchange(self.address, request_bytes(self.address, text, step))
        head, body = response.split("\r\n\r\n", 1)
        assert head.startswith("HTTP/1.1 500") and body.startswith("[ERROR] ")
        return body

    def assert_declines(self, text, cause):
        assert self.status(text) == "completed"
        assert cause in self.error(text)
        assert re.search(
            f"warning: declined .*{cause}.*\n  {re.escape(repr(text.strip()))}", self.log
        )

    def queue(self):
        return ask(self.address, "", "@").split("\r\n\r\n")[1].splitlines()


@pytest.fixture
def serve():
    servers = []

    def start(*flags):
        servers.append(Server(*flags))
        return servers[-1]

    yield start
    for server in servers:
        server.process.kill()
        server.process.wait()


def states():
    return {k["workload"]: k["status"] for k in listed_kernels(autosched("status", "--json"))}


def plant(monkeypatch, text, fault):
    space = spaces_for(parse_line(text), gpu())[0]
    digest = kernels_of(space.program(space.default))[0].digest
    monkeypatch.setenv("FAKE_GPU_FAULTS", json.dumps({digest: fault}))


def test_the_whole_flow(fake_gpu, serve, connection):
    server = serve("--target", "cuda")
    texts = CELL, LIGHT, SOFTMAX, HEAVY
    untuned = server.checked_fetch(LIGHT)
    assert perf(untuned) is None and "never tuned" in untuned
    assert [server.status(text) for text in texts] == 4 * ["submitted"]
    assert [server.status(text) for text in texts] == 4 * ["tuning"]
    assert perf(ask(server.address, HEAVY, 0)) == (-1, 0, 4)

    # The same kernel in other words, and fewer steps, add nothing.
    ask(server.address, HEAVY.replace("K", "J") + " memcpy", 2)
    queue = server.queue()
    assert len(queue) == 4 and queue[0] == f"Steps: 4; Exprs: {HEAVY.strip()}"
    server.complete(*texts)
    trials = stored_trials()
    store = Store(connection)
    verdict, _ = store.verdict(store.find_kernel(gpu(), parse_line(HEAVY).line))
    assert (verdict.portable.knobs["portable"], verdict.bounded.knobs["portable"]) == (1, 0)
    for text in texts:
        seconds, best_step, planned = perf(server.checked_fetch(text))
        assert 4e-6 < seconds < 1e-4 and 0 <= best_step <= planned == 4
    assert "never compared with the library" in server.log
    assert server.queue() == [] and set(states().values()) == {"completed"}

    server.assert_declines(SCATTER, "scatters")
    server.assert_declines(HALF, "float16")
    assert stored_trials() == trials
    assert server.status(HEAVY, steps=6) == "submitted"
    server.complete(HEAVY, steps=6)
    assert len(stored_trials()) == len(trials) + 2

    wait_for(lambda: len(psutil.Process(server.process.pid).children()) == 1)
    report = autosched("report", "-o", "report.html")
    assert "attached" in report.stdout + report.stderr.lower() and "not" not in report.stderr
    assert "dense 16x32&gt;32" in Path("report.html").read_text()


def test_kill_9_loses_nothing(fake_gpu, no_tracker, serve):
    server = serve()
    assert [server.status(text, 12) for text in (HEAVY, LIGHT)] == 2 * ["submitted"]
    wait_for(lambda: len(stored_trials()) >= 3)
    children = psutil.Process(server.process.pid).children(recursive=True)
    server.process.kill()
    wait_for(
        lambda: not any(c.is_running() and c.status() != psutil.STATUS_ZOMBIE for c in children)
    )
    before = stored_trials()
    assert len(before) < 24 and "interrupted" in states().values()

    server = serve()
    wait_for(lambda: set(states().values()) == {"completed"})  # Nothing was submitted again.
    assert [server.status(text, 12) for text in (HEAVY, LIGHT)] == 2 * ["completed"]
    after = stored_trials()
    assert after[: len(before)] == before and len(after) == len(set(after)) == 24
    server.checked_fetch(HEAVY)


def test_a_kernel_that_cannot_be_built_is_declined_and_spoils_no_other(
    fake_gpu, no_tracker, serve, monkeypatch
):
    plant(monkeypatch, HEAVY, "build_error")
    server = serve()
    server.complete(HEAVY, LIGHT, steps=2)
    server.assert_declines(HEAVY, "cannot build the default schedule")
    server.checked_fetch(LIGHT)
    assert sorted(states().values()) == ["completed", "failed"]

    server.process.terminate()
    assert server.process.wait() == 130
    monkeypatch.delenv("FAKE_GPU_FAULTS")
    server = serve()
    server.complete(HEAVY, steps=2)
    server.checked_fetch(HEAVY)


def test_a_poll_is_answered_while_the_db_is_locked(fake_gpu, no_tracker, serve, connection):
    server = serve()
    server.status(LIGHT)
    with connection.transaction("EXCLUSIVE"):
        assert server.status(LIGHT) == "tuning"
    server.complete(LIGHT)


def test_a_lost_gpu_declines_nothing_and_the_heaviest_kernel_goes_first(
    fake_gpu, no_tracker, serve
):
    server = serve()
    Path("gpu-lost").touch()
    server.status(LIGHT)
    wait_for(lambda: "the queue waits" in server.log)
    assert server.status(LIGHT) == "tuning"
    server.status(HEAVY)
    Path("gpu-lost").unlink()
    server.complete(LIGHT, HEAVY)
    assert stored_trials()[0][0] == 2
    server.checked_fetch(LIGHT)


@pytest.mark.torch
def test_a_winner_is_sent_without_a_doubt(fake_libraries, no_tracker, serve):
    server, (text, _) = serve(), CASES["square, transposed"]
    server.complete(text)
    assert "// autosched:" not in server.checked_fetch(text)
    assert "never compared" not in server.log


def store_verdict(connection, text, *, winner, library_ms, **fields):
    store, workload = Store(connection), parse_line(text)
    space = spaces_for(workload, gpu())[0]
    plain = space.default.knobs | {"split": 1}
    schedules = {
        name: space.refit(plain | {"portable": name == "portable"})
        for name in ("portable", "bounded")
    }
    verdict = Verdict(schedules[winner], 1.0, 3.0, "cuBLAS", library_ms, **schedules, **fields)
    store.add_verdict(store.add_kernel(gpu(), workload.line), None, verdict, 1)


def test_only_what_beats_the_library_as_it_is_sent_is_sent(connection, serve):
    winner, loser, narrow = (dot(8, 16, columns) for columns in (8, 16, 32))
    store_verdict(connection, winner, winner="portable", library_ms=2.0, bounded_ms=1.5)
    store_verdict(connection, narrow, winner="portable", library_ms=1.2, bounded_ms=1.5)
    store_verdict(connection, loser, winner="bounded", library_ms=0.5)
    server = serve("--device", "a100")
    assert perf(server.checked_fetch(winner))[0] == 1.5e-3
    server.assert_declines(narrow, "1.5000 ms against 1.2000 ms")
    server.assert_declines(loser, "slower than the library")
    server.assert_declines(LIGHT, "add --include-predicted")

    # NNFusion would abort if this one were declined.
    fused = loser.replace(
        "output0[N, M] +=! input0", "mediate0[N, K] = input0[N, K]; output0[N, M] +=! mediate0"
    )
    assert "slower than the library" in server.checked_fetch(fused)


def test_predicted_kernels_say_so_and_have_no_time(serve):
    server = serve(*PREDICTING)
    assert "predicted and have never run" in server.log
    for text in (HEAVY, CELL, SOFTMAX):
        assert server.status(text, steps=1000) == "completed"
        response = server.checked_fetch(text)
        assert "predicted" in response and perf(response)[0] == -1
    Path("list.txt").write_text(HEAVY)
    (suggested,) = listed_kernels(autosched("suggest", "list.txt", "--device", "a100", "--json"))
    program = spaces_for(parse_line(HEAVY), gpu())[0].program(Schedule.of(**suggested["schedule"]))
    launches = Operator(ask(server.address, HEAVY)).launches
    assert [(k.grid, k.block) for k in kernels_of(program)] == [(k.grid, k.block) for k in launches]


def test_every_recorded_expression_gets_a_reply_that_compiles_and_is_right(serve):
    texts = [request["expression"] for request in recorded() if "CPU" not in request["flags"]]
    server = serve(*PREDICTING)
    assert_compiles([Operator(server.checked_fetch(t), f"Op{n}") for n, t in enumerate(texts)])


def test_bad_requests_get_an_error_and_harm_nothing(fake_gpu, no_tracker, serve):
    server = serve()
    for step in (None, 0, 5):
        assert "COMPUTE_V1" in server.error("", step)
        assert "is no expression" in server.error("hello", step)
        assert "cannot read" in server.error(LIGHT[:50], step)
        assert "cannot read" in server.error(LIGHT.replace("K", "\udcff"), step)
        assert "over 65,536 characters" in server.error(LIGHT + "x" * 200_000, step)
    for step in ("-1", "many", "9" * 5000, ""):
        assert "STEP must be" in server.error(LIGHT, step)
    assert "cannot fit in memory" in server.error(dot(2**17, 2**17, 8), 5)
    for request in (b"\x16\x03\x01 hello\r\n\r\n", request_bytes(server.address, "x" * 2**21)):
        with suppress(ConnectionError):
            assert " 400 " in exchange(server.address, request)
    assert server.queue() == [] and states() == {} and "Traceback" not in server.log
    server.checked_fetch(LIGHT)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_curl_command_gets_a_kernel(serve):
    server = serve(*PREDICTING)
    command = [
        "curl",
        "-si",
        "--noproxy",
        "*",
        "-X",
        "GET",
        "-H",
        f"COMPUTE_V1: {CELL}",
        "-d",
        "-w",
    ]
    response = subprocess.check_output([*command, server.address], text=True)
    assert response.startswith("HTTP/1.1 200") and "chunked" not in response
    assert list(Operator(response).outputs) == ["output0", "output1"]


def test_it_tunes_on_a_cluster(cluster, fake_gpu, no_tracker, serve):  # noqa: F811
    cluster.scheduler()
    cluster.workers("far", flags=["--target", "cuda"])
    server = serve("--cluster", cluster.address)
    server.complete(HEAVY)
    server.checked_fetch(HEAVY)
    assert "Measuring on far" in server.log and len(stored_trials()) == 4


_BLOCKING_NNFUSION = """
import os, subprocess, sys
for number, text in enumerate(sys.argv[1:]):
    for step in ("0", "3"):
        variables = {"COMPUTE_V1": text, "STEP": step, "BACKEND": "c-cuda", "COMMIT": "force"}
        subprocess.run(f"antares save {number}.c", shell=True, env=os.environ | variables)
sys.exit(7)
"""


def test_the_blocking_mode_leaves_a_real_antares_alone(fake_gpu, no_tracker, monkeypatch):
    real = Path("bin", "antares").absolute()
    real.parent.mkdir()
    real.write_text("#!/bin/sh\necho real\n")
    real.chmod(0o755)
    monkeypatch.setenv("PATH", str(real.parent), prepend=os.pathsep)
    Path("1.c").write_text("an earlier kernel")
    done = autosched("serve", "--", sys.executable, "-c", _BLOCKING_NNFUSION, LIGHT, SCATTER)
    assert done.returncode == 7 and "real" not in done.stdout, done.stderr
    text, inputs = Path("0.c").read_text(), random_inputs(LIGHT)
    assert perf(text)[2] == 3 and "Antares Tuning Completed in " in text
    assert_matches(Operator(text).run(inputs), LIGHT, inputs)
    assert not Path("1.c").exists() and "scatters" in done.stderr
    assert subprocess.check_output(["antares"], text=True) == "real\n"


def test_a_server_that_cannot_start_says_why(serve):
    port = serve(*PREDICTING).address.split(":")[1]
    taken = autosched("serve", *PREDICTING, "--port", port)
    assert taken.returncode == 2 and f"cannot listen on 127.0.0.1:{port}" in taken.stderr
    no_gpu = autosched("serve", "--target", "cuda:99")
    assert no_gpu.returncode == 1 and "--device a100 --include-predicted" in no_gpu.stderr
    on_cpu = autosched("serve", "--target", "cpu")
    assert on_cpu.returncode == 2 and "kernel list" in on_cpu.stderr
