"""Passes arrays between NumPy and TVM, with no copy where kernels can read them as they lie."""

import ctypes
from typing import Any

import numpy as np

from autosched.serving.tvm_runtime import runtime_function, tvm_ffi

_ALIGNMENT = 64  # Kernels take this for granted.
_DLPACK = (1, 0)  # Earlier versions cannot describe a read-only array.


def as_tensor(array: np.ndarray) -> Any:
    if not array.size:  # TVM refuses the strides that NumPy gives an empty array.
        allocate = runtime_function("runtime.TVMTensorAllocWithScope")
        shape, dtype = tvm_ffi.Shape(array.shape), tvm_ffi.dtype(array.dtype.name)
        return allocate(shape, dtype, tvm_ffi.device("cpu"), None)
    if array.flags.c_contiguous:
        tensor = tvm_ffi.from_dlpack(array.__dlpack__(max_version=_DLPACK))
        if tensor.data_ptr() % _ALIGNMENT == 0:
            return tensor
    return tvm_ffi.from_dlpack(aligned_copy(array))


def aligned_copy(array: np.ndarray) -> np.ndarray:
    block = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(block.data))
    copy = np.ndarray(array.shape, array.dtype, block, -address % _ALIGNMENT)
    copy[...] = array
    return copy
