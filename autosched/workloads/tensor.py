"""Describes the type of a tensor: its shape, the type of its elements, and its layout."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from autosched.errors import InputError

Shape = tuple[int, ...]

PLAIN = "nchw"  # Row-major, which is NCHW for an image.
BLOCKED = "nchwc"  # Channels in blocks of one vector of the device, innermost.
CHANNELS_LAST = "nhwc"  # All channels in one block. Low-precision kernels work in it.


@dataclass(frozen=True)
class DType:
    name: str  # As NumPy and TVM spell it.
    itemsize: int  # In bytes.
    c_name: str


FLOAT32 = DType("float32", 4, "float")
FLOAT64 = DType("float64", 8, "double")
# NumPy has no such type, so arrays and buffers hold its bits.
BFLOAT16 = DType("uint16", 2, "unsigned short")
FLOAT16 = DType("float16", 2, "half")
UINT8 = DType("uint8", 1, "unsigned char")
INT8 = DType("int8", 1, "signed char")
INT16 = DType("int16", 2, "short")
INT32 = DType("int32", 4, "int")
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
LARGEST_FLOAT16 = float(np.finfo(np.float16).max)

_ONLY_IN_EXPRESSIONS = (
    FLOAT64,
    DType("int64", 8, "long long"),
    DType("uint32", 4, "unsigned"),
    DType("uint64", 8, "unsigned long long"),
    DType("bool", 1, "bool"),
)
# The types that a kernel's buffers can have, by name.
BUFFER_DTYPES = {
    t.name: t
    for t in (FLOAT32, BFLOAT16, FLOAT16, UINT8, INT8, INT16, INT32, *_ONLY_IN_EXPRESSIONS)
}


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


def checked_array(name: str, tensor: np.ndarray, wanted: Tensor) -> np.ndarray:
    """Returns a caller's array, or a copy that a kernel can read. It must be the wanted tensor."""
    array = np.asarray(tensor)
    if array.shape != wanted.shape:
        raise InputError(f"{name} has shape {array.shape}, but this kernel takes {wanted.shape}")
    if array.dtype != wanted.dtype.name:
        raise InputError(f"{name} is {array.dtype}; convert it with .astype('{wanted.dtype.name}')")
    flags = array.flags
    # NumPy will not share a read-only array through every version of DLPack.
    return array if flags.c_contiguous and flags.aligned and flags.writeable else array.copy("C")
