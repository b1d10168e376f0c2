"""One workload's random inputs, right answer and buffers, kept from trial to trial."""

import math
from functools import cached_property

import numpy as np

from autosched.devices.cpu import Machine
from autosched.measure.executable import Executable, aligned_copy, aligned_empty, output_buffer
from autosched.spaces.program import OUTPUT, Arrangement, Program
from autosched.spaces.registry import space_of, spaces_for
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload

# Of the largest right value. Summing float32 in another order stays a hundred times below it.
TOLERANCE = 1e-4
_KEPT_ARRANGEMENTS = 6


class Rig:
    def __init__(self, workload: Workload, machine: Machine) -> None:
        self.workload, self.machine = workload, machine
        self.spaces = spaces_for(workload, machine)
        self.output = output_buffer(workload.output_shape)
        self.tensors = random_tensors(workload)
        self._arranged: dict[tuple[str, Arrangement], np.ndarray] = {}
        self._workspace: dict[str, np.ndarray] = {}

    @property
    def default(self) -> Schedule:
        return self.spaces[0].default

    @cached_property
    def anchor(self) -> Executable:
        return self.executable(self.default)

    @cached_property
    def expected(self) -> np.ndarray:
        return self.workload.reference(self.tensors).astype(np.float32)

    def program(self, schedule: Schedule) -> Program:
        space = space_of(schedule, self.spaces)
        assert space is not None
        return space.program(schedule)

    def executable(self, schedule: Schedule) -> Executable:
        """Schedules share their buffers where they can, so that taking turns evicts little."""
        program = self.program(schedule)
        executable = Executable(program, self.machine.device)
        inputs = {name: self._arrange(name, program.arrangements[name]) for name in self.tensors}
        executable.bind({OUTPUT: self.output, **inputs, **self._scratch(program)})
        return executable

    def fault(self, executable: Executable) -> str | None:
        """Runs it, and says how its result is wrong. NaN shows up whatever it fails to write."""
        for buffer in (self.output, *self._scratch(executable.program).values()):
            buffer.fill(np.nan)
        executable.run()
        return self.mismatch(executable.program.output.restore(self.output, self.expected.shape))

    def mismatch(self, result: np.ndarray) -> str | None:
        expected = self.expected
        # A formula can be undefined for some random inputs, as a root of a difference is.
        if not (defined := np.isfinite(expected)).all():
            result, expected = result[defined], expected[defined]
        error = float(np.abs(result - expected).max(initial=0))
        allowed = TOLERANCE * float(np.abs(expected).max(initial=1))
        if error <= allowed:
            return None
        return f"differs from the reference by {error:.3g}, where {allowed:.3g} is allowed"

    def _arrange(self, name: str, arrangement: Arrangement) -> np.ndarray:
        buffer = self._arranged.pop((name, arrangement), None)
        if buffer is None:
            buffer = aligned_copy(arrangement.arrange(self.tensors[name]))
        self._arranged[name, arrangement] = buffer
        if len(self._arranged) > _KEPT_ARRANGEMENTS:
            del self._arranged[next(iter(self._arranged))]
        return buffer

    def _scratch(self, program: Program) -> dict[str, np.ndarray]:
        for name, elements in program.workspace.items():
            if name not in self._workspace or self._workspace[name].size < elements:
                self._workspace[name] = aligned_empty(elements)
        return {name: self._workspace[name][:size] for name, size in program.workspace.items()}


def random_tensors(workload: Workload) -> dict[str, np.ndarray]:
    """Weights are scaled to give results near 1, so that a missed bias or clip stands out."""
    rng = np.random.default_rng(0)
    low, high = workload.sample_range()
    tensors = {
        name: rng.random(shape, dtype=np.float32) * (high - low) + low
        for name, shape in (workload.inputs | workload.constants).items()
    }
    if "weights" in tensors:
        terms = workload.flops / (2 * math.prod(workload.output_shape))
        tensors["weights"] *= np.float32(3 / math.sqrt(terms))
    return tensors
