"""Compiles a stage to machine code."""

from functools import cache, lru_cache
from typing import Any

import tvm
from tvm import tirx

from autosched.devices.cpu import Cpu
from autosched.spaces.program import StageCode


def build_module(code: StageCode, device: Cpu) -> Any:
    """A TVM runtime module whose function is `main`. The device need not be this machine."""
    target = _target(device)
    module = tvm.IRModule({"main": code.lower().with_attr("global_symbol", "main")})
    # Stages are written in lowered form, so these are all of TVM's passes that they need.
    for lower in (
        tirx.transform.BindTarget(target.with_host(target)),
        tirx.transform.UnrollLoop(),
        tirx.transform.AnnotateEntryFunc(),
        tirx.transform.MakePackedAPI(),
        tirx.transform.LowerTVMBuiltin(),
        tirx.transform.LowerIntrin(),
    ):
        module = lower(module)
    return tvm.target.codegen.build_module(module, target)


@lru_cache(maxsize=192)
def build_function(code: StageCode, device: Cpu) -> Any:
    """Ready to call. Candidates of one kernel share their packing and unpacking stages."""
    return build_module(code, device)["main"]


@cache
def _target(device: Cpu) -> Any:
    return tvm.target.Target(device.tvm_target)
