"""Describes an operation whose factors are rounded to BF16 or FP16, and whose sums are float32."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from autosched.workloads.base import OnnxNode, Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.elements import PRECISIONS, as_elements, as_numbers
from autosched.workloads.low_precision import LowPrecision, Operation
from autosched.workloads.matmul import BatchMatmul, Dense
from autosched.workloads.pool2d import Pool2d
from autosched.workloads.tensor import BFLOAT16, CHANNELS_LAST, FLOAT16, Tensor
from autosched.workloads.window import Windowed


@dataclass(frozen=True, kw_only=True)
class HalfPrecision(LowPrecision):
    """Constant weights are given in float32, and rounded when they are packed."""

    operations = (Conv2d, Dense, BatchMatmul, Pool2d)

    @classmethod
    def of(cls, operation: Operation) -> Self:
        """Returns the operation in this precision, with its tensors still in float32."""
        return cls(operation=operation, float_tensors=frozenset([*operation.inputs, "output"]))

    @classmethod
    def between_layers(cls, operation: Operation) -> Self:
        """Returns the operation with its tensors in this precision too, and its channels last."""
        if isinstance(operation, Windowed):
            operation = replace(operation, layouts=(CHANNELS_LAST, CHANNELS_LAST))
        return cls(operation=operation)

    @property
    def constants(self) -> dict[str, Tensor]:
        return self.operation.constants

    @property
    def constant_bytes(self) -> int:
        return sum(tensor.size for tensor in self.constants.values()) * self.dtype.itemsize

    def sample(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Returns numbers that its type holds exactly, so that only the result is rounded."""
        tensors = super().sample(rng)
        for name in tensors.keys() & {"data", "weights"}:
            if tensors[name].dtype == np.float32:
                tensors[name] = as_numbers(as_elements(tensors[name], self.dtype))
        return tensors

    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        return self.operation.reference({name: as_numbers(x) for name, x in tensors.items()})

    @property
    def has_library_kernel(self) -> bool:
        """Tells whether a library with no such type can take the same tensors in float32."""
        return self == self.of(self.operation) and self.is_plain

    def onnx_nodes(self) -> list[OnnxNode]:
        return self.operation.onnx_nodes()


@dataclass(frozen=True, kw_only=True)
class Bfloat16(HalfPrecision):
    dtype = BFLOAT16
    stored = BFLOAT16


@dataclass(frozen=True, kw_only=True)
class Float16(HalfPrecision):
    dtype = FLOAT16
    stored = FLOAT16


# The keys are the words that `--precision` takes.
HALF_PRECISIONS: dict[str, type[HalfPrecision]] = {
    PRECISIONS[kind.dtype]: kind for kind in (Bfloat16, Float16)
}


def in_precision(workload: Workload, precision: str, *, keeps_tensors: bool) -> Workload:
    """Returns a plain float32 product in that precision, and anything else unchanged."""
    kind = HALF_PRECISIONS.get(precision)
    if not (kind and isinstance(workload, Conv2d | Dense | BatchMatmul) and workload.is_plain):
        return workload
    return kind.of(workload) if keeps_tensors else kind.between_layers(workload)
