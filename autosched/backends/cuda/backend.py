"""Implements the `Backend` interface for NVIDIA GPUs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from autosched.backends.base import Backend, CodeListing
from autosched.backends.checks import Checks
from autosched.backends.cuda import nvrtc
from autosched.backends.cuda.batch_folder import BatchFolder
from autosched.backends.cuda.checks import gpu_checks
from autosched.backends.cuda.contention import lock_name
from autosched.backends.cuda.cubins import open_cubin_builder
from autosched.backends.cuda.features import feature_columns
from autosched.backends.cuda.launch_check import LaunchCheck
from autosched.backends.cuda.local_gpus import (
    detect_gpu,
    free_gpus,
    gpu_count,
    gpus_to_measure_on,
    local_gpu,
)
from autosched.backends.cuda.nnfusion import NNFUSION
from autosched.backends.cuda.pool import GpuPool, open_runners
from autosched.backends.cuda.remote_builder import NvrtcRemoteBuilder
from autosched.backends.cuda.runner import CudaRunner
from autosched.backends.cuda.source import CudaKernel
from autosched.backends.cuda.template_list import TEMPLATES
from autosched.backends.cuda.templates.tiled.space import template_for
from autosched.backends.cuda.tvm_text import standalone_source
from autosched.backends.models import ModelBuilder, ModelRuntime
from autosched.devices.catalogue import CARDS
from autosched.devices.gpu import Gpu
from autosched.devices.host import usable_cores
from autosched.devices.machine import Machine
from autosched.devices.precision import Products
from autosched.devices.target import Target
from autosched.errors import AutoschedError, InputError
from autosched.measure.builder import Builder
from autosched.measure.pool import Pool
from autosched.spaces.constraint import Constraint
from autosched.spaces.program import Program
from autosched.spaces.space import Space
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.matmul import Matmul


class CudaBackend(Backend):
    kind = Gpu.kind
    device_noun = Gpu.noun
    tvm_kind = "cuda"
    is_numbered = True
    templates = TEMPLATES
    export_constraint: Constraint = NNFUSION
    remote_builder = NvrtcRemoteBuilder()
    borrowing_margin = 1.3  # The default is chosen by the same estimate, which flatters it.
    finals_set_up_s = 2.0  # cuDNN tries its algorithms for each of its forms.
    library_is_optional = True
    imports_products = True
    lists_keep_float32 = False
    profile_note = (
        "A TF32 kernel's limit is the tensor cores'. `in model` lies between two of the GPU's "
        "events, which adds a few microseconds that a kernel inside a graph does not take."
    )

    def features(self, space: Space, points: np.ndarray) -> dict[str, Any]:
        return feature_columns(space, points)

    def listing(self, code: CudaKernel) -> CodeListing:
        return CodeListing("CUDA", code.source(), code.grid, code.block)

    def layout_rule(self, device: Gpu) -> str:
        return "a CPU"

    def other_tvm(self, recorded: str | None) -> None:
        """Returns None, since TVM does not build a GPU's trials."""

    def is_faster_in(self, device: Gpu, products: Products) -> bool:
        return "mma" in device.features

    def precision_rule(self, device: Gpu) -> str:
        if "mma" not in device.features:
            return "FP16, BF16 and INT8 kernels need a GPU from sm_80 on, such as an A100"
        return "on a GPU, INT8 is for products alone, and attention has no kernel of its own"

    def check_threads(self, threads: int | None) -> None:
        if threads is not None:
            raise InputError("--threads is for a CPU; leave it out for a GPU")

    def detect(self, ordinal: int | None) -> Gpu | None:
        return detect_gpu(ordinal or 0)

    def local_target(self, ordinal: int | None = None, threads: int | None = None) -> Target:
        self.check_threads(threads)
        return local_gpu(ordinal)

    def free_targets(self) -> list[str]:
        return [f"{self.kind}:{ordinal}" for ordinal in free_gpus(range(gpu_count()))]

    def named_target(
        self, device: Gpu, ordinal: int | None, threads: int | None, tuned: Sequence[Machine]
    ) -> Target:
        self.check_threads(threads)
        local = self.detect(ordinal)
        is_local = local is not None and local.key == device.key
        return Target(Machine(device), is_local=is_local, ordinal=ordinal)

    def machine_for_tvm(
        self, target: Any, threads: int | None, tuned: Sequence[Machine]
    ) -> Machine:
        """Takes this machine's card if its architecture fits, else the DB's, else the usual one."""
        arch = target and str(target.attrs["arch"]).rstrip("af")
        usual = [card for card in CARDS if card.arch == arch][:1]
        for devices in ([detect_gpu(0)], [machine.device for machine in tuned], usual):
            gpus = [device for device in devices if isinstance(device, Gpu)]
            cards = [gpu for gpu in gpus if gpu.arch == (arch or gpu.arch.rstrip("af"))]
            if len(cards) == 1:
                return Machine(cards[0])
            if cards:
                break
        raise InputError(
            "the target does not tell which GPU is meant; name it, as in device='a100'"
        )

    def lacking_instructions(self, target: Any, machine: Machine) -> str | None:
        if not target or (isinstance(target, str) and target == self.kind):
            return None
        import tvm

        arch = str(tvm.target.Target(target).attrs.get("arch", machine.device.arch))
        built_for = replace(machine.device, arch=arch)
        if "mma" in built_for.features:
            return None
        return f"the target is {arch}, and {self.precision_rule(built_for)}"

    def open_builder(self, machine: Machine) -> AbstractContextManager[Builder]:
        return open_cubin_builder(machine.device.arch, usable_cores())

    def model_builder(self, machine: Machine) -> ModelBuilder:
        from autosched.backends.cuda.models import CudaModelBuilder

        return CudaModelBuilder(machine)

    def lock_name(self, target: Target) -> str:
        return lock_name(target.ordinal or 0)

    @contextmanager
    def open_runner(self, target: Target, cold_bytes: int = 0) -> Iterator[CudaRunner]:
        with open_runners(target.machine, [target.ordinal or 0], cold_bytes) as runners:
            yield from runners.values()

    @contextmanager
    def open_pool(self, target: Target, cold_bytes: int, deadline: float) -> Iterator[Pool]:
        first, *others = gpus_to_measure_on(target)
        if others:
            with open_runners(target.machine, [first, *others], cold_bytes) as runners:
                yield GpuPool(runners)
        else:
            with super().open_pool(replace(target, ordinal=first), cold_bytes, deadline) as pool:
                yield pool

    def model_runtime(self, target: Target) -> ModelRuntime:
        from autosched.backends.cuda.models import CudaModelRuntime

        return CudaModelRuntime(target.machine, target.ordinal or 0)

    def checks(self, ordinal: int | None, *, required: bool) -> Checks:
        return gpu_checks(ordinal or 0, required=required)

    # What `import`, `export`, `batch` and `serve` need, which are for GPUs alone.

    def tiled_template(self, workload: Conv2d | Matmul) -> type[Space]:
        """Returns the template whose knobs are those of `spaces.multilevel`."""
        return template_for(workload)

    def launch_check(self, gpu: Gpu) -> Callable[[Program], bool]:
        return LaunchCheck(gpu)

    def expect_to_build(self, source: str, gpu: Gpu) -> None:
        """Raises the error of text that does not build, where NVRTC is there to tell."""
        try:
            nvrtc.expect_buildable(gpu.arch)
        except AutoschedError:
            return
        nvrtc.compile_cubin(standalone_source(source), gpu.arch)

    def batch_folder(self, folder: Path, machine: Machine) -> BatchFolder:
        return BatchFolder(folder, machine)
