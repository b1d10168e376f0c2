"""Checks Strassen's algorithm in float32, on rows that its levels do not divide."""

import pytest

from autosched.backends.cpu.harness import CpuHarness
from autosched.backends.cpu.templates.low_precision.strassen.space import DenseStrassen
from autosched.devices.host import detect_cpu
from autosched.devices.machine import Machine
from autosched.workloads.matmul import Dense
from tests.backends.instruction_cases import FUSED


@pytest.mark.parametrize(("rows", "threads"), [(48, 1), (53, 2), (131, 2)])
def test_each_level_gives_the_right_product(rows, threads):
    dense = Dense(1, rows, 320, 256, epilogue=FUSED)
    harness = CpuHarness(dense, Machine(detect_cpu(), threads))
    (space,) = (each for each in harness.spaces if isinstance(each, DenseStrassen))
    assert {start.knobs["levels"] for start in space.starting_points} == {1, 2}
    for schedule in space.starting_points:
        assert harness.fault(schedule, harness.executable(schedule)) is None
