"""Says why TVM cannot use a GPU. TVM itself leaves its CUDA runtime out in silence."""

import ctypes
from importlib.metadata import PackageNotFoundError, files
from pathlib import Path
from typing import Any

import tvm

from autosched.backends.cuda.extras import OLDEST_IN_CUDA_13
from autosched.errors import AutoschedError

_CUDART = "libcudart.so.13"
_NEEDS = f"TVM's CUDA runtime needs an NVIDIA driver from 580 on, and {_CUDART}"
UNSUPPORTED_CARD = (
    f"TVM runs CUDA code through CUDA 13, which NVIDIA supports only from sm_{OLDEST_IN_CUDA_13}"
)


def cuda_device(ordinal: int) -> Any:
    """Returns TVM's handle on a GPU, or raises an error that says why TVM cannot use it."""
    device = tvm.cuda(ordinal)
    if device.exist:
        return device
    try:
        # Loading it now is too late for TVM, and only gives the cause.
        ctypes.CDLL(str(Path(tvm.__file__).with_name("lib") / "libtvm_runtime_cuda.so"))
    except OSError as error:
        raise AutoschedError(f"{_NEEDS} ({error}); {_fix(str(error))}") from None
    raise AutoschedError(f"{_NEEDS}, and it finds no GPU cuda:{ordinal}")


def _fix(cause: str) -> str:
    if _CUDART not in cause:
        return "install the driver"
    try:
        installed = files("nvidia-cuda-runtime") or []
    except PackageNotFoundError:
        installed = []
    for file in installed:
        if file.name == _CUDART:
            return f"add {Path(str(file.locate())).parent} to LD_LIBRARY_PATH"
    return "run pip install 'autosched[gpu]'"
