"""Wraps CUDA text in a PrimFunc, so that any TVM pipeline builds and launches it."""

from typing import TYPE_CHECKING, Any

import tvm
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from autosched.backends.cuda.elements import c_type

if TYPE_CHECKING:
    from autosched.backends.cuda.source import CudaKernel

_THREAD_INDEX = 1  # TVM's number for this kind of `IterVar`.


def launcher(kernel: "CudaKernel", name: str, source: str) -> Any:
    """Returns a function that calls `name`, which `source` defines with the kernel's parameters."""
    typed = zip(kernel.parameters, kernel.sizes, kernel.types, strict=True)
    buffers = [
        tirx.decl_buffer((tirx.IntImm("int64", size),), dtype.name, parameter)
        for parameter, size, dtype in typed
    ]
    arguments = [buffer.data for buffer in buffers]
    statements = []
    if size := kernel.dynamic_shared_bytes:
        # TVM asks a launch for the memory that a function allocates, as long as something uses it.
        shared = tirx.decl_buffer((size,), "uint8", "dynamic", scope="shared.dyn")
        statements.append(tirx.AllocBuffer(shared))
        arguments.append(shared.data)
    text = source + _adapter(kernel, name)
    statements.append(tirx.Evaluate(cuda_func_call(f"call_{name}", *arguments, source_code=text)))
    body = tirx.stmt_seq(*statements)
    if kernel.keeps_registers:
        body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", 1, body)
    for level, extents in (("threadIdx", kernel.block), ("blockIdx", kernel.grid)):
        for axis, extent in zip("xyz", extents, strict=True):
            if axis == "x" or extent > 1:
                index = tirx.Var(f"{level}_{axis}", "int32")
                span = tvm.ir.Range(0, extent)
                bound = tirx.IterVar(span, index, _THREAD_INDEX, f"{level}.{axis}")
                body = tirx.AttrStmt(bound, "thread_extent", extent, body)
    marks = {"tirx.is_scheduled": True, "tirx.noalias": True}
    return tirx.PrimFunc(buffers, body).with_attr(marks)


def _adapter(kernel: "CudaKernel", name: str) -> str:
    """Returns a function that takes any pointers, since TVM has types of its own for FP16."""
    declared = "".join(f"void* {parameter}, " for parameter in kernel.parameters)
    typed = zip(kernel.parameters, kernel.types, strict=True)
    passed = ", ".join(f"({c_type(dtype)}*){parameter}" for parameter, dtype in typed)
    return (
        f"__forceinline__ __device__ void call_{name}({declared}void* = nullptr) "
        f"{{ {name}({passed}); }}\n"
    )
