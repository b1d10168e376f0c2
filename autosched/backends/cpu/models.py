"""Builds whole models for a CPU, and runs them on this one."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.s_tir.analysis import estimate_tir_flops

from autosched.backends.cpu.build import (
    LlvmBuilder,
    llvm_target,
    lowering_passes,
    optimizing_target,
)
from autosched.backends.cpu.fallback import schedule_generically
from autosched.backends.cpu.harness import CpuHarness
from autosched.backends.cpu.ranged import ranged_program
from autosched.backends.cpu.roofline import measure_limits
from autosched.backends.cpu.threads import use_threads
from autosched.backends.models import ModelBuilder, ModelRuntime, Scheduled
from autosched.devices.cpu import Cpu
from autosched.devices.limits import Limits
from autosched.devices.machine import Machine
from autosched.measure.timing import Timer, timer_of
from autosched.spaces.program import LOWERED, SKETCHED, Program
from autosched.system.onnx_runtime import library_name
from autosched.workloads.base import Workload
from autosched.workloads.tensor import FLOAT32
from autosched.workloads.unfused import unfused

# A lane does this much in a cycle. It is an eighth of the peak, which flatters a generic kernel.
_FLOPS_A_LANE = 0.5
_LIMITS_S = 1.0


@tirx.transform.prim_func_pass(opt_level=0)
def _without_root_block(function: Any, *_: Any) -> Any:
    return function.with_body(function.body.block.body)


def _pipeline() -> tuple[Any, Any, Any]:
    """Returns TVM's own pipeline, except that it lowers our stages as when they were timed."""
    standard, finish_host, finish_device = tirx.get_tir_pipeline("default")

    @tvm.transform.module_pass(opt_level=0)
    def lower(module: Any, _: Any) -> Any:
        ours = tirx.transform.Filter(lambda function: LOWERED in function.attrs)(module)
        lowered = standard(tirx.transform.Filter(lambda f: LOWERED not in f.attrs)(module))
        lowered.update(tvm.transform.Sequential([_without_root_block, *lowering_passes()])(ours))
        return lowered

    return lower, finish_host, finish_device


tirx.register_tir_pipeline("autosched", _pipeline)


class CpuModelBuilder(ModelBuilder):
    runs_serial_functions = True
    reductions_keep_nans = True

    @property
    def host(self) -> Cpu:
        return self.machine.device

    @property
    def environment(self) -> dict[str, str]:
        return {"TVM_NUM_THREADS": str(self.machine.threads)}

    @property
    def how_to_run(self) -> str:
        return f"with TVM_NUM_THREADS={self.machine.threads}"

    def expect_toolchain(self) -> None:
        """Does nothing, since LLVM comes with TVM."""

    def schedule_generically(self, function: Any) -> Any:
        return schedule_generically(function, self.machine)

    def ranged_program(
        self, workload: Workload, choose: Callable[[Workload], Scheduled]
    ) -> Program:
        return ranged_program(workload, choose)

    def generic_cycles(self, function: Any) -> float:
        lanes = self.host.lanes(FLOAT32) * self.machine.threads
        return estimate_tir_flops(function.body) / (_FLOPS_A_LANE * lanes)

    def build(self, module: Any) -> Any:
        has_sketches = any(SKETCHED in function.attrs for function in module.functions.values())
        target = optimizing_target(self.host) if has_sketches else llvm_target(self.host)
        return relax.build(module, target, tir_pipeline="autosched")

    def finish_machine_code(self, executable: Any) -> None:
        relax.VirtualMachine(executable, tvm.cpu())

    def export_library(self, executable: Any, path: str, *, linker: str, workspace: str) -> None:
        executable.export_library(path, cc=linker, workspace_dir=workspace)


class CpuModelRuntime(ModelRuntime):
    def __init__(self, machine: Machine) -> None:
        use_threads(machine.threads)
        self.device = tvm.cpu()
        self.reference_threads = machine.threads
        self.reference_name = library_name()
        self._machine = machine

    def limits(self) -> Limits:
        return measure_limits(self._machine, _LIMITS_S)

    def caches_weights(self, size_bytes: float) -> bool:
        return bool(size_bytes <= self._machine.device.last_cache_bytes)

    def fusion_timers(
        self, workload: Workload, choose: Callable[[Workload], Scheduled]
    ) -> dict[str, Timer]:
        parts = unfused(workload)
        assert parts
        kernels = [choose(kernel) for kernel in (workload, parts.product, parts.tail)]
        programs = [space.program(schedule) for space, schedule in kernels]
        builder = LlvmBuilder(self._machine.device)
        builder.request(programs)
        harnesses = [CpuHarness(space.workload, self._machine) for space, _ in kernels]
        fused, product, tail = (
            harness.load(builder.build(program))
            for harness, program in zip(harnesses, programs, strict=True)
        )
        tail.bind({"x0": harnesses[1].output})

        def apart() -> None:
            product.run()
            tail.run()

        return {"fused": timer_of(fused.run), "apart": timer_of(apart)}
