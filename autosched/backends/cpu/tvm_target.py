"""Works out which CPU a user's LLVM target means."""

import logging
from typing import Any

import tvm

from autosched.devices.cpu import VECTOR_UNITS, generic_cpu
from autosched.devices.host import local_machine
from autosched.devices.machine import Machine

_LLVM_FEATURES = {"avx512": ["avx512f"], "avx2": ["avx2", "fma"]}

_log = logging.getLogger(__name__)


def machine_for_llvm(target: Any, threads: int | None) -> Machine:
    local = local_machine(None)
    threads = threads or int(target.attrs.get("num-cores", 0)) or local.threads
    triple = str(target.attrs.get("mtriple", local.device.tvm_target["mtriple"]))
    is_arm = triple.startswith(("aarch", "arm"))
    arch = "neon" if is_arm else _x86_arch(target)
    if arch == local.device.arch:
        return Machine(local.device, threads)
    names_cpu = "mcpu" in target.attrs or "mattr" in target.attrs
    if not names_cpu and is_arm == (local.device.arch == "neon"):
        _log.warning(
            "the target names no CPU, so TVM will not use this one's %s instructions and the "
            "kernels will be slow; build for %s",
            local.device.arch,
            {"kind": "llvm", **VECTOR_UNITS[local.device.arch].llvm},
        )
        return Machine(local.device, threads)
    return Machine(generic_cpu(arch), threads)


def _x86_arch(target: Any) -> str:
    for arch, features in _LLVM_FEATURES.items():
        if tvm.target.codegen.target_has_features(features, target):
            return arch
    return "sse2"
