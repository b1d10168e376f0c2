"""Compiles a stage to machine code."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import tvm
from tvm import tirx

from autosched.backends.cpu.dot_instructions import features_used
from autosched.backends.cpu.templates.sketches.space import ScheduledFunction
from autosched.devices.cpu import FEATURES, Cpu
from autosched.devices.host import usable_cores
from autosched.measure.builder import Binary
from autosched.sketches.build import build_unchecked, parameters_of
from autosched.spaces.program import Program, StageCode
from autosched.workloads.tensor import Tensor


@dataclass(frozen=True)
class BuiltStage:
    function: Any
    parameters: tuple[Tensor, ...]  # The function does not check them, so its caller must.


def lowering_passes() -> list[Any]:
    """Returns the few TVM passes that stages need, as they are written in lowered form."""
    passes = tirx.transform
    return [passes.UnrollLoop(), passes.AnnotateEntryFunc(), passes.MakePackedAPI()]


def build_module(function: Any, device: Cpu) -> Any:
    """Builds a TVM runtime module with the PrimFunc as `main`, for this CPU or another."""
    target = llvm_target(device)
    module = tvm.IRModule({"main": function.with_attr("global_symbol", "main")})
    for lower in (
        tirx.transform.BindTarget(target.with_host(target)),
        *lowering_passes(),
        # The argument checks take about as long to compile as a small kernel does.
        tirx.transform.SkipAssert(),
        tirx.transform.LowerTVMBuiltin(),
        tirx.transform.LowerIntrin(),
    ):
        module = lower(module)
    return tvm.target.codegen.build_module(module, target)


@lru_cache(maxsize=256)
def build_stage(code: StageCode, device: Cpu) -> BuiltStage:
    """Builds a stage. It is cached, since a kernel's candidates share their packing stages."""
    function = code.lower()
    if isinstance(code, ScheduledFunction):
        return BuiltStage(
            build_unchecked(function, optimizing_target(device)), parameters_of(function)
        )
    return BuiltStage(build_module(function, device)["main"], parameters_of(function))


class LlvmBuilder:
    def __init__(self, cpu: Cpu) -> None:
        self._cpu = cpu

    def request(self, programs: Iterable[Program]) -> None:
        """Fills the cache on every core, and returns when that is done."""
        with ThreadPoolExecutor(usable_cores()) as threads:
            for code in {stage.code for program in programs for stage in program.stages}:
                threads.submit(build_stage, code, self._cpu)

    def build(self, program: Program) -> Binary:
        return Binary(program, tuple(build_stage(s.code, self._cpu) for s in program.stages))


@cache
def llvm_target(cpu: Cpu) -> Any:
    """Returns TVM's target for the CPU, with the features that its dot instructions need."""
    target = cpu.tvm_target
    attributes = [f"+{FEATURES[feature]}" for feature in features_used(cpu)]
    if any("vnni" in attribute for attribute in attributes):
        attributes.append("+fast-dpwssd")  # Else LLVM splits that instruction in two again.
    if attributes:
        target = target | {"mattr": [*target.get("mattr", []), *attributes]}
    return tvm.target.Target(target)


@cache
def optimizing_target(cpu: Cpu) -> Any:
    """Returns that target at TVM's usual level, since its sketches leave some loops to LLVM."""
    options = dict(llvm_target(cpu).export())
    del options["opt-level"]
    return tvm.target.Target(options)
