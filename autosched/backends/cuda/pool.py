"""Pools the equal GPUs of this machine, which share their builds."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from autosched.backends.cuda.cubins import open_cubin_builder
from autosched.backends.cuda.driver import Driver
from autosched.backends.cuda.local_gpus import expect_to_build_and_run
from autosched.backends.cuda.nvrtc import toolchain
from autosched.backends.cuda.runner import CudaRunner
from autosched.devices.host import usable_cores
from autosched.devices.limits import Limits
from autosched.devices.machine import Machine
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload


class GpuPool:
    is_alone = False
    patience_s: float = 0

    def __init__(self, runners: Mapping[str, CudaRunner]) -> None:
        self._runners = runners
        self._first = next(iter(runners.values()))

    def runners(self) -> Mapping[str, CudaRunner]:
        return self._runners

    def prepare(self, workload: Workload, schedules: Sequence[Schedule]) -> None:
        self._first.request_builds(workload, schedules)

    def limits(self) -> Limits:
        return self._first.machine.device.stated_limits


@contextmanager
def open_runners(
    machine: Machine, ordinals: Sequence[int], cold_bytes: int
) -> Iterator[dict[str, CudaRunner]]:
    """Opens a runner for each GPU, by its name for `--target`."""
    expect_to_build_and_run(Driver(ordinals[0]))
    with ExitStack() as opened:
        # A core is left to each worker, which feeds its GPU.
        threads = max(1, usable_cores() - len(ordinals))
        cubins = opened.enter_context(open_cubin_builder(machine.device.arch, threads))
        yield {
            f"cuda:{ordinal}": opened.enter_context(
                CudaRunner(machine, ordinal, cubins, toolchain(), cold_bytes=cold_bytes)
            )
            for ordinal in ordinals
        }
