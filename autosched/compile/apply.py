"""Offers the tuned kernels as a Relax pass, for people with a TVM pipeline of their own."""

import logging
import os
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi

from autosched.backends.registry import backend_of
from autosched.compile.compilation import KernelCoverage
from autosched.compile.coverage import NotTunedError, cover, shortfall
from autosched.compile.rewrite import Rewriter, Rewritten
from autosched.db.connection import db_path
from autosched.devices.machine import Machine
from autosched.devices.precision import Precision, Products
from autosched.errors import AutoschedError, InputError
from autosched.lookup.choose import open_lookup
from autosched.lookup.machines import MachineFlags, resolve_target

_log = logging.getLogger(__name__)

# Without this, an error leaves a pass as a bare RuntimeError.
for _error in (AutoschedError, InputError, NotTunedError):
    tvm_ffi.register_error(_error)


@tvm.transform.module_pass(opt_level=0, name="ApplyTunedKernels")
class ApplyTunedKernels:
    """Replaces a module's operators with tuned kernels, and packs its constant weights.

    It does best before `LegalizeOps`. `threads` defaults to the target's `num-cores`, else to what
    `tune` defaults to. Afterwards `coverage` says where each kernel's schedule came from.
    INT8 and BF16 kernels need `target`, or a current one, and must then be built for it.

    The module's own PrimFuncs get their tuned schedules too. Whatever is left is legalized and
    scheduled by rule, unless `only_tuned` leaves it untouched for later passes.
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
        precision: str = "float32",
        only_tuned: bool = False,
    ) -> None:
        self._only_tuned = only_tuned
        self._db = db_path(db)
        self._strict = strict
        self._flags = MachineFlags(
            device=device or None,
            threads=threads,
            precision=Precision(winograd=winograd, tf32=tf32, products=Products.named(precision)),
            tvm_target=target,
        )
        self.coverage: list[KernelCoverage] = []

    def transform_module(self, module: Any, _: Any) -> Any:
        tvm_target = self._flags.tvm_target or tvm.target.Target.current()
        target = resolve_target(replace(self._flags, tvm_target=tvm_target), self._db, _log.info)
        machine = target.machine
        rewritten = self._rewritten(module, machine)
        narrow = [workload for workload in rewritten.counts if not workload.is_float32]
        if narrow and (lack := backend_of(machine).lacking_instructions(tvm_target, machine)):
            if not all(workload.memory_bound for workload in narrow):
                self._complain(f"{lack}. Until then, the module computes in float32")
            in_float32 = replace(machine.precision, products=Products.FLOAT32, int8=False)
            rewritten = self._rewritten(module, machine.allowing(in_float32))
        self.coverage = cover(rewritten)
        if not rewritten.counts and self._only_tuned:
            self._complain(
                f"{self._db} has no tuned kernel of this module for {machine}; "
                "tune it with autosched.tune(module)"
            )
        elif not rewritten.counts:
            self._complain(
                "found no operator to tune. Each size must be fixed, or on a CPU have a bound in "
                "its function's attribute tir_var_upper_bound."
            )
        elif problem := shortfall(self.coverage):
            self._complain(
                f"with {self._db} for {machine}, {problem} To tune them, save the `workload` of "
                "each tunable entry of this pass's `coverage` as a list, and run "
                f"`autosched tune LIST {' '.join(target.flags)}`"
            )
        return rewritten.module

    def _rewritten(self, module: Any, machine: Machine) -> Rewritten:
        with open_lookup(self._db, machine) as lookup:
            rewriter = Rewriter(module, lookup, own_functions=True, only_tuned=self._only_tuned)
            return rewriter.rewrite(lookup.choose)

    def _complain(self, problem: str) -> None:
        if self._strict:
            raise NotTunedError(f"ApplyTunedKernels: {problem}", self.coverage)
        _log.warning("ApplyTunedKernels: %s", problem)
