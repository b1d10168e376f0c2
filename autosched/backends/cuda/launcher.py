"""Wraps CUDA text in a PrimFunc, so that any TVM pipeline builds and launches it."""

from typing import TYPE_CHECKING, Any

import tvm
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

if TYPE_CHECKING:
    from autosched.backends.cuda.source import CudaKernel

_THREAD_INDEX = 1  # TVM's number for this kind of `IterVar`.


def launcher(kernel: "CudaKernel", name: str, source: str) -> Any:
    buffers = [
        tirx.decl_buffer((tirx.IntImm("int64", size),), kernel.dtype.name, parameter)
        for parameter, size in zip(kernel.parameters, kernel.sizes, strict=True)
    ]
    body = tirx.Evaluate(cuda_func_call(name, *(b.data for b in buffers), source_code=source))
    for level, extents in (("threadIdx", kernel.block), ("blockIdx", kernel.grid)):
        for axis, extent in zip("xyz", extents, strict=True):
            if axis == "x" or extent > 1:
                index = tirx.Var(f"{level}_{axis}", "int32")
                span = tvm.ir.Range(0, extent)
                bound = tirx.IterVar(span, index, _THREAD_INDEX, f"{level}.{axis}")
                body = tirx.AttrStmt(bound, "thread_extent", extent, body)
    marks = {"tirx.is_scheduled": True, "tirx.noalias": True}
    return tirx.PrimFunc(buffers, body).with_attr(marks)
