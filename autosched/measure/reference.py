"""Makes one workload's random inputs and the reference result for them."""

import math
from functools import cached_property

import numpy as np

from autosched.devices.precision import STRICTEST
from autosched.workloads.base import Workload

_PLAIN_SUM_TOLERANCE = STRICTEST.kernel_tolerance()


class ReferenceData:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.tensors = random_tensors(workload)

    @cached_property
    def expected(self) -> np.ndarray:
        return self.workload.reference(self.tensors).astype(self.workload.output.dtype.name)

    def mismatch(self, result: np.ndarray, tolerance: float = _PLAIN_SUM_TOLERANCE) -> str | None:
        expected = self.expected
        # A formula can be undefined for some random inputs, as a root of a difference is.
        defined = np.isfinite(expected)
        if not defined.all():
            result, expected = result[defined], expected[defined]
        error = float(np.abs(result - expected).max(initial=0))
        allowed = tolerance * float(np.abs(expected).max(initial=1))
        if error <= allowed:
            return None
        return f"differs from the reference by {error:.3g}, where {allowed:.3g} is allowed"


def random_tensors(workload: Workload) -> dict[str, np.ndarray]:
    """Returns the same random operands on every call.

    Weights are scaled to give results near 1, so that a missed bias or clip stands out.
    """
    rng = np.random.default_rng(0)
    low, high = workload.sample_range()
    tensors = {
        name: rng.random(tensor.shape, dtype=np.dtype(tensor.dtype.name)) * (high - low) + low
        for name, tensor in workload.operands.items()
    }
    if "weights" in tensors:
        terms = workload.flops / (2 * workload.output.size)
        tensors["weights"] *= 3 / math.sqrt(terms)
    return tensors
