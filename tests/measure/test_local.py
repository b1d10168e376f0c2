import json

import numpy as np
import psutil
import pytest
from hypothesis import given, settings

from autosched.backends.cpu.cold import CpuColdWeights
from autosched.backends.cpu.harness import CpuHarness
from autosched.backends.cpu.runner import CpuRunner
from autosched.backends.cpu.vendor import library_call
from autosched.devices.host import local_machine
from autosched.errors import AutoschedError
from autosched.measure import local
from autosched.measure.reference import random_tensors
from autosched.measure.runner import OutOfTimeError
from autosched.measure.timing import steady_times
from tests.support import SMALL, convolutions, default_of, some_schedules


def test_each_fault_gets_its_outcome_and_the_runner_goes_on(monkeypatch):
    machine = local_machine(None)
    faults = ["crash", "timeout", "wrong", "unwritten", "build_error", "run_error", "cut"]
    planted = dict(zip(faults, some_schedules(SMALL, len(faults), machine), strict=True))
    monkeypatch.setenv("PLANTED_FAULTS", json.dumps({f: s.knobs for f, s in planted.items()}))
    before = set(psutil.Process().children())
    with CpuRunner(machine, "tests.measure.faulty_worker", deadline_s=5) as runner:
        trials = {fault: runner.measure(SMALL, s, 1.0) for fault, s in planted.items()}
        sound = runner.measure(SMALL, default_of(SMALL, machine), None)
        verdict = runner.finals(SMALL, [planted["wrong"], planted["cut"], sound.schedule], 0.1)
    outcomes = {fault: trial.outcome for fault, trial in trials.items()}
    assert outcomes == {fault: fault for fault in faults} | {"unwritten": "wrong"}
    assert "Segmentation fault" in trials["crash"].detail
    assert trials["wrong"].time_ms is None
    assert len(trials["cut"].samples_ms) <= 2
    assert sound.outcome == "ok"
    assert len(sound.samples_ms) == len(sound.anchor_samples_ms) >= 4
    assert list(sound.stages_ms)[:2] == ["pack", "core"]
    assert sum(sound.stages_ms.values()) == pytest.approx(sound.time_ms)
    assert verdict.winner == sound.schedule
    assert verdict.library.startswith("ONNX Runtime")
    assert set(psutil.Process().children()) <= before


def test_cold_weights_are_noted_and_the_limits_are_measured():
    machine = local_machine(1)
    with CpuRunner(machine, cold_bytes=2**22) as runner:
        trial, limits = runner.measure(SMALL, default_of(SMALL, machine), None), runner.limits()
    assert (trial.outcome, trial.cache_mode) == ("ok", "cold")
    assert min(vars(limits).values()) > 0


def test_each_cold_run_reads_other_weights_and_the_check_reads_the_real_ones():
    harness = CpuHarness(SMALL, local_machine(1), cold := CpuColdWeights(2**20))
    take, read = cold.take, []
    cold.take = lambda elements: read.append(take(elements)) or read[-1]
    executable = harness.executable(harness.default)
    assert harness.fault(harness.default, executable) is None and not read
    for _ in range(3):
        executable.time_stages(0)
    assert len({np.from_dlpack(weights).ctypes.data for weights in read}) == 3
    assert harness.mismatch(
        executable.program.output.unpack(harness.output, harness.expected.shape)
    )


def test_the_time_budget_ends_a_measurement_and_blames_no_schedule(monkeypatch):
    machine = local_machine(1)
    default = default_of(SMALL, machine)
    monkeypatch.setenv("PLANTED_FAULTS", json.dumps({"timeout": default.knobs}))
    monkeypatch.setattr(local, "_OVERTIME_S", 0.1)
    with CpuRunner(machine, "tests.measure.faulty_worker") as runner:
        runner.budget_ends = 0
        with pytest.raises(OutOfTimeError):
            runner.measure(SMALL, default, None)


def test_a_worker_that_cannot_start_is_no_candidates_fault():
    runner = CpuRunner(local_machine(1), "no_such_module")
    with runner, pytest.raises(AutoschedError, match=r"cannot start measuring.*no_such_module"):
        runner.measure(SMALL, default_of(SMALL), None)


@settings(max_examples=60)
@given(convolutions())
def test_the_reference_agrees_with_onnx_runtime(conv):
    tensors, output = random_tensors(conv), np.empty(conv.output_shape, np.float32)
    library_call(conv, tensors, output, threads=1)()
    np.testing.assert_allclose(output, conv.reference(tensors), atol=1e-4)


def test_drift_and_a_lucky_sample_do_not_change_the_order():
    pace = np.array([1.0, 3.0, 1.0, 2.0, 1.5])[:, None]
    lucky = 1.1 * pace
    lucky[2] = 0.2
    times = steady_times({"steady": pace, "lucky": lucky})
    assert times["lucky"] / times["steady"] == pytest.approx(1.1)
