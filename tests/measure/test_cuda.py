"""Tests the CUDA runner against the driver's test double and, where there is one, a real GPU."""

import json
import os
import shutil
import subprocess
import sys
import threading
import venv
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from autosched.backends.cuda.batch_timer import _time_kernel
from autosched.backends.cuda.cubins import kernels_of
from autosched.backends.cuda.local_gpus import detect_gpu
from autosched.backends.registry import CUDA, spaces_for
from autosched.db.connection import Connection
from autosched.devices.precision import LOOSEST
from autosched.measure.records import Outcome
from autosched.system.device_lock import device_lock
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.matmul import BatchMatmul, Dense
from autosched.workloads.post_ops import RELU
from tests.support import (
    LARGE,
    ROOT,
    autosched,
    gpu,
    listed_kernels,
    some_schedules,
    timed,
    write_list,
)

TINY = Conv2d(1, 8, (8, 8), 16, (1, 1))
_MEASURE = """
import json, sys
from autosched.backends.registry import CUDA
from autosched.spaces.schedule import Schedule
from tests.measure.test_cuda import TINY
with CUDA.open_runner(CUDA.local_target()) as runner:
    runner._deadline_s = 4
    for schedule in json.loads(sys.argv[1]):
        print(json.dumps(runner.measure(TINY, Schedule.of(**schedule), None).as_dict()), flush=True)
"""


def measure_with_faults(monkeypatch, faults):
    """Returns a trial for each fault and then one of a sound schedule, and the error output."""
    space = spaces_for(TINY, gpu())[0]
    *schedules, sound = map(space.schedule, space.sample(np.random.default_rng(0), len(faults) + 1))
    digests = (kernels_of(space.program(schedule))[0].digest for schedule in schedules)
    monkeypatch.setenv("FAKE_GPU_FAULTS", json.dumps(dict(zip(digests, faults, strict=True))))
    listed = json.dumps([schedule.as_dict() for schedule in (*schedules, sound)])
    done = subprocess.run([sys.executable, "-c", _MEASURE, listed], capture_output=True, text=True)
    return [json.loads(line) for line in done.stdout.splitlines()], done.stderr


def test_each_fault_gets_its_outcome_and_spoils_no_later_trial(fake_gpu, monkeypatch):
    faults = ["build_error", "sticky", "refused", "timeout", "overwrites"]
    trials, errors = measure_with_faults(monkeypatch, faults)
    outcomes = [trial["outcome"] for trial in trials]
    assert outcomes == ["build_error", "run_error", "run_error", "timeout", "wrong", "ok"], errors
    assert "ILLEGAL_ADDRESS" in trials[1]["detail"]
    assert not any(trial["samples_ms"] for trial in trials[:-1])


def test_a_lost_gpu_stops_the_run_and_blames_no_schedule(fake_gpu, monkeypatch):
    trials, errors = measure_with_faults(monkeypatch, ["lost"])
    assert not trials and "finds no usable GPU" in errors


def test_tune_times_short_kernels_and_keeps_a_portable_one(fake_gpu, no_tracker):
    done = autosched("tune", write_list(TINY), "--target", "cuda", "--trials", 5, "--json")
    assert done.returncode == 0, done.stderr
    (kernel,) = json.loads(done.stdout)["kernels"]
    assert (kernel["device"], kernel["trials"]) == (gpu().device.name, 5)
    threads = np.prod([v for k, v in kernel["schedule"]["knobs"].items() if "threads" in k])
    # The double's kernels take about 5 us, and its graphs 4 us more.
    assert kernel["best_ms"] == pytest.approx(
        0.005 * (1 + abs(np.log2(threads / 64)) / 4), rel=0.01
    )
    assert kernel["library_ms"] is None and "PyTorch" in done.stderr
    export = ["export", "--format", "nnfusion", "--device", "a100", "-o", "cache.db", "--json"]
    assert json.loads(autosched(*export).stdout)["entries"] == 0
    assert json.loads(autosched(*export, "--include-unverified").stdout)["entries"] == 3


