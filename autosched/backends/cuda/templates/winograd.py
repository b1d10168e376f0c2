"""Runs Winograd on a GPU: an input transform, a tiled product per point, an output transform."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from autosched.backends.cuda.cost import GpuCost
from autosched.backends.cuda.formulas import finished, operand_sizes
from autosched.backends.cuda.source import CudaKernel
from autosched.backends.cuda.templates.tiled.code import tiled_kernel
from autosched.backends.cuda.templates.tiled.space import Tiled
from autosched.backends.cuda.text import Text, digits, flat_index, guarded
from autosched.devices.machine import Machine
from autosched.devices.precision import Algorithm
from autosched.spaces.program import OUTPUT, ChannelBlocks, Packing, PackingStep, Program, Stage
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns
from autosched.spaces.winograd import (
    Transform,
    input_transform,
    output_transform,
    suits_winograd,
    weight_steps,
)
from autosched.workloads.base import Workload
from autosched.workloads.contraction import Contraction, contraction_of
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.matmul import BatchMatmul
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import Tensor

_THREADS = 64


@dataclass(frozen=True)
class PointMatrices(Packing):
    """Lays out the transformed weights as [point][filter][channel]."""

    tile: int

    def steps(self, shape: tuple[int, ...]) -> list[PackingStep]:
        return [*weight_steps(self.tile), ("transpose", (1, 0))]


class _Winograd(Tiled):
    algorithm = Algorithm.WINOGRAD
    tile: int
    workload: Conv2d

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return suits_winograd(workload) and workload.is_plain

    @cached_property
    def _grid(self) -> list[int]:
        return [
            self.workload.batch,
            *(ceil_div(size, self.tile) for size in self.workload.out_image),
        ]

    @cached_property
    def _product(self) -> BatchMatmul:
        conv = self.workload
        return BatchMatmul((self.tile + 2) ** 2, conv.filters, conv.channels, math.prod(self._grid))

    @cached_property
    def problem(self) -> Contraction:
        return contraction_of(self._product)

    @cached_property
    def groups(self) -> dict[tuple[str, ...], np.ndarray]:
        """Returns the tiled template's groups, with no split and no portable schedule.

        The points already give many blocks, and NNFusion takes no kernel of three launches.
        """
        return super().groups | {
            ("split",): np.array([[1]]),
            ("portable",): np.array([[0]]),
        }

    def _cost(self, knobs: Columns) -> GpuCost:
        moved = self.workload.tensor_bytes + self._product.tensor_bytes
        return replace(super()._cost(knobs), other_launches=2, other_bytes=moved)

    def tolerance(self, schedule: Schedule) -> float:
        return self.precision.kernel_tolerance(self.tile)

    def program(self, schedule: Schedule) -> Program:
        conv = self.workload
        added = conv.epilogue.operands
        core = tiled_kernel(self.tiling(schedule), Epilogue(), f"autosched: {conv.line}")
        _, transformed_size, sums_size = core.sizes
        stages = (
            Stage("transform", self._input_kernel(transformed_size), ("data",), ("transformed",)),
            Stage("core", core, ("weights", "transformed"), ("sums",)),
            Stage("finish", self._output_kernel(sums_size), ("sums", *added), (OUTPUT,)),
        )
        packings: dict[str, Packing] = dict.fromkeys(("data", *added), ChannelBlocks())
        packings["weights"] = PointMatrices(self.tile)
        workspace = {"transformed": Tensor.flat(transformed_size, core.dtype), "sums": core.output}
        return Program(stages, packings, ChannelBlocks(), workspace)

    def _begin(self, text: Text, channels: int) -> int:
        """Gives each thread a channel and a tile, and returns how many threads that takes."""
        count = channels * math.prod(self._grid)
        text.add(f"const unsigned at = blockIdx.x * {_THREADS} + threadIdx.x;")
        text.add(f"if (at >= {count}) return;")
        names = ("channel", "image", "row", "column")
        for name, digit in zip(names, digits("at", [channels, *self._grid]), strict=True):
            text.add(f"const unsigned {name} = {digit};")
        return count

    def _input_kernel(self, elements: int) -> CudaKernel:
        conv = self.workload
        shape = conv.data.shape
        side = self.tile + 2
        text = Text()
        count = self._begin(text, conv.channels)
        top, left = conv.padding[:2]
        # The indices are unsigned, so one before the start is also past the end.
        for offset in range(side):
            text.add(f"const unsigned y{offset} = row * {self.tile} + {offset} - {top};")
            text.add(f"const unsigned x{offset} = column * {self.tile} + {offset} - {left};")

        def pixel(down: int, across: int) -> str:
            place = flat_index(["image", "channel", f"y{down}", f"x{across}"], shape)
            inside = f"y{down} < {shape[2]} && x{across} < {shape[3]}"
            return text.let(f"d{down}_{across}", f"{inside} ? input0[{place}] : 0.0f", "float")

        pixels = [[pixel(i, j) for j in range(side)] for i in range(side)]
        rows = _both_ways(text, input_transform(self.tile), pixels)
        for point, value in enumerate(value for row in rows for value in row):
            place = flat_index([str(point), "at"], [side**2, count])
            text.add(f"output0[{place}] = {value};")
        return self._transform_kernel(text, (math.prod(shape), elements), count)

    def _output_kernel(self, elements: int) -> CudaKernel:
        conv = self.workload
        shape = conv.output_shape
        epilogue = conv.epilogue
        side = self.tile + 2
        text = Text()
        count = self._begin(text, conv.filters)
        sums = []
        for point in range(side**2):
            place = flat_index([str(point), "at"], [side**2, count])
            sums.append(text.let(f"m{point}", f"input0[{place}]", "float"))
        square = [sums[start : start + side] for start in range(0, side**2, side)]
        rows = _both_ways(text, output_transform(self.tile), square)
        for down, across in np.ndindex(self.tile, self.tile):
            row = f"row * {self.tile} + {down}"
            column = f"column * {self.tile} + {across}"
            place = flat_index(["image", "channel", row, column], shape)
            value = finished(
                rows[down][across], epilogue, first_input=1, channel="channel", place=place
            )
            inside = [f"{row} < {shape[2]}", f"{column} < {shape[3]}"]
            text.add(guarded(inside, f"output0[{place}] = {value};"))
        added = operand_sizes(epilogue, channels=conv.filters, results=conv.output.size)
        return self._transform_kernel(text, (elements, *added, conv.output.size), count)

    def _transform_kernel(self, text: Text, sizes: tuple[int, ...], threads: int) -> CudaKernel:
        return CudaKernel(
            sizes=sizes,
            shared=(),
            statements=str(text),
            grid=(ceil_div(threads, _THREADS), 1, 1),
            block=(_THREADS, 1, 1),
            dtype=self.workload.dtype,
        )


def _both_ways(
    text: Text, transform: Transform, rows: Sequence[Sequence[str]]
) -> Sequence[Sequence[str]]:
    """Writes a transform of a square's columns and then of its rows, and returns the results."""

    def applied(name: str, inputs: Sequence[str]) -> list[str]:
        values = list(inputs)
        for terms in transform.sums:
            parts = (
                values[n] if factor == 1 else f"{float(factor)!r}f * {values[n]}"
                for factor, n in terms
            )
            values.append(text.let(f"{name}_{len(values)}", " + ".join(parts), "float"))
        return [values[number] for number in transform.results]

    for name in "uv":
        rows = [applied(f"{name}{j}", column) for j, column in enumerate(zip(*rows, strict=True))]
    return [list(row) for row in rows]


class WinogradF2(_Winograd):
    template = "cuda.conv2d.winograd2"
    version = 1
    tile = 2


class WinogradF4(_Winograd):
    template = "cuda.conv2d.winograd4"
    version = 1
    tile = 4
