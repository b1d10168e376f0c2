"""Runs as the process that checks instructions. It prints a line for each one that passes."""

import resource
import signal
import sys
from dataclasses import replace
from importlib import import_module

import numpy as np

from autosched.backends.cpu.dot_instructions import DOT_INSTRUCTIONS
from autosched.backends.cpu.instruction_check import passing_line
from autosched.backends.cpu.templates.low_precision.space import PanelSpace
from autosched.devices.host import local_machine
from autosched.spaces.schedule import Schedule
from autosched.system.children import die_with_parent
from autosched.workloads.half_precision import Bfloat16
from autosched.workloads.matmul import Dense
from autosched.workloads.quantized import Quantized

# No size is a whole number of tiles.
_PRODUCT = Dense(batch=1, rows=45, depth=203, columns=75)
# A check takes under a second. The tuner's worker, which may be waiting, has 20 s for a trial.
_MOST_PROCESSOR_S = 8
_DRAWN_SCHEDULES = 64


def fault_of(number: int) -> str | None:
    """Says how a product with this instruction is wrong, if it is."""
    from autosched.backends.cpu.harness import CpuHarness

    dot = DOT_INSTRUCTIONS[number]
    kind = Quantized if dot.is_integer else Bfloat16
    # Float32 results show an error in a single product, and the others check their own rounding.
    for float_tensors in (frozenset(["output"]), frozenset()):
        workload = kind(operation=_PRODUCT, float_tensors=float_tensors)
        harness = CpuHarness(workload, local_machine(1))
        space = harness.spaces[0]
        assert isinstance(space, PanelSpace)
        space.instructions = {number: replace(dot, has_run=True)}
        schedule = space.default if float_tensors else _with_packed_results(space)
        if fault := harness.fault(schedule, harness.executable(schedule)):
            return fault
    return None


def _with_packed_results(space: PanelSpace) -> Schedule:
    """Returns a schedule that narrows whole pairs of vectors, which takes other instructions."""
    points = space.sample(np.random.default_rng(0), _DRAWN_SCHEDULES)
    schedules = map(space.schedule, points)
    return min(schedules, key=lambda s: (s.knobs["tile_vectors"] % 2, s.knobs["unroll"]))


def main() -> None:
    die_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # TVM imports PyTorch wherever it is installed, which costs seconds.
    sys.modules["torch"] = None  # type: ignore[assignment]
    # A slow import must not count against the first instruction.
    import_module("autosched.backends.cpu.harness")
    for number in map(int, sys.stdin.read().split()):
        signal.setitimer(signal.ITIMER_PROF, _MOST_PROCESSOR_S)
        if fault := fault_of(number):
            sys.exit(f"its result {fault}")
        print(passing_line(number), flush=True)


if __name__ == "__main__":
    main()
