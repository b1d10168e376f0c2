"""Works out which CPU a user's LLVM target means."""

import logging
from dataclasses import replace
from typing import Any

import tvm

from autosched.devices.cpu import FEATURES, VECTOR_UNITS, Cpu, generic_cpu
from autosched.devices.host import local_machine
from autosched.devices.machine import Machine
from autosched.errors import InputError

_LLVM_FEATURES = {"avx512": ["avx512f"], "avx2": ["avx2", "fma"]}

_log = logging.getLogger(__name__)


def machine_for_llvm(target: Any, threads: int | None) -> Machine:
    local = local_machine(None)
    threads = threads or int(target.attrs.get("num-cores", 0)) or local.threads
    triple = str(target.attrs.get("mtriple", local.device.tvm_target["mtriple"]))
    is_arm = triple.startswith(("aarch", "arm"))
    arch = "neon" if is_arm else _x86_arch(target)
    # LLVM ends the process if a kernel names an instruction that the target lacks.
    features = frozenset(name for name in FEATURES if _has_feature(target, name, is_arm=is_arm))
    device = replace(local.device, features=local.device.features & features)
    if arch == local.device.arch:
        return Machine(device, threads)
    names_cpu = "mcpu" in target.attrs or "mattr" in target.attrs
    if not names_cpu and is_arm == (local.device.arch == "neon"):
        _log.warning(
            "the target names no CPU, so TVM will not use this one's %s instructions and the "
            "kernels will be slow; build for %s",
            local.device.arch,
            {"kind": "llvm", **VECTOR_UNITS[local.device.arch].llvm},
        )
        return Machine(device, threads)
    return Machine(replace(generic_cpu(arch), features=features), threads)


def expect_instructions(target: Any, cpu: Cpu) -> None:
    """Refuses a target that lacks the vector unit whose instructions INT8 kernels spell out."""
    if cpu.arch in _LLVM_FEATURES and _x86_arch(target) != cpu.arch:
        raise InputError(
            f"INT8 kernels for this CPU need a target with its {cpu.arch} instructions; "
            f"build for {cpu.tvm_target}"
        )


def _has_feature(target: Any, name: str, *, is_arm: bool) -> bool:
    is_for_x86 = name.startswith(("avx", "amx"))
    return is_for_x86 != is_arm and tvm.target.codegen.target_has_features([FEATURES[name]], target)


def _x86_arch(target: Any) -> str:
    for arch, features in _LLVM_FEATURES.items():
        if tvm.target.codegen.target_has_features(features, target):
            return arch
    return "sse2"
