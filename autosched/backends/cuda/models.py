"""Builds whole models for a GPU, and runs them on one of this machine's."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from autosched.backends.cuda.driver import Driver
from autosched.backends.cuda.extras import needs_cuda_12
from autosched.backends.cuda.fallback import schedule_generically
from autosched.backends.cuda.machine_code import use_nvrtc, with_machine_code
from autosched.backends.cuda.nvrtc import expect_buildable
from autosched.backends.cuda.stopwatch import EventStopwatch
from autosched.backends.cuda.templates.streams.code import copying_kernel
from autosched.backends.cuda.torch_model import graphed_model
from autosched.backends.cuda.tvm_runtime import UNSUPPORTED_CARD, cuda_device
from autosched.backends.cuda.vendor import usable_torch
from autosched.backends.models import ModelBuilder, ModelRuntime, Opponent, Scheduled, Stopwatch
from autosched.devices.cpu import Cpu, generic_cpu
from autosched.devices.gpu import Gpu
from autosched.devices.host import detect_cpu, usable_cores
from autosched.devices.limits import Limits
from autosched.devices.machine import Machine
from autosched.spaces.program import StageCode
from autosched.system.onnx_runtime import library_name
from autosched.workloads.base import Workload
from autosched.workloads.tensor import Tensor

_IMPORTS_ASSEMBLY = """\
.section .rodata
.globl __tvm_ffi__library_bin
.balign 64
__tvm_ffi__library_bin:
.incbin "{path}"
.section .note.GNU-stack, "", %progbits
"""


class CudaModelBuilder(ModelBuilder):
    runs_serial_functions = False
    reductions_keep_nans = False
    has_graphs = True

    @property
    def host(self) -> Cpu:
        """Returns any CPU of this machine's architecture, since it only launches the kernels."""
        return generic_cpu("neon" if detect_cpu().arch == "neon" else "sse2")

    @property
    def environment(self) -> dict[str, str]:
        return {}

    @property
    def how_to_run(self) -> str:
        return "on tvm.cuda(), which needs libcudart.so.13 and an NVIDIA driver from 580 on"

    def expect_toolchain(self) -> None:
        expect_buildable(self.machine.device.arch)

    def schedule_generically(self, function: Any) -> Any:
        return schedule_generically(function, self.machine)

    def copying_stage(self, tensor: Tensor) -> StageCode:
        return copying_kernel(tensor)

    def generic_cycles(self, function: Any) -> float:
        """Returns zero, since a count of operations says too little about a GPU's time."""
        return 0.0

    def build(self, module: Any) -> Any:
        use_nvrtc()
        with tvm.target.Target(self.machine.device.tvm_target, self.host.tvm_target) as target:
            return relax.build(module, target)

    def finish_machine_code(self, executable: Any) -> None:
        """Does nothing, since the kernels were built with the model."""

    def export_library(self, executable: Any, path: str, *, linker: str, workspace: str) -> None:
        pack = partial(_pack_imports, self.machine.device)
        executable.export_library(path, cc=linker, fpack_imports=pack, workspace_dir=workspace)

    def caveats(self) -> Iterator[str]:
        if needs_cuda_12(self.machine.device.capability):
            yield (
                f"{UNSUPPORTED_CARD}, so this library may not load. "
                "`export --format cuda` needs no TVM to run"
            )


class CudaModelRuntime(ModelRuntime):
    def __init__(self, machine: Machine, ordinal: int) -> None:
        self.device = cuda_device(ordinal)
        self.reference_threads = usable_cores()
        self.reference_name = f"{library_name()} on the CPU"
        self._gpu = machine.device
        self._precision = machine.precision
        self._ordinal = ordinal

    def stopwatch(self) -> Stopwatch:
        return EventStopwatch(self._ordinal, self._gpu.arch)

    def opponent(self, model: Callable[[], Any], inputs: Mapping[str, np.ndarray]) -> Opponent:
        torch = usable_torch(Driver(self._ordinal))
        return graphed_model(torch, model(), inputs, self._precision, self._ordinal)

    def limits(self) -> Limits:
        return self._gpu.stated_limits

    def caches_weights(self, size_bytes: float) -> bool:
        return False

    def fusion_timers(self, workload: Workload, choose: Callable[[Workload], Scheduled]) -> None:
        """Returns None, since a fusion always saves a launch."""


def _pack_imports(gpu: Gpu, module: Any, _system: bool, _prefix: str, folder: str) -> str:
    """Writes the source that embeds a GPU model's weights and kernels, and returns its path."""
    imports = Path(folder, "imports.bin")
    source = Path(folder, "imports.s")
    imports.write_bytes(with_machine_code(module, gpu.arch))
    escaped = "".join(f"\\{byte:03o}" for byte in os.fsencode(imports))
    source.write_text(_IMPORTS_ASSEMBLY.format(path=escaped))
    return str(source)
