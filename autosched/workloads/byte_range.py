"""Describes the first half of dynamic quantization, which fits bytes to a tensor's range."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from autosched.workloads.base import Workload
from autosched.workloads.elements import MOST_BYTE
from autosched.workloads.fields import Fields
from autosched.workloads.quantized import QUANTIZATION
from autosched.workloads.tensor import Shape, Tensor


@dataclass(frozen=True)
class ByteRange(Workload):
    """Gives the scale and the zero point with which unsigned bytes span its data, and zero."""

    op = "byte_range"
    line_prefix = "byte_range_float"
    memory_bound = True

    size: int

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        return cls(*fields.numbers("i", "SIZE"))

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {"data": self._tensor(self.size)}

    @property
    def output_shape(self) -> Shape:
        return QUANTIZATION.shape

    @property
    def flops(self) -> int:
        return 2 * self.size

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def line(self) -> str:
        return f"{self.line_prefix}|i+{self.size}"

    @property
    def label(self) -> str:
        return f"byte range {self.size}"

    @property
    def has_library_kernel(self) -> bool:
        return False

    def sample(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Returns values with long tails, so that missing one extreme changes the result."""
        return {"data": 1000 * rng.standard_cauchy(self.size).astype(np.float32)}

    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        low = float(tensors["data"].min(initial=0))
        high = float(tensors["data"].max(initial=0))
        scale = float(np.float32((high - low) / MOST_BYTE)) or 1.0
        return np.array([scale, round(-low / scale)])
