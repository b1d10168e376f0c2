"""Winograd on a GPU: transform the input, a tiled product for each point, transform the sums."""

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
    """Transformed weights as [point][filter][channel]."""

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
        """The points already give many blocks, and NNFusion takes no kernel of three launches."""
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
        stages = (
            Stage("transform", self._input_kernel(core.sizes[1]), ("data",), ("transformed",)),
            Stage("core", core, ("weights", "transformed"), ("sums",)),
            Stage("finish", self._output_kernel(core.sizes[2]), ("sums", *added), (OUTPUT,)),
        )
        packings: dict[str, Packing] = dict.fromkeys(("data", *added), ChannelBlocks())
        packings["weights"] = PointMatrices(self.tile)
        workspace = {"transformed": Tensor.flat(core.sizes[1], core.dtype), "sums": core.output}
        return Program(stages, packings, ChannelBlocks(), workspace)

    def _begin(self, text: Text, channels: int) -> int:
        """A thread for each channel and tile. Returns how many."""
        count = channels * math.prod(self._grid)
        text.add(f"const unsigned at = blockIdx.x * {_THREADS} + threadIdx.x;")
        text.add(f"if (at >= {count}) return;")
        for name, digit in zip(
            ("channel", "image", "row", "column"),
            digits("at", [channels, *self._grid]),
            strict=True,
        ):
            text.add(f"const unsigned {name} = {digit};")
        return count

    def _input_kernel(self, elements: int) -> CudaKernel:
        conv, text, side = self.workload, Text(), range(self.tile + 2)
        count, shape = self._begin(text, conv.channels), conv.data.shape
        for i in side:  # Unsigned, an index before the start is also past the end.
            text.add(f"const unsigned y{i} = row * {self.tile} + {i} - {conv.padding[0]};")
            text.add(f"const unsigned x{i} = column * {self.tile} + {i} - {conv.padding[1]};")

        def pixel(i: int, j: int) -> str:
            place = flat_index(["image", "channel", f"y{i}", f"x{j}"], shape)
            return text.let(
                f"d{i}_{j}",
                f"y{i} < {shape[2]} && x{j} < {shape[3]} ? input0[{place}] : 0.0f",
                "float",
            )

        rows = _both_ways(
            text, input_transform(self.tile), [[pixel(i, j) for j in side] for i in side]
        )
        for point, value in enumerate(value for row in rows for value in row):
            text.add(
                f"output0[{flat_index([str(point), 'at'], [len(side) ** 2, count])}] = {value};"
            )
        return CudaKernel(
            (math.prod(shape), elements),
            (),
            str(text),
            (ceil_div(count, _THREADS), 1, 1),
            (_THREADS, 1, 1),
            conv.dtype,
        )

    def _output_kernel(self, elements: int) -> CudaKernel:
        conv, text, side = self.workload, Text(), self.tile + 2
        count, shape, epilogue = self._begin(text, conv.filters), conv.output_shape, conv.epilogue
        places = (flat_index([str(point), "at"], [side**2, count]) for point in range(side**2))
        sums = [
            text.let(f"m{point}", f"input0[{place}]", "float") for point, place in enumerate(places)
        ]
        rows = _both_ways(
            text, output_transform(self.tile), [sums[i : i + side] for i in range(0, side**2, side)]
        )
        for i, j in np.ndindex(self.tile, self.tile):
            y, x = f"row * {self.tile} + {i}", f"column * {self.tile} + {j}"
            place = flat_index(["image", "channel", y, x], shape)
            value = finished(rows[i][j], epilogue, first_input=1, channel="channel", place=place)
            text.add(
                guarded([f"{y} < {shape[2]}", f"{x} < {shape[3]}"], f"output0[{place}] = {value};")
            )
        added = operand_sizes(epilogue, channels=conv.filters, results=conv.output.size)
        sizes = (elements, *added, conv.output.size)
        return CudaKernel(
            sizes, (), str(text), (ceil_div(count, _THREADS), 1, 1), (_THREADS, 1, 1), conv.dtype
        )


def _both_ways(
    text: Text, transform: Transform, rows: Sequence[Sequence[str]]
) -> Sequence[Sequence[str]]:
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
    template, version, tile = "cuda.conv2d.winograd2", 1, 2


class WinogradF4(_Winograd):
    template, version, tile = "cuda.conv2d.winograd4", 1, 4
