"""Describes where a tensor's elements lie in a flat buffer."""

import math
from dataclasses import dataclass

import numpy as np

from autosched.errors import InputError
from autosched.workloads.fields import Fields, join
from autosched.workloads.tensor import FLOAT32, DType, Shape


@dataclass(frozen=True)
class View:
    """The element for an index is at `offset + sum(index * strides)` of a flat buffer."""

    size: int
    offset: int
    strides: tuple[int, ...]
    dtype: DType = FLOAT32

    @property
    def words(self) -> str:
        return join((self.size, self.offset, *self.strides))

    def of(self, buffer: np.ndarray, shape: Shape) -> np.ndarray:
        steps = [buffer.itemsize * stride for stride in self.strides]
        return np.lib.stride_tricks.as_strided(buffer[self.offset :], shape, steps)


def row_major(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def read_view(fields: Fields, key: str, shape: Shape, width: int = 1) -> View:
    """Reads a view that has `width` elements side by side at each index of the shape."""
    form = join(["SIZE", "OFFSET", *["STRIDE"] * len(shape)])
    size, offset, *strides = fields.numbers(key, form, least=0)
    last = offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    if last + width > size:
        raise InputError(f"field {key!r} reads past its size of {size}; correct it")
    return View(size, offset, tuple(strides))
