"""Implements the `Backend` interface for CPUs."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from autosched.backends.base import Backend, CodeListing
from autosched.backends.checks import Checks
from autosched.backends.cpu.checks import cpu_checks
from autosched.backends.cpu.features import feature_columns
from autosched.backends.cpu.instruction_check import usable_instructions
from autosched.backends.cpu.runner import CpuRunner
from autosched.backends.cpu.template_list import TEMPLATES
from autosched.backends.models import ModelBuilder, ModelRuntime
from autosched.devices.cpu import Cpu
from autosched.devices.host import detect_cpu, local_machine, usable_memory_bytes
from autosched.devices.machine import Machine
from autosched.devices.precision import Products
from autosched.devices.target import Target
from autosched.errors import InputError
from autosched.measure.builder import Binary, Builder
from autosched.measure.local import MEMORY_FACTOR
from autosched.spaces.program import StageCode
from autosched.spaces.space import Space
from autosched.system.versions import installed_tvm
from autosched.workloads.antares.translation import Translation
from autosched.workloads.tensor import BFLOAT16

if TYPE_CHECKING:
    from autosched.backends.cpu.kernel_function import AntaresKernel, Kernel


class CpuBackend(Backend):
    kind = Cpu.kind
    device_noun = Cpu.noun
    tvm_kind = "llvm"
    is_numbered = False
    serves_ranges = True
    templates = TEMPLATES
    borrowing_margin = 1.02
    finals_set_up_s = 0.5
    library_is_optional = False

    def features(self, space: Space, points: np.ndarray) -> dict[str, Any]:
        return feature_columns(space, points)

    def listing(self, code: StageCode) -> CodeListing:
        return CodeListing("TVMScript", code.lower().script())

    def layout_rule(self, device: Cpu) -> str:
        return f"channels in multiples of {device.channel_block}"

    def other_tvm(self, recorded: str | None) -> str | None:
        return recorded if recorded and recorded != installed_tvm() else None

    def is_faster_in(self, device: Cpu, products: Products) -> bool:
        if products is not Products.BF16:
            return False
        return bool(usable_instructions(device, lambda dot: dot.vector == BFLOAT16))

    def precision_rule(self, device: Cpu) -> str:
        return "FP16 is for GPUs, and BF16 is faster only with AVX-512 BF16 or AMX"

    def check_threads(self, threads: int | None) -> None:
        if threads is not None and threads < 1:
            raise InputError(f"cannot use {threads} threads; choose 1 or more")

    def detect(self, ordinal: int | None) -> Cpu:
        return detect_cpu()

    def local_target(self, ordinal: int | None = None, threads: int | None = None) -> Target:
        room = usable_memory_bytes() // MEMORY_FACTOR
        return Target(local_machine(threads), is_local=True, most_tensor_bytes=room)

    def free_targets(self) -> list[str]:
        return [self.kind]

    def named_target(
        self, device: Cpu, ordinal: int | None, threads: int | None, tuned: Sequence[Machine]
    ) -> Target:
        self.check_threads(threads)
        if threads is None:
            threads = max((m.threads for m in tuned if m.device.key == device.key), default=1)
        host = detect_cpu()
        is_host = device.key == host.key and device.features <= host.features
        has_threads = threads <= len(os.sched_getaffinity(0))
        return Target(Machine(device, threads), is_local=is_host and has_threads)

    def machine_for_tvm(
        self, target: Any, threads: int | None, tuned: Sequence[Machine]
    ) -> Machine:
        import tvm

        from autosched.backends.cpu.tvm_target import machine_for_llvm

        return machine_for_llvm(target or tvm.target.Target(self.tvm_kind), threads)

    def lacking_instructions(self, target: Any, machine: Machine) -> str | None:
        from autosched.backends.cpu.tvm_target import lacking_instructions

        return lacking_instructions(target, machine.device)

    def open_builder(self, machine: Machine) -> AbstractContextManager[Builder]:
        from autosched.backends.cpu.build import LlvmBuilder

        return nullcontext(LlvmBuilder(machine.device))

    def model_builder(self, machine: Machine) -> ModelBuilder:
        from autosched.backends.cpu.models import CpuModelBuilder

        return CpuModelBuilder(machine)

    def lock_name(self, target: Target) -> str:
        return self.kind

    def open_runner(self, target: Target, cold_bytes: int = 0) -> CpuRunner:
        return CpuRunner(target.machine, cold_bytes=cold_bytes)

    def model_runtime(self, target: Target) -> ModelRuntime:
        from autosched.backends.cpu.models import CpuModelRuntime

        return CpuModelRuntime(target.machine)

    def checks(self, ordinal: int | None, *, required: bool) -> Checks:
        return cpu_checks()

    def load_function(
        self, space: Space, binary: Binary, source: str, constants: Mapping[str, np.ndarray]
    ) -> "Kernel":
        """Returns one built kernel as a function of NumPy arrays."""
        from autosched.backends.cpu.kernel_function import Kernel

        return Kernel(space, binary, source, constants)

    def load_expression(
        self, translation: Translation, space: Space, binary: Binary, source: str
    ) -> "AntaresKernel":
        """Returns the built kernel of an Antares expression, as a function of its inputs."""
        from autosched.backends.cpu.kernel_function import AntaresKernel

        return AntaresKernel(translation, space, binary, source)