def test_a_batch_is_timed_with_no_tvm_and_imported_as_measured(fake_gpu, monkeypatch, tmp_path):
    done = autosched(
        "batch", write_list(TINY, TINY), "--device", "a100", "-o", "one", "--trials", 4
    )
    assert done.returncode == 0, done.stderr
    # The other machine has NumPy and the bindings, and nothing else.
    bare = tmp_path / "site"
    (bare / "tests").mkdir(parents=True)
    for name in ("emulator.py", "emulator.h", "emulator_ptx.h"):
        shutil.copy(ROOT / "tests" / name, bare / "tests")
    for package in Path(np.__file__).parents[1].glob("numpy*"):
        (bare / package.name).symlink_to(package)
    venv.create("bare", symlinks=True)
    launcher = [tmp_path / "bare/bin/python", "one/timer.pyz"]
    there = os.environ | {
        "PYTHONPATH": f"{ROOT / 'tests/fake_gpu'}:{bare}",
        "FAKE_GPU_NAME": "NVIDIA A100-PCIE-40GB",
    }
    for _ in range(2):
        run = subprocess.run(launcher, env=there, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
    reports = [
        json.loads(autosched("import", "one/results.jsonl", "--json").stdout) for _ in range(2)
    ]
    assert [(report["imported"], report["duplicates"]) for report in reports] == [(5, 0), (0, 5)]
    (kernel,) = json.loads(autosched("status", "--json").stdout)["kernels"]
    expected = {
        "device": "NVIDIA A100-PCIE-40GB",
        "count": 2,
        "trials": 4,
        "status": "completed",
        "origin": "measured",
    }
    assert expected.items() <= kernel.items()

    assert (
        autosched("batch", "list.txt", "--device", "a100", "-o", "two", "--trials", 4).returncode
        == 0
    )
    first, second = (
        json.loads(Path(name, "batch.json").read_text())["kernels"][0] for name in ("one", "two")
    )
    assert not any(schedule in first["schedules"] for schedule in second["schedules"])


def test_a_card_outside_the_catalogue_is_described_by_the_driver(fake_gpu, no_tracker, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_NAME", "NVIDIA PG506-232")
    assert autosched("tune", write_list(TINY), "--target", "cuda:0", "--trials", 1).returncode == 0
    with closing(Connection(Path("kernels.db"), create=False)) as connection:
        found = json.loads(connection.query("SELECT description FROM devices")[0][0])
    assert found == gpu().device.description | {"name": "NVIDIA PG506-232"}
    missing = autosched("tune", "list.txt", "--target", "cuda:1")
    assert missing.returncode == 1 and "no GPU cuda:1" in missing.stderr


def test_one_machine_uses_all_of_its_gpus(fake_gpu, no_tracker, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_COUNT", "2")
    done = autosched("tune", write_list(TINY), "--target", "cuda", "--trials", 6, "--json")
    assert [(k["status"], k["trials"]) for k in listed_kernels(done)] == [("completed", 6)]
    assert "Measuring on cuda:0, cuda:1" in done.stderr


def test_a_gpu_that_other_work_is_using_is_left_out(fake_gpu, no_tracker, monkeypatch):
    tune = ["tune", write_list(TINY), "--trials", 1, "--target"]
    monkeypatch.setenv("FAKE_GPU_COUNT", "4")
    monkeypatch.setenv("FAKE_GPU_STATES", '{"0": {"pids": [1]}, "2": {"load": 90}}')
    done = autosched(*tune, "cuda")
    assert done.returncode == 0 and "Measuring on cuda:1, cuda:3\n" in done.stderr
    assert "cuda:0 is left out, since other work is using it: it runs process 1" in done.stderr
    assert "cuda:2 is left out, since other work is using it: it is 90% busy" in done.stderr

    monkeypatch.setenv("FAKE_GPU_COUNT", "1")
    refused = autosched(*tune, "cuda")
    assert refused.returncode == 1 and "as in --target cuda:0" in refused.stderr
    monkeypatch.setenv("FAKE_GPU_STATES", '{"0": {"pids": [1], "slowdowns": 64}}')
    named = autosched(*tune, "cuda:0")
    assert named.returncode == 0 and "other work on cuda:0 will spoil" in named.stderr
    assert "held back by heat" in named.stderr


def test_finals_beside_another_process_on_the_gpu_are_busy(fake_gpu, no_tracker, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_STATES", '{"0": {"pids": [1, 2]}}')
    done = autosched("tune", write_list(TINY), "--trials", 0, "--target", "cuda:0", "--json")
    assert [kernel["busy"] for kernel in listed_kernels(done)] == [True]
    assert "not final" in done.stderr


def test_cold_weights_come_from_memory_on_every_launch(fake_gpu, no_tracker):
    times = {}
    for cache in ("warm", "cold"):
        tune = ["tune", write_list(TINY), "--target", "cuda", "--trials", 1, "--cache", cache]
        assert autosched(*tune, "--db", f"{cache}.db").returncode == 0
        with closing(Connection(Path(f"{cache}.db"), create=False)) as connection:
            ((mode, times[cache]),) = connection.query("SELECT cache_mode, anchor_ms FROM trials")
        assert mode == cache
    assert times["cold"] - times["warm"] == pytest.approx(0.002, rel=0.02)


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"DRIVER": 12040, "BINDINGS": 13000}, "CUDA 12.4, which is too old for cuda-bindings 13"),
        ({"DRIVER": 12080, "NVRTC": 13}, "too old for kernels built by NVRTC 13"),
        ({"ARCH": 70, "NVRTC": 13}, "NVRTC 13.0 cannot build for sm_70"),
    ],
)
def test_the_wrong_extra_is_refused_with_the_right_one(fake_gpu, monkeypatch, machine, words):
    for name, value in machine.items():
        monkeypatch.setenv(f"FAKE_GPU_{name}", str(value))
    done = autosched("tune", write_list(TINY), "--target", "cuda")
    assert done.returncode == 1 and words in done.stderr and "autosched[gpu-cu12]" in done.stderr


