"""Works out which CPU a user's LLVM target means."""

import logging
from dataclasses import replace
from typing import Any

import tvm

from autosched.backends.cpu.build import llvm_target
from autosched.backends.cpu.dot_instructions import features_used
from autosched.devices.cpu import FEATURES, VECTOR_UNITS, Cpu, generic_cpu
from autosched.devices.host import detect_cpu, local_machine
from autosched.devices.machine import Machine

_LLVM_FEATURES = {"avx512": ["avx512f"], "avx2": ["avx2", "fma"]}
# INT8 kernels name instructions of these sets, whatever optional features the CPU has.
_SPELLED_OUT = {"avx512": ["avx512bw"], "avx2": ["avx2"], "sse2": ["sse2"], "neon": ["neon"]}

_log = logging.getLogger(__name__)


def machine_for_llvm(target: Any, threads: int | None) -> Machine:
    local = local_machine(None)
    threads = threads or int(target.attrs.get("num-cores", 0)) or local.threads
    is_arm = _is_arm(target)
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


def lacking_instructions(target: Any, cpu: Cpu) -> str | None:
    """Says what the target lacks of the instructions that INT8 or BF16 kernels may spell out."""
    suitable = llvm_target(cpu)
    if target is None:
        return (
            "INT8 and BF16 kernels name their instructions, and LLVM ends the process if the "
            f"target lacks one. Pass target=, such as {suitable}, and build for the same one"
        )
    target = tvm.target.Target(target)
    lacking = [*_SPELLED_OUT[cpu.arch], *(FEATURES[name] for name in features_used(cpu))]
    if _is_arm(target) == (cpu.arch == "neon"):
        has_features = tvm.target.codegen.target_has_features
        lacking = [name for name in lacking if not has_features([name], target)]
    if lacking:
        return (
            f"INT8 and BF16 kernels for {cpu.name} ({cpu.arch}) need {', '.join(lacking)}, which "
            f"the target lacks; build for {suitable}"
        )
    return None


def _is_arm(target: Any) -> bool:
    triple = target.attrs.get("mtriple") or detect_cpu().tvm_target["mtriple"]
    return str(triple).startswith(("aarch", "arm"))


def _has_feature(target: Any, name: str, *, is_arm: bool) -> bool:
    is_for_x86 = name.startswith(("avx", "amx"))
    return is_for_x86 != is_arm and tvm.target.codegen.target_has_features([FEATURES[name]], target)


def _x86_arch(target: Any) -> str:
    for arch, features in _LLVM_FEATURES.items():
        if tvm.target.codegen.target_has_features(features, target):
            return arch
    return "sse2"
