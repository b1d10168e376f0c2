"""Describes the type of a tensor: its shape, the type of its elements, and its layout."""

import math
from dataclasses import dataclass
from typing import Self

Shape = tuple[int, ...]

PLAIN = "nchw"  # Row-major, which is NCHW for an image.
BLOCKED = "nchwc"  # Channels in blocks of one vector of the device, innermost.


@dataclass(frozen=True)
class DType:
    name: str  # As NumPy and TVM spell it.
    itemsize: int  # In bytes.
    c_name: str


FLOAT32 = DType("float32", 4, "float")
FLOAT64 = DType("float64", 8, "double")

# The types that a workload's tensors can have, by name.
WORKLOAD_DTYPES = {FLOAT32.name: FLOAT32}


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    dtype: DType
    layout: str = PLAIN

    @classmethod
    def flat(cls, size: int, dtype: DType) -> Self:
        return cls((size,), dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize
