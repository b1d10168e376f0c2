"""Tests the cluster with a real scheduler and real workers on 127.0.0.1."""

import json
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from autosched.cluster.link import Address
from autosched.errors import InputError
from tests.measure.test_cuda import TINY
from tests.support import (
    AUTOSCHED,
    DISTANCE,
    POINTWISE,
    SMALL,
    autosched,
    listed_kernels,
    stored_trials,
    wait_for,
    write_list,
)

_OTHER_TVM = (
    "from autosched.cluster import worker; real = worker.versions; "
    "worker.versions = lambda: real() | {'TVM': '0.1'}; "
    "from autosched.cli.main import main; main()"
)


class Cluster:
    def __init__(self):
        self.processes = []

    def start(self, *command, **options):
        log = Path(f"{len(self.processes)}.log")
        with log.open("w") as errors:
            self.processes.append(
                subprocess.Popen(list(map(str, command)), stderr=errors, text=True, **options)
            )
        self.processes[-1].log = log
        return self.processes[-1]

    def scheduler(self, *flags, protocol="tcp"):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.address = f"{protocol}://127.0.0.1:{port}"
        listening = ["--host", self.address, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        process = self.start(sys.executable, "-m", "dask", "scheduler", *listening, *flags)
        wait_for(lambda: "Scheduler at" in process.log.read_text())
        return process

    def workers(self, *names, program=AUTOSCHED, flags=()):
        started = [
            self.start(*program, "worker", self.address, "--name", name, *flags) for name in names
        ]
        wait_for(lambda: all(" offers " in process.log.read_text() for process in started))
        return started

    def tune(self, *flags):
        return self.start(
            *AUTOSCHED,
            "tune",
            "list.txt",
            "--cluster",
            self.address,
            "--json",
            *flags,
            stdout=subprocess.PIPE,
        )


@pytest.fixture
def cluster(no_tracker):
    yield (started := Cluster())
    for process in started.processes:
        with suppress(ProcessLookupError):
            process.kill()
        process.communicate()


def test_a_run_survives_a_lost_worker_and_resumes_after_a_lost_scheduler(cluster):
    write_list(SMALL, POINTWISE)
    scheduler = cluster.scheduler()
    first, _ = cluster.workers("first", "second")
    sockets = psutil.Process(first.pid).net_connections()
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert "listens on tcp://127.0.0.1:" in first.log.read_text()
    cluster.workers("outdated", program=[sys.executable, "-c", _OTHER_TVM])
    run = cluster.tune("--trials", 12, "--no-early-stop")
    wait_for(lambda: len(stored_trials()) >= 6)
    first.kill()
    kernels = json.loads(run.communicate(timeout=120)[0])["kernels"]
    assert [(k["status"], k["trials"]) for k in kernels] == [("completed", 12)] * 2
    assert all(kernel["library_ms"] for kernel in kernels)
    assert len(set(trials := stored_trials())) == len(trials) == 24
    assert {outcome for *_, outcome in trials} <= {"ok", "cut"}
    assert (
        "first (cpu"
        in run.log.read_text().partition("warning: refused the worker outdated: TVM 0.1")[2]
    )

    run = cluster.tune("--trials", 30, "--no-early-stop")
    wait_for(lambda: len(stored_trials()) >= 26)
    scheduler.kill()
    assert run.wait(120) == 1
    assert (
        "error: lost the scheduler" in run.log.read_text()
        and "Traceback" not in run.log.read_text()
    )
    assert "interrupted" in {k["status"] for k in listed_kernels(autosched("status", "--json"))}
    cluster.scheduler()
    cluster.workers("third")
    assert cluster.tune("--trials", 30, "--no-early-stop").wait(120) == 0
    assert len({row[:2] for row in stored_trials()}) == len(stored_trials()) == 60


def test_an_expression_is_tuned_on_a_worker(cluster):
    write_list(DISTANCE)
    cluster.scheduler()
    cluster.workers("only")
    run = cluster.tune("--trials", 3, "--time-budget", 60)
    (kernel,) = json.loads(run.communicate(timeout=120)[0])["kernels"]
    assert (kernel["workload"], kernel["status"]) == (DISTANCE.line, "completed")
    assert [outcome in ("ok", "cut") for *_, outcome in stored_trials()] == [True] * 3


def test_gpu_kernels_build_on_any_worker_and_run_on_the_gpu_over_tls(cluster, fake_gpu):
    subject = ["-subj", "/CN=127.0.0.1", "-keyout", "key.pem", "-out", "cert.pem"]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject],
        check=True,
        capture_output=True,
    )
    tls = ["--tls-ca-file", "cert.pem", "--tls-cert", "cert.pem", "--tls-key", "key.pem"]
    write_list(TINY)
    cluster.scheduler(*tls, protocol="tls")
    (builder,) = cluster.workers("builder", flags=[*tls, "--target", "cpu", "--host", "127.0.0.2"])
    assert "listens on tls://127.0.0.2:" in builder.log.read_text()
    cluster.workers("gpu", flags=[*tls, "--target", "cuda"])
    run = cluster.tune("--target", "cuda", "--trials", 4, *tls)
    (kernel,) = json.loads(run.communicate(timeout=120)[0])["kernels"]
    assert (kernel["device"], kernel["status"], kernel["trials"]) == (
        "NVIDIA A100-SXM4-40GB",
        "completed",
        4,
    )
    assert (
        "Measuring on gpu (cuda:0" in run.log.read_text() and "builder" not in run.log.read_text()
    )


def test_no_scheduler_is_a_clear_error():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = autosched(
            "tune", write_list(SMALL), "--cluster", f"127.0.0.1:{closed.getsockname()[1]}"
        )
    assert done.returncode == 1 and "cannot reach the scheduler" in done.stderr
    assert not Path("kernels.db").exists()


@pytest.mark.parametrize("scheduler", ["localhost", "127.0.0.1:8786", "tls://localhost:1"])
def test_a_worker_beside_its_scheduler_listens_on_loopback(scheduler):
    assert Address(scheduler).listening_host(None) == "127.0.0.1"


def test_an_empty_host_does_not_mean_every_interface():
    with pytest.raises(InputError, match="cannot listen on --host"):
        Address("127.0.0.1").listening_host("")
