"""Defines the spaces of pooling, elementwise, concat and reduction kernels on a GPU."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from autosched.backends.cuda.cost import GpuCost
from autosched.backends.cuda.source import CudaKernel
from autosched.backends.cuda.templates.streams import code as stream_code
from autosched.devices.machine import Machine
from autosched.spaces.program import ChannelBlocks, Program, one_stage, packings_of
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns, Space
from autosched.workloads.base import Workload
from autosched.workloads.concat import Concat
from autosched.workloads.elements import HALF_STEPS
from autosched.workloads.elementwise import Elementwise
from autosched.workloads.low_precision import operation_of
from autosched.workloads.pool2d import Pool2d
from autosched.workloads.reduction import Reduction
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import FLOAT32

_THREADS = (32, 64, 128, 256)
_TEAMS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_MANY_RESULTS_PER_SM = 8192  # From here on, the default gives each thread several.
_THREADS_THAT_FILL_AN_SM = 512
_WRITERS: dict[type[Workload], Callable[[Any, int, int], CudaKernel]] = {
    Elementwise: stream_code.elementwise_kernel,
    Concat: stream_code.concat_kernel,
    Pool2d: stream_code.pool_kernel,
}


class _Stream(Space):
    @property
    def _results(self) -> int:
        return self.workload.output.size

    def _cost_of(self, threads: np.ndarray, block_results: np.ndarray) -> GpuCost:
        blocks = ceil_div(self._results, block_results)
        itemsize = self.workload.output.dtype.itemsize
        read = (self.workload.tensor_bytes / self._results - itemsize) * block_results
        return GpuCost(
            gpu=self.machine.device,
            threads=threads,
            blocks=blocks,
            fmas=np.maximum(1, self.workload.flops / self._results * block_results / threads),
            fetches=read / itemsize / threads,
            fetched_bytes=read,
            useful_fetched_bytes=read,
            stored_bytes=itemsize * block_results,
        )


class PerElement(_Stream):
    template = "cuda.elements"
    version = 1
    takes_float16 = True

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        if type(operation_of(workload)) not in _WRITERS:
            return False
        if workload.is_float32:
            return workload == workload.base_op
        return set(workload.types) <= {FLOAT32, *HALF_STEPS} and "mma" in machine.device.features

    def _choices(self) -> Mapping[str, Iterable[int]]:
        return {"threads": _THREADS, "items": (1, 2, 4, 8)}

    def _valid(self, knobs: Columns) -> np.ndarray:
        return np.asarray(
            (knobs["items"] == 1) | (knobs["items"] * knobs["threads"] <= self._results)
        )

    def _heuristic(self) -> dict[str, int]:
        per_sm = self._results // self.machine.device.sms
        return {
            "threads": min(_THREADS[-1], max(_THREADS[0], per_sm)),
            "items": 4 if per_sm >= _MANY_RESULTS_PER_SM else 1,
        }

    def _cost(self, knobs: Columns) -> GpuCost:
        return self._cost_of(knobs["threads"], knobs["threads"] * knobs["items"])

    def program(self, schedule: Schedule) -> Program:
        workload, gpu = self.workload, self.machine.device
        write = _WRITERS[type(operation_of(workload))]
        kernel = write(workload, schedule.knobs["threads"], schedule.knobs["items"])
        return replace(
            one_stage(kernel, workload.inputs, workload.further_outputs),
            packings=packings_of(workload.inputs, gpu),
            output=ChannelBlocks.of(workload.output, gpu),
        )


class TeamReduction(_Stream):
    template = "cuda.reduction"
    version = 1
    workload: Reduction

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return isinstance(workload, Reduction)

    def _choices(self) -> Mapping[str, Iterable[int]]:
        teams = [team for team in _TEAMS if team < 2 * self.workload.length]
        return {"threads": _THREADS, "team": teams}

    def _valid(self, knobs: Columns) -> np.ndarray:
        return knobs["team"] <= knobs["threads"]

    def _heuristic(self) -> dict[str, int]:
        idle = _THREADS_THAT_FILL_AN_SM * self.machine.device.sms // self._results
        team = max(32, idle) if self.workload.inner == 1 else min(8, idle)
        return {"threads": _THREADS[-1], "team": max(1, min(team, self.workload.length // 2))}

    def _cost(self, knobs: Columns) -> GpuCost:
        return self._cost_of(knobs["threads"], knobs["threads"] // knobs["team"])

    def program(self, schedule: Schedule) -> Program:
        kernel = stream_code.reduction_kernel(
            self.workload, schedule.knobs["threads"], schedule.knobs["team"]
        )
        return one_stage(kernel, self.workload.inputs)
