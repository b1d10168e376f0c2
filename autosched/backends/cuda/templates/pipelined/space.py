"""Defines the spaces of convolutions and matrix products on pipelined tensor cores."""

from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from autosched.backends.cuda.cost import GpuCost
from autosched.backends.cuda.templates.depthwise import is_channelwise
from autosched.backends.cuda.templates.pipelined.blocking import PAIR, Blocking
from autosched.backends.cuda.templates.pipelined.code import pipelined_kernel
from autosched.backends.cuda.templates.pipelined.cost import pipeline_cost
from autosched.backends.cuda.templates.pipelined.gemm import Gemm
from autosched.backends.cuda.templates.pipelined.instructions import (
    CHUNK_BYTES,
    MMA_COLUMNS,
    MMA_ROWS,
)
from autosched.backends.cuda.templates.pipelined.layouts import StepTiles, left_copy, right_copy
from autosched.devices.gpu import MOST_GRID, MOST_THREAD_REGISTERS
from autosched.devices.machine import Machine
from autosched.devices.precision import Algorithm, tensor_core_drift
from autosched.spaces.program import OUTPUT, ChannelBlocks, Program, Stage, packings_of
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns, Space
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.low_precision import LowPrecision, operation_of
from autosched.workloads.matmul import Matmul
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import INT32, Tensor

_MOST_THREADS = 256
_DEFAULT_REGISTERS = 240  # The estimate of registers can be low, and a default must not spill.
_OUTPUTS_THAT_FILL_AN_SM = 16384
_MOST_ROWS = 2**31 - 2**10  # A row's number, past the end of its tile, must fit an int.
_LEAST_COLUMNS = 2 * MMA_COLUMNS  # One `ldmatrix` loads so many.
_LEAST_SLICES = 2  # One is loaded while another is multiplied.


