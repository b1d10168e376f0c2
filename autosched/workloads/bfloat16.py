"""Describes an operation whose factors are rounded to BF16, and whose sums are float32."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from autosched.workloads.base import OnnxNode, Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.elements import as_elements, as_numbers
from autosched.workloads.low_precision import LowPrecision, Operation
from autosched.workloads.matmul import BatchMatmul, Dense
from autosched.workloads.pool2d import Pool2d
from autosched.workloads.tensor import BFLOAT16, Tensor


def in_bfloat16(workload: Workload) -> Workload:
    """Returns a plain float32 product in BF16, and anything else unchanged."""
    if isinstance(workload, Conv2d | Dense | BatchMatmul) and workload.is_plain:
        return Bfloat16.of(workload)
    return workload


@dataclass(frozen=True, kw_only=True)
class Bfloat16(LowPrecision):
    """Constant weights are given in float32, and rounded when they are packed."""

    dtype = BFLOAT16
    stored = BFLOAT16
    operations = (Conv2d, Dense, BatchMatmul, Pool2d)

    @classmethod
    def of(cls, operation: Operation) -> Self:
        """Returns the operation in BF16, with its tensors still in float32."""
        return cls(operation=operation, float_tensors=frozenset([*operation.inputs, "output"]))

    @property
    def constants(self) -> dict[str, Tensor]:
        return self.operation.constants

    @property
    def constant_bytes(self) -> int:
        return sum(tensor.size for tensor in self.constants.values()) * BFLOAT16.itemsize

    def sample(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Returns numbers that BF16 holds exactly, so that only the result is rounded."""
        tensors = super().sample(rng)
        for name in tensors.keys() & {"data", "weights"}:
            if tensors[name].dtype == np.float32:
                tensors[name] = as_numbers(as_elements(tensors[name], BFLOAT16))
        return tensors

    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        return self.operation.reference({name: as_numbers(x) for name, x in tensors.items()})

    @property
    def has_library_kernel(self) -> bool:
        """Tells whether the library, which has no BF16, can take the same tensors in float32."""
        return self == self.of(self.operation) and self.is_plain

    def onnx_nodes(self) -> list[OnnxNode]:
        return self.operation.onnx_nodes()
