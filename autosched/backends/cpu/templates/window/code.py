"""Writes depthwise convolution and pooling over blocks of channels.

These kernels are bound by memory, so the input is not padded: windows are cut at the border.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from autosched.backends.cpu.emitter import (
    Emitter,
    Expr,
    Registers,
    index,
    larger,
    load,
    smaller,
    splat,
)
from autosched.backends.cpu.epilogue import ResultWriter
from autosched.backends.cpu.long_sums import summing_in_parts
from autosched.backends.cpu.relayout import Pack, Unpack
from autosched.backends.cpu.stages import ProgramBuilder
from autosched.backends.cpu.weight_tiles import FilterTiles
from autosched.backends.cpu.window_taps import taps_inside
from autosched.devices.cpu import Cpu
from autosched.spaces.nans import keeping_nan
from autosched.spaces.program import Program
from autosched.spaces.sums import is_long
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.pool2d import Pool2d
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import PLAIN


def window_program(
    window: Conv2d | Pool2d, cpu: Cpu, inner_columns: range, knobs: Mapping[str, int]
) -> Program:
    epilogue = window.epilogue if isinstance(window, Conv2d) else Epilogue()
    parallel = bool(knobs["threaded"])
    builder = ProgramBuilder(window, cpu)
    if window.data.layout == PLAIN:
        pack = Pack.of(window, cpu, parallel=parallel)
        builder.prepare("pack", pack, operand="data", buffer="packed", size=pack.elements)
    unpack = None
    if window.output.layout == PLAIN:
        unpack = Unpack.of(window.output, epilogue, cpu, parallel=parallel)
    core = WindowCore(
        window=window.base_op,
        epilogue=epilogue.only_bias if unpack else epilogue,
        lanes=cpu.channel_block,
        inner_columns=inner_columns,
        tile_pixels=knobs["vectors"],
        unroll=bool(knobs["unroll"]),
        parallel=parallel,
    )
    constants = dict.fromkeys(window.constants, FilterTiles(1, core.lanes))
    return builder.finish(core, constants=constants, unpack=unpack)


@dataclass(frozen=True)
class WindowCore:
    window: Conv2d | Pool2d
    epilogue: Epilogue
    lanes: int
    inner_columns: range
    tile_pixels: int
    unroll: bool
    parallel: bool

    @property
    def blocks(self) -> int:
        return ceil_div(self.window.channels, self.lanes)

    def elements(self, image: tuple[int, int]) -> int:
        return self.window.batch * self.blocks * math.prod(image) * self.lanes

    def lower(self) -> Any:
        return _WindowWriter(self).write()


class _WindowWriter:
    def __init__(self, core: WindowCore) -> None:
        self.core = core
        self.window = core.window
        self.function = core.window.function if isinstance(core.window, Pool2d) else "weighted"
        self.code = code = Emitter(core.window.dtype)
        self.data = code.parameter("data", core.elements(core.window.image))
        channels = core.blocks * core.lanes
        if self.function == "weighted":
            self.weights = code.parameter("weights", channels * math.prod(core.window.kernel))
        if core.epilogue.bias:
            self.bias = code.parameter("bias", channels)
        self.result = ResultWriter(code, core.elements(core.window.out_image), core.epilogue)

    def write(self) -> Any:
        core, code, inner = self.core, self.code, self.core.inner_columns
        out_h, out_w = self.window.out_image
        with code.tasks(self.window.batch, core.blocks, out_h, parallel=core.parallel) as place:
            rows = taps_inside(code, self.window, 0, place[2])
            if edges := out_w - len(inner):
                with code.loop(edges) as edge:
                    # The left edge comes first. The right edge lies past the inner columns.
                    is_right = smaller(1, larger(0, edge + 1 - inner.start))
                    column = code.let(edge + is_right * len(inner))
                    columns = taps_inside(code, self.window, 1, column)
                    self._write_tile(place, column, pixels=1, rows=rows, columns=columns)
            every_column = (self.window.kernel[1], 0)
            for at, pixels in code.vectors(len(inner), core.tile_pixels):
                self._write_tile(place, at + inner.start, pixels, rows=rows, columns=every_column)
        return code.function()

    @contextmanager
    def _taps(
        self, sums: Registers, pixels: int, rows: tuple[Expr, Expr], columns: tuple[Expr, Expr]
    ) -> Iterator[tuple[Expr, Expr]]:
        """Yields the row and the column of each tap."""
        code, core = self.code, self.core
        if self.function in ("mean", "padmean") and is_long(math.prod(self.window.kernel)):
            with summing_in_parts(code, sums, pixels, core.lanes, rows, columns) as tap:
                yield tap
            return
        unroll = core.unroll and isinstance(columns[0], int)
        with code.loop(*rows) as row, code.loop(*columns, unroll=unroll) as column:
            yield row, column

    def _write_tile(
        self,
        place: list[Expr],
        column: Expr,
        pixels: int,
        rows: tuple[Expr, Expr],
        columns: tuple[Expr, Expr],
    ) -> None:
        core, code, window, lanes = self.core, self.code, self.window, self.core.lanes
        image, block, row = place
        plane = image * core.blocks + block
        sums = code.registers(pixels, lanes)
        for i in range(pixels):
            sums[i] = code.constant(-math.inf if self.function == "max" else 0.0, lanes)
            if core.epilogue.bias:
                sums[i] = load(self.bias, block * lanes, lanes)
        with self._taps(sums, pixels, rows, columns) as (tap_row, tap_column):
            y = row * window.stride[0] + tap_row * window.dilation[0] - window.padding[0]
            x = column * window.stride[1] + tap_column * window.dilation[1] - window.padding[1]
            origin = code.let(((plane * window.image[0] + y) * window.image[1] + x) * lanes)
            tap = (block * window.kernel[0] + tap_row) * window.kernel[1] + tap_column
            for i in range(pixels):
                value = load(self.data, origin + i * window.stride[1] * lanes, lanes)
                if self.function == "weighted":
                    value = value * load(self.weights, tap * lanes, lanes)
                if self.function == "max":
                    sums[i] = keeping_nan(tirx.Max, value, sums[i])
                else:
                    sums[i] = value + sums[i]

        counted = {"mean": rows[0] * columns[0], "padmean": math.prod(window.kernel)}
        out_h, out_w = window.out_image
        target = code.let(((plane * out_h + row) * out_w + column) * lanes)
        for i in range(pixels):
            value = sums[i]
            if self.function in counted:
                terms = tirx.Cast(code.dtype.name, index(counted[self.function]))
                share = code.constant(1.0, 1) / terms
                value = value * splat(share, lanes)
            self.result.store(target + i * lanes, value, lanes)