class _Pipelined(Space):
    version = 1
    repacks = True

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        product = operation_of(workload)
        if "mma" not in machine.device.features or not isinstance(product, Conv2d | Matmul):
            return False
        gemm = Gemm(workload)
        fits = gemm.batch <= MOST_GRID[2] and gemm.rows <= _MOST_ROWS
        return fits and not is_channelwise(product)

    @cached_property
    def gemm(self) -> Gemm:
        return Gemm(self.workload)

    @property
    def _most_rows(self) -> int:
        return max(MMA_ROWS, 2 * self.gemm.rows - 1)

    @property
    def _most_columns(self) -> int:
        return max(_LEAST_COLUMNS, 2 * self.gemm.columns - 1)

    @property
    def _most_slices(self) -> int:
        return max(_LEAST_SLICES, (2 * self.gemm.depth - 1) // self.gemm.mma.depth)

    def _choices(self) -> Mapping[str, Iterable[int]]:
        """Leaves out the values that no valid point has, so that random points are often valid."""
        gemm, output = self.gemm, self.workload.output
        down, across = self._most_rows // MMA_ROWS, self._most_columns // MMA_COLUMNS
        steps = ceil_div(gemm.depth, _LEAST_SLICES * gemm.mma.depth)
        is_small = output.size < _OUTPUTS_THAT_FILL_AN_SM * self.machine.device.sms
        widest = PAIR if gemm.transposes_right else CHUNK_BYTES // output.dtype.itemsize
        values_and_limits = {
            "m_warps": ((1, 2, 4), down),
            "n_warps": ((1, 2, 4), across // 2),
            "m_tiles": ((1, 2, 3, 4), down),
            "n_tiles": ((2, 4, 8), across),
            "slices": ((2, 4, 8), self._most_slices),
            "stages": ((2, 3, 4, 5), steps + 1),
            "swizzle": ((0, 1), 1),
            "store": ((2, 4, 8, 16), widest),
            "split": ((1, 2, 3, 4, 6, 8, 12, 16), steps if is_small else 1),
            "band": ((1, 4, 8, 16), down),
        }
        return {
            name: [value for value in values if value <= limit]
            for name, (values, limit) in values_and_limits.items()
        }

    def _valid(self, knobs: Columns) -> np.ndarray:
        blocking = Blocking(self.gemm, knobs)
        down, across = blocking.tiles
        return np.asarray(
            (blocking.threads <= _MOST_THREADS)
            & (blocking.registers <= MOST_THREAD_REGISTERS)
            & (blocking.shared_bytes <= self.machine.device.dynamic_shared_bytes_per_block)
            & (blocking.rows <= self._most_rows)
            & (blocking.columns <= self._most_columns)
            & (blocking.steps * (knobs["split"] - 1) * blocking.depth < self.gemm.depth)
            & (knobs["stages"] <= blocking.steps + 1)
            & (knobs["store"] <= PAIR * knobs["n_tiles"])
            & ((knobs["band"] == 1) | ((knobs["band"] < 2 * down) & (across > 1)))
        )

    def _heuristic(self) -> dict[str, int]:
        """Returns the estimate's best tiles, swizzled, with the best order of blocks for those."""
        best = self._fastest({"swizzle": 1, "band": 1})
        del best["band"]
        return self._fastest(best)

    def _fastest(self, fixed: Mapping[str, int]) -> dict[str, int]:
        points = self._points_with(fixed)
        cost = self._cost(self._columns(points))
        cycles = np.where(cost.registers <= _DEFAULT_REGISTERS, np.round(cost.cycles), np.inf)
        return dict(zip(self.choices, points[np.argmin(cycles)].tolist(), strict=True))

    def _cost(self, knobs: Columns) -> GpuCost:
        return pipeline_cost(Blocking(self.gemm, knobs), self.machine.device)

    def tolerance(self, schedule: Schedule) -> float:
        return super().tolerance(schedule) + tensor_core_drift(self.gemm.depth)

    def program(self, schedule: Schedule) -> Program:
        gemm, workload, gpu = self.gemm, self.workload, self.machine.device
        blocking = Blocking(gemm, schedule.knobs)
        tiles = StepTiles.of(blocking)
        packings = packings_of(workload.operands, gpu)
        stages, workspace, counters = [], {}, {}
        left, right = "data", "weights"
        if gemm.copies_left:
            sources = ("data", "data_quantization") if gemm.mma.is_integer else ("data",)
            left = "left"
            workspace[left] = gemm.left
            stages.append(Stage("pack_left", left_copy(gemm), sources, (left,)))
        if gemm.copies_right:
            right = "right"
            workspace[right] = Tensor.flat(tiles.packed.size, tiles.dtype)
            stages.append(Stage("pack_right", right_copy(blocking), ("weights",), (right,)))
        if "weights" in workload.constants:
            packings["weights"] = tiles

        others = {
            name: t for name, t in workload.operands.items() if name not in ("data", "weights")
        }
        right_tensor = workload.inputs["weights"] if gemm.transposes_right else tiles.packed
        reads = {left: gemm.left, right: right_tensor, **others}
        writes = {OUTPUT: workload.output}
        results, parts, matrices = blocking.grid
        if parts > 1:
            sums = matrices * results * parts * blocking.rows * blocking.columns
            reads["arrivals"] = counters["arrivals"] = Tensor.flat(matrices * results, INT32)
            writes["parts"] = workspace["parts"] = Tensor.flat(sums, gemm.mma.sums)
        core = pipelined_kernel(blocking, reads, writes, gpu)
        stages.append(Stage("core", core, tuple(reads), tuple(writes)))
        output = ChannelBlocks.of(workload.output, gpu)
        return Program(tuple(stages), packings, output, workspace, counters)


class Pipelined(_Pipelined):
    """Serves FP16, BF16 and INT8."""

    template = "cuda.pipelined"
    takes_float16 = True

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return isinstance(workload, LowPrecision) and super().serves(workload, machine)

    @property
    def library_precision(self) -> str:
        return self.workload.precision.upper()

    def peak_gain(self, schedule: Schedule) -> float:
        return self.gemm.mma.gain_on(self.machine.device)


class PipelinedTf32(_Pipelined):
    template = "cuda.pipelined_tf32"
    algorithm = Algorithm.TF32

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return workload.is_float32 and workload.is_plain and super().serves(workload, machine)
