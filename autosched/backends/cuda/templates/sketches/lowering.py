"""Lowers a scheduled function to CUDA text, so that it is built and timed as any template is."""

import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.tirx.build import split_host_device_mods

from autosched.backends.cuda.machine_code import COMPILE_CALLBACK
from autosched.backends.cuda.source import NAME, CudaKernel, Dim3
from autosched.backends.cuda.tvm_text import standalone_source, without_macros
from autosched.devices.gpu import Gpu
from autosched.errors import BuildError
from autosched.sketches.build import parameters_of
from autosched.spaces.program import OUTPUT, ChannelBlocks, Program, Stage
from autosched.workloads.expression.workload import Expression
from autosched.workloads.tensor import Tensor

_NO_CODE = b"// Only the text is wanted."

_thread = threading.local()


@dataclass(frozen=True)
class GeneratedKernel(CudaKernel):
    """Describes a kernel that TVM wrote. Its `statements` are its whole text."""

    def source(self, name: str = NAME, order: Sequence[str] = ()) -> str:
        return self.statements.replace(NAME, name)

    @property
    def parameters(self) -> list[str]:
        listed, _ = self._definition
        return [declaration.split()[-1] for declaration in listed.split(",")]

    @property
    def body(self) -> str:
        _, statements = self._definition
        return without_macros(f"{{\n{statements.rstrip()}\n")

    @property
    def _definition(self) -> list[str]:
        """Returns the text of its parameters, and all that follows its opening brace."""
        return self.statements.rpartition(f"{NAME}(")[2].split(") {\n", 1)


def lowered_program(function: Any, expression: Expression, gpu: Gpu) -> Program:
    """Returns a stage for each kernel that the function launches."""
    function = _with_scratch_as_parameters(function)
    parameters = zip(function.params, parameters_of(function), strict=True)
    tensors = {buffer.name: tensor for buffer, tensor in parameters}
    target = tvm.target.Target(gpu.tvm_target, "llvm")
    lower, _, finish_device = tirx.get_tir_pipeline("default")
    try:
        with target:
            module = lower(tirx.transform.BindTarget(target)(tvm.IRModule({"main": function})))
            (kernels,) = split_host_device_mods(module)[1].values()
            # TVM numbers them in the order in which they are launched.
            names = sorted(
                (name.name_hint for name in kernels.functions), key=lambda n: (len(n), n)
            )
            stages = [_stage(kernels[name], finish_device(), target, tensors) for name in names]
    except (RuntimeError, ValueError) as error:
        raise BuildError(f"TVM cannot lower it: {' '.join(str(error).split())}") from None
    return Program(
        stages=tuple(stages),
        packings=dict.fromkeys(expression.inputs, ChannelBlocks()),
        output=ChannelBlocks(),
        workspace={
            name: t for name, t in tensors.items() if name not in (*expression.inputs, "y0")
        },
    )


def _with_scratch_as_parameters(function: Any) -> Any:
    root = function.body.block
    scratch = [buffer for buffer in root.alloc_buffers if buffer.scope() == "global"]
    kept = [buffer for buffer in root.alloc_buffers if buffer.scope() != "global"]
    block = s_tir.SBlock([], [], [], "root", root.body, None, kept, None, root.annotations)
    body = s_tir.SBlockRealize([], True, block)
    return tirx.PrimFunc([*function.params, *scratch], body, attrs=function.attrs)


def _stage(kernel: Any, finish: Any, target: Any, tensors: Mapping[str, Tensor]) -> Stage:
    symbol = str(kernel.attrs["global_symbol"])
    text = _text_of(finish(tvm.IRModule({symbol: kernel})), target)
    names = [parameter.name.removesuffix("_ptr") for parameter in kernel.params]
    extents = {}

    def note(attribute: Any) -> None:
        if attribute.attr_key == "thread_extent":
            extents[attribute.node.thread_tag] = int(attribute.value)

    def dimensions(level: str) -> Dim3:
        x, y, z = (extents.get(f"{level}.{axis}", 1) for axis in "xyz")
        return x, y, z

    tvm_ffi.structural_walk(kernel.body, (tirx.AttrStmt, note))
    code = GeneratedKernel(
        sizes=tuple(tensors[name].size for name in names),
        mixed=tuple(tensors[name].dtype for name in names),
        shared=(),
        statements=standalone_source(re.sub(rf"\b{symbol}\b", NAME, text)),
        grid=dimensions("blockIdx"),
        block=dimensions("threadIdx"),
        dtype=tensors["y0"].dtype,
        portable=False,
    )
    # A launch passes its reads and then its writes, and TVM's order mixes them.
    buffers = tuple(OUTPUT if name == "y0" else name for name in names)
    return Stage(symbol.removeprefix("main_"), code, reads=buffers[:-1], writes=buffers[-1:])


def _text_of(module: Any, target: Any) -> str:
    _let_threads_skip_compiling()
    _thread.wants_text = True
    try:
        return str(tvm.target.codegen.build_module(module, target).inspect_source("cuda"))
    finally:
        _thread.wants_text = False


@cache
def _let_threads_skip_compiling() -> None:
    """Keeps TVM from building the text itself, which it does wherever it can use a GPU."""
    usual = tvm_ffi.get_global_func(COMPILE_CALLBACK)

    def compile_unless_skipped(*arguments: Any) -> Any:
        return _NO_CODE if getattr(_thread, "wants_text", False) else usual(*arguments)

    tvm_ffi.register_global_func(COMPILE_CALLBACK, compile_unless_skipped, override=True)