def test_doctor_checks_each_need_of_a_gpu(fake_gpu, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_STATES", '{"0": {"pids": [1]}}')
    checks = json.loads(autosched("doctor", "--json").stdout)["checks"]
    failed = {check["name"]: check["detail"] for check in checks if not check["ok"]}
    assert {"NVRTC", "GPU"} <= {check["name"] for check in checks} - failed.keys()
    assert list(failed) == ["other GPU work", "cuDNN", "TVM's CUDA runtime"]
    assert "pip install 'autosched[gpu]'" in failed["cuDNN"]
    assert "cannot open shared object file" in failed["TVM's CUDA runtime"]

    Path("gpu-lost").touch()
    assert autosched("doctor").returncode == 0
    assert "FAILED GPU" in autosched("doctor", "--target", "cuda").stdout


def test_a_batch_for_a_v100_names_packages_that_serve_it(fake_gpu):
    done = autosched("batch", write_list(TINY), "--device", "v100", "-o", "one", "--trials", 1)
    assert "'cuda-bindings<13' 'torch<2.11'" in done.stdout


def test_a_batch_keeps_a_cut_trial_out_of_its_finals():
    default, *schedules = some_schedules(TINY, 3, gpu())
    trials = [timed(schedules[0], 0.9), replace(timed(schedules[1], 3), outcome=Outcome.CUT)]
    runner = Mock(**{"finals.return_value.gaps": []})
    kernel = {"workload": TINY.line, "schedules": [], "incumbents": [default.as_dict()]}
    _time_kernel(runner, kernel, trials, Mock())
    assert runner.finals.call_args.args[1] == [default, schedules[0]]


def test_runs_take_turns_on_a_gpu_and_a_thread_may_lock_it_twice():
    def take_and_note():
        with device_lock("gpu99"):
            order.append("other")

    order, other = [], threading.Thread(target=take_and_note)
    with device_lock("gpu99"):
        with device_lock("gpu99"):
            other.start()
        other.join(0.2)
        order.append("first")
    other.join()
    assert order == ["first", "other"]


def test_with_no_gpu_tune_says_what_is_missing():
    if detect_gpu(0):
        pytest.skip("this machine has a GPU")
    done = autosched("tune", write_list(TINY), "--target", "cuda")
    assert done.returncode == 1 and "needs a GPU" in done.stderr and "driver" in done.stderr
    assert not Path("kernels.db").exists()


@pytest.mark.gpu
@pytest.mark.torch
@pytest.mark.parametrize(
    "workload",
    [
        LARGE,
        Conv2d(1, 96, (56, 56), 96, (3, 3), (2, 2), groups=96),
        Dense(1, 1, 2048, 1000, Epilogue.of(True, False, RELU)),
        BatchMatmul(12, 128, 32, 128),
    ],
    ids=lambda workload: workload.name,
)
def test_real_kernels_are_right_and_are_timed_beside_the_library(workload):
    with CUDA.open_runner(CUDA.local_target()) as runner:
        spaces = spaces_for(workload, runner.machine.allowing(LOOSEST))
        schedules = [s.schedule(p) for s in spaces for p in s.sample(np.random.default_rng(0), 8)]
        runner.prepare(workload, schedules)
        trials = [runner.measure(workload, schedule, None) for schedule in schedules]
        verdict = runner.finals(workload, [spaces[0].default, *schedules[:2]], 0.3)
    assert {trial.outcome for trial in trials} == {"ok"}
    assert verdict.library.startswith(("cuDNN", "cuBLAS")) and verdict.library_ms > 0
    assert not verdict.gaps
