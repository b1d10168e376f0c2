"""Runs the real command on real kernels."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import psutil
import pytest

from autosched import load_kernel, tune
from autosched.db.connection import Connection
from autosched.measure.reference import random_tensors
from autosched.system.versions import installed_tvm
from tests.support import (
    AUTOSCHED,
    POINTWISE,
    SMALL,
    autosched,
    listed_kernels,
    stored_trials,
    wait_for,
    write_list,
)


def all_gone(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def test_tune_then_load_run_and_view():
    path = write_list(SMALL, POINTWISE, SMALL)
    tuned = listed_kernels(autosched("tune", path, "--trials", 6, "--json"))
    assert [(k["workload"], k["count"], k["status"], k["trials"]) for k in tuned] == [
        (SMALL.line, 2, "completed", 6),
        (POINTWISE.line, 1, "completed", 6),
    ]
    for kernel, workload in zip(tuned, (SMALL, POINTWISE), strict=True):
        assert kernel["gflops"] == pytest.approx(workload.flops / kernel["best_ms"] / 1e6)
        assert sum(kernel["stages_ms"].values()) == pytest.approx(kernel["best_ms"])
        assert kernel["library"].startswith("ONNX Runtime") and kernel["library_ms"] > 0
        assert (kernel["cache_mode"], kernel["tvm_version"]) == ("warm", installed_tvm())
        assert (kernel["stop_reason"], kernel["converged"]) == ("trials", False)
    assert listed_kernels(autosched("status", "--json")) == tuned
    assert SMALL.name in autosched("status").stdout

    tensors = random_tensors(SMALL)
    conv = load_kernel(SMALL.line, tensors["weights"], db="kernels.db")
    assert conv.source == "tuned"
    np.testing.assert_allclose(conv(tensors["data"]), SMALL.reference(tensors), atol=1e-4)

    again = tune(path, trials=6, db="kernels.db")
    assert again.new_trials == 0
    # Other tests may have kept the machine busy, and such a verdict is timed again.
    assert tuned[0]["busy"] or again.kernels[0].timed == tuned[0]["timed"]

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*AUTOSCHED, "ui", "--port", str(port), "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as ui:
        try:
            assert f"http://127.0.0.1:{port}" in ui.stdout.readline()
            servers = psutil.Process(ui.pid).children(recursive=True)
            with closing(HTTPConnection("127.0.0.1", port)) as page:
                page.request("GET", f"/api/2.0/mlflow/runs/get?run_id={again.mlflow_run_id}")
                assert b"total_tuned_ms" in page.getresponse().read()
        finally:
            ui.terminate()
    wait_for(lambda: all_gone(servers))


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_stopping_loses_nothing_and_leaves_no_process(stop, code, no_tracker):
    arguments = ["tune", str(write_list(SMALL)), "--trials", "20", "--no-early-stop"]
    with subprocess.Popen(
        [*AUTOSCHED, *arguments],
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        wait_for(lambda: len(stored_trials()) >= 3)
        before, workers = stored_trials(), psutil.Process(run.pid).children(recursive=True)
        os.killpg(run.pid, stop)
        assert "Traceback" not in run.communicate()[1]
    assert run.returncode == code
    assert workers
    wait_for(lambda: all_gone(workers))
    assert listed_kernels(autosched("status", "--json"))[0]["status"] == "interrupted"

    resumed = autosched(*arguments)
    assert resumed.returncode == 0
    assert "is faster on" in resumed.stdout
    assert "warning: this run was not logged to MLflow" in resumed.stderr
    after = stored_trials()
    assert after[: len(before)] == before
    assert len({knobs for _, knobs, _ in after}) == len(after) == 20
    assert {outcome for _, _, outcome in after} <= {"ok", "cut"}


def test_a_failing_write_ends_the_run_cleanly(no_tracker, monkeypatch):
    # Python 3.11 would keep bytecode that the limit cuts short, and fail on it ever after.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    Connection(Path("kernels.db"), create=True).close()
    room = Path("kernels.db").stat().st_size + 8 * 2**10  # Only a few trials fit.

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    result = autosched("tune", write_list(SMALL), "--no-early-stop", preexec_fn=limit_files)
    assert result.returncode == 1
    assert "The trials in it are safe" in result.stderr.splitlines()[-1]
    assert listed_kernels(autosched("status", "--json"))[0]["trials"] == len(stored_trials()) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune", "absent.txt"], "cannot read the kernel list absent.txt"),
        (["tune", "list.txt"], "list.txt, line 2: this kernel cannot fit in memory"),
        (["tune", "list.txt", "--trials", "-1"], "trials must be"),
        (["tune", "list.txt", "--sampler", "grid"], "choose costmodel, tpe, random"),
        (["tune", "list.txt", "--target", "tpu"], "unknown target 'tpu'"),
        (["status"], "no kernel DB at kernels.db"),
        (["ui"], "no runs in"),
    ],
)
def test_bad_input_exits_2_before_anything_is_written(arguments, message, tmp_path):
    write_list(SMALL, replace(SMALL, batch=10**10))
    result = autosched(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["list.txt"]


def test_debug_shows_the_traceback():
    assert "Traceback" in autosched("status", "--debug").stderr
    assert "Traceback" in autosched("--debug", "status").stderr


def test_doctor_runs_a_kernel_and_names_what_is_broken():
    Path("kernels.db").write_text("not a database")
    result = autosched("doctor", "--json")
    failed = [check["name"] for check in json.loads(result.stdout)["checks"] if not check["ok"]]
    assert (result.returncode, failed) == (1, ["kernel DB"])


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("autosched.cli.main", {"numpy", "tvm", "mlflow", "optuna", "lightgbm"}),
        (
            "autosched.commands.tune, autosched.search.loop",
            {"tvm", "distributed", "mlflow", "onnxruntime"},
        ),
    ],
)
def test_heavy_libraries_load_only_where_they_are_used(module, unwanted):
    command = [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"]
    assert not unwanted & set(subprocess.check_output(command, text=True).split())
