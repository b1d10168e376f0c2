"""Builds a rewritten module, and finds the linker for it."""

import os
import platform
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax, tirx

from autosched.backends.cpu.build import llvm_target, lowering_passes
from autosched.backends.cuda.machine_code import use_nvrtc
from autosched.devices.cpu import Cpu, generic_cpu
from autosched.devices.gpu import Gpu
from autosched.devices.host import detect_cpu, usable_cores
from autosched.devices.machine import Device
from autosched.errors import AutoschedError
from autosched.spaces.program import LOWERED


@tirx.transform.prim_func_pass(opt_level=0)
def _without_root_block(function: Any, *_: Any) -> Any:
    return function.with_body(function.body.block.body)


def _pipeline() -> tuple[Any, Any, Any]:
    """TVM's own, except that our stages are lowered just as they were when they were timed."""
    standard, finish_host, finish_device = tirx.get_tir_pipeline("default")

    @tvm.transform.module_pass(opt_level=0)
    def lower(module: Any, _: Any) -> Any:
        ours = tirx.transform.Filter(lambda function: LOWERED in function.attrs)(module)
        lowered = standard(tirx.transform.Filter(lambda f: LOWERED not in f.attrs)(module))
        lowered.update(tvm.transform.Sequential([_without_root_block, *lowering_passes()])(ours))
        return lowered

    return lower, finish_host, finish_device


tirx.register_tir_pipeline("autosched", _pipeline)


def build_model(module: Any, device: Device) -> Any:
    # TVM's memory plan lets a branch use storage that only the other one allocates.
    skipped = ["StaticPlanBlockMemory"] if _has_branches(module) else []
    with tvm.transform.PassContext(disabled_pass=skipped):
        if isinstance(device, Gpu):
            use_nvrtc()
            target = tvm.target.Target(device.tvm_target, host=_host(device).tvm_target)
            with target:
                return relax.build(module, target)
        return relax.build(module, llvm_target(device), tir_pipeline="autosched")


def _has_branches(module: Any) -> bool:
    return any(
        isinstance(binding.value, relax.If)
        for function in module.functions.values()
        if isinstance(function, relax.Function)
        for block in function.body.blocks
        for binding in block.bindings
    )


@dataclass(frozen=True)
class Build:
    """A built model twice over, with the machine code shared.

    A virtual machine marks each constant of its executable with a memory scope. A library saved
    after that prints a warning for each of them whenever it is loaded.
    """

    to_save: Any
    to_run: Any


def build_models(modules: Mapping[str, Any], device: Device) -> dict[str, Build]:
    """Builds side by side, and down to machine code, which TVM puts off until the first call."""

    def build(module: Any) -> Build:
        executable = build_model(module, device)
        copy = _copy_of(executable)
        if isinstance(device, Cpu):
            relax.VirtualMachine(copy, tvm.cpu())
        return Build(to_save=executable, to_run=copy)

    with ThreadPoolExecutor(usable_cores()) as builders:
        return dict(zip(modules, builders.map(build, modules.values()), strict=True))


def _copy_of(executable: Any) -> Any:
    load = tvm.get_global_func("ffi.Module.load_from_file.relax.VMExecutable")
    with os.fdopen(os.memfd_create("executable")) as in_memory:
        path = f"/proc/self/fd/{in_memory.fileno()}"
        executable.mod.write_to_file(path)
        copy = load(path)
    for kernels in executable.mod.imports:
        copy.import_module(kernels)
    return copy


def _host(device: Device) -> Cpu:
    """The code that launches a GPU's kernels is for any CPU of this machine's architecture."""
    if isinstance(device, Cpu):
        return device
    return generic_cpu("neon" if detect_cpu().arch == "neon" else "sse2")


def find_linker(device: Device) -> str:
    triple = _host(device).tvm_target["mtriple"]
    if triple.startswith(platform.machine()):
        names, package = ["g++", "gcc", "clang++", "clang", "c++", "cc"], "g++"
    else:
        names, package = [f"{triple}-g++", f"{triple}-gcc"], f"g++-{triple.replace('_', '-')}"
    if chosen := os.environ.get("CXX"):
        names = [chosen]
    if linker := next(filter(None, map(shutil.which, names)), None):
        return linker
    raise AutoschedError(
        f"no linker found: writing a library needs {names[0]}; install it (the package {package} "
        "on Debian), or set CXX to a compiler that exists"
    )
