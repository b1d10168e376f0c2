"""Builds a PrimFunc with TVM's own pipeline, for a caller that has checked its arguments."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from autosched.workloads.expression.terms import TYPES
from autosched.workloads.tensor import BUFFER_DTYPES, Tensor

_PIPELINE = "autosched.unchecked"


def _without_checks() -> tuple[Any, Any, Any]:
    """Returns the usual pipeline, but for the checks of arguments, so that flat buffers do."""
    lower, finish_host, finish_device = tirx.get_tir_pipeline("default")
    unchecked = tvm.transform.Sequential([lower, tirx.transform.SkipAssert()])
    return unchecked, finish_host, finish_device


tirx.register_tir_pipeline(_PIPELINE, _without_checks)


def build_unchecked(function: Any, target: Any) -> Any:
    return tirx.build(tvm.IRModule({"main": function}), target, _PIPELINE)["main"]


def parameters_of(function: Any) -> tuple[Tensor, ...]:
    """Returns the flat tensors that a function takes."""
    return tuple(
        Tensor.flat(math.prod(map(int, buffer.shape)), TYPES.get(name) or BUFFER_DTYPES[name])
        for buffer in function.params
        for name in [str(buffer.dtype)]
    )


def run_on_host(function: Any, arrays: Sequence[np.ndarray]) -> None:
    """Runs a function on this machine's CPU, and leaves what it writes in the arrays."""
    host = {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()}
    tensors = [tvm.runtime.tensor(array.reshape(-1)) for array in arrays]
    build_unchecked(function, tvm.target.Target(host))(*tensors)
    for array, tensor in zip(arrays, tensors, strict=True):
        array[...] = tensor.numpy().reshape(array.shape)
