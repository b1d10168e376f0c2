"""Makes one workload's random inputs and the reference result for them."""

from functools import cached_property

import numpy as np

from autosched.devices.precision import STRICTEST
from autosched.sketches.reference import output_mismatch, unscheduled_outputs
from autosched.spaces.program import OUTPUT
from autosched.workloads.base import Workload
from autosched.workloads.elements import HALF_STEPS, as_elements, as_numbers
from autosched.workloads.expression.workload import Expression
from autosched.workloads.tensor import INT8, UINT8

_PLAIN_SUM_TOLERANCE = STRICTEST.kernel_tolerance()


class ReferenceData:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.tensors = random_tensors(workload)

    @cached_property
    def expected_outputs(self) -> dict[str, np.ndarray]:
        """Returns the right value of the output and of any further ones, by buffer."""
        workload = self.workload
        if isinstance(workload, Expression):
            first, *further = unscheduled_outputs(workload, self.tensors).items()
            return dict([(OUTPUT, first[1]), *further])
        results = {OUTPUT: workload.reference(self.tensors)}
        results |= workload.further_references(self.tensors)
        return {name: as_elements(value, workload.output.dtype) for name, value in results.items()}

    @property
    def expected(self) -> np.ndarray:
        return self.expected_outputs[OUTPUT]

    @cached_property
    def _undecided(self) -> np.ndarray:
        return self.workload.undecided(self.tensors)

    def mismatch(
        self, result: np.ndarray, tolerance: float = _PLAIN_SUM_TOLERANCE, buffer: str = OUTPUT
    ) -> str | None:
        expected = self.expected_outputs[buffer]
        if isinstance(self.workload, Expression):
            return output_mismatch(self.workload, result, expected, tolerance)
        result, expected = (np.asarray(as_numbers(x), np.float32) for x in (result, expected))
        # A formula can be undefined for some random inputs, as a root of a difference is.
        defined = np.isfinite(expected) & ~self._undecided
        if not defined.all():
            result, expected = result[defined], expected[defined]
        error = float(np.abs(result - expected).max(initial=0))
        allowed = self._allowed_error(float(np.abs(expected).max(initial=1)), tolerance)
        if error <= allowed:
            return None
        return f"differs from the reference by {error:.3g}, where {allowed:.3g} is allowed"

    def _allowed_error(self, largest: float, tolerance: float) -> float:
        """Returns the tolerance, and one step of whatever the workload rounds to."""
        dtype = self.workload.output.dtype
        if dtype in (UINT8, INT8):
            return 1.0
        tolerance += HALF_STEPS.get(dtype, 0)
        return tolerance * largest + self.workload.inner_step(self.tensors)


def random_tensors(workload: Workload) -> dict[str, np.ndarray]:
    """Returns the same random operands on every call."""
    return workload.sample(np.random.default_rng(0))
