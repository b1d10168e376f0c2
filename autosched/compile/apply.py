"""The Relax pass, for people with a TVM pipeline of their own."""

import logging
import os
from typing import Any

import tvm
import tvm_ffi

from autosched.compile.compilation import KernelCoverage
from autosched.compile.coverage import NotTunedError, cover, shortfall
from autosched.compile.rewrite import Rewriter
from autosched.db.connection import db_path
from autosched.devices.cpu import VECTOR_UNITS, generic_cpu
from autosched.devices.host import local_machine
from autosched.devices.machine import Machine
from autosched.devices.precision import Precision
from autosched.errors import AutoschedError, InputError
from autosched.lookup.choose import open_lookup
from autosched.lookup.machines import gpu_for_arch, machine_to_build_for

_FEATURES = {"avx512": ["avx512f"], "avx2": ["avx2", "fma"]}

_log = logging.getLogger(__name__)

# Without this, an error leaves a pass as a bare RuntimeError.
for _error in (AutoschedError, InputError, NotTunedError):
    tvm_ffi.register_error(_error)


@tvm.transform.module_pass(opt_level=0, name="ApplyTunedKernels")
class ApplyTunedKernels:
    """Replaces a module's operators with tuned kernels, and packs its constant weights.

    Run it before `LegalizeOps`. `threads` defaults to the target's `num-cores`, else to what
    `tune` defaults to. Afterwards `coverage` says where each kernel's schedule came from.
    """

    def __init__(
        self,
        db: str | os.PathLike[str] | None = None,
        target: Any = None,
        *,
        threads: int | None = None,
        strict: bool = False,
        device: str | None = None,
        winograd: bool = True,
        tf32: bool = False,
    ) -> None:
        self._db, self._target, self._threads, self._strict = db_path(db), target, threads, strict
        self._device = device
        self._precision = Precision(winograd=winograd, tf32=tf32)
        self.coverage: list[KernelCoverage] = []

    def transform_module(self, module: Any, _: Any) -> Any:
        machine = self._machine(self._target or tvm.target.Target.current()).allowing(
            self._precision
        )
        place = "--target cuda" if machine.on_gpu else f"--threads {machine.threads}"
        with open_lookup(self._db, machine) as lookup:
            rewritten = Rewriter(module, lookup).rewrite(lookup.choose)
        self.coverage = cover(rewritten)
        if not rewritten.counts:
            self._complain(
                "found no operator to tune. It needs float32 tensors of fixed shape, "
                "and must run before LegalizeOps."
            )
        elif problem := shortfall(self.coverage):
            self._complain(
                f"with {self._db} for {machine}, {problem} To tune them, save the `workload` of "
                "each tunable entry of this pass's `coverage` as a list, and run "
                f"`autosched tune LIST {place}`"
            )
        return rewritten.module

    def _machine(self, target: Any) -> Machine:
        if self._device:
            return machine_to_build_for(None, self._device, self._threads, self._db, _log.info)[0]
        if target == "cuda":  # TVM can complete that target only with a GPU at hand.
            return gpu_for_arch(None, self._db)
        target = target and tvm.target.Target("llvm" if target == "cpu" else target)
        if target and target.kind.name == "cuda":
            return gpu_for_arch(str(target.attrs["arch"]), self._db)
        return _cpu_for(target, self._threads) if target else local_machine(self._threads)

    def _complain(self, problem: str) -> None:
        if self._strict:
            raise NotTunedError(f"ApplyTunedKernels: {problem}", self.coverage)
        _log.warning("ApplyTunedKernels: %s", problem)


def _cpu_for(target: Any, threads: int | None) -> Machine:
    if target.kind.name != "llvm":
        raise InputError(
            f"cannot apply kernels for {target.kind.name}: the targets are llvm and cuda"
        )
    local = local_machine(None)
    threads = threads or int(target.attrs.get("num-cores", 0)) or local.threads
    arm = str(target.attrs.get("mtriple", local.device.tvm_target["mtriple"])).startswith(
        ("aarch", "arm")
    )
    has = tvm.target.codegen.target_has_features
    arch = "neon" if arm else next((a for a in _FEATURES if has(_FEATURES[a], target)), "sse2")
    if arch == local.device.arch:
        return Machine(local.device, threads)
    if not {"mcpu", "mattr"} & set(target.attrs.keys()) and arm == (local.device.arch == "neon"):
        _log.warning(
            "the target names no CPU, so TVM will not use this one's %s instructions and the "
            "kernels will be slow; build for %s",
            *(local.device.arch, {"kind": "llvm", **VECTOR_UNITS[local.device.arch].llvm}),
        )
        return Machine(local.device, threads)
    return Machine(generic_cpu(arch), threads)
