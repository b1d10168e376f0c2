"""Compiles a stage to machine code."""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import tvm
from tvm import tirx

from autosched.devices.cpu import Cpu
from autosched.spaces.program import StageCode


@dataclass(frozen=True)
class BuiltStage:
    function: Any
    sizes: tuple[int, ...]  # Of its buffers. The function does not check them, so its caller must.


def build_module(function: Any, device: Cpu) -> Any:
    """A TVM runtime module with a PrimFunc as `main`. The device need not be this machine."""
    target = _target(device)
    module = tvm.IRModule({"main": function.with_attr("global_symbol", "main")})
    # Stages are written in lowered form, so these are all of TVM's passes that they need.
    for lower in (
        tirx.transform.BindTarget(target.with_host(target)),
        tirx.transform.UnrollLoop(),
        tirx.transform.AnnotateEntryFunc(),
        tirx.transform.MakePackedAPI(),
        # The argument checks take about as long to compile as a small kernel does.
        tirx.transform.SkipAssert(),
        tirx.transform.LowerTVMBuiltin(),
        tirx.transform.LowerIntrin(),
    ):
        module = lower(module)
    return tvm.target.codegen.build_module(module, target)


@lru_cache(maxsize=256)
def build_stage(code: StageCode, device: Cpu) -> BuiltStage:
    """Cached, since the candidates of one kernel share their packing and unpacking."""
    function = code.lower()
    sizes = tuple(int(parameter.shape[0]) for parameter in function.params)
    return BuiltStage(build_module(function, device)["main"], sizes)


@cache
def _target(device: Cpu) -> Any:
    return tvm.target.Target(device.tvm_target)
