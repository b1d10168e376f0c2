"""Writes depthwise convolution and pooling over tensors with their channels last.

Sums are float32, which is exact for bytes in windows of up to 258 taps. A maximum of bytes stays
in bytes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from autosched.backends.cpu.conversions import to_float32
from autosched.backends.cpu.dot_instructions import DotInstruction
from autosched.backends.cpu.emitter import (
    Emitter,
    Expr,
    Registers,
    as_vectors,
    cast,
    index,
    load,
    splat,
)
from autosched.backends.cpu.templates.low_precision.finish import Finisher
from autosched.backends.cpu.templates.low_precision.window.columns import ColumnTiles
from autosched.backends.cpu.window_taps import taps_inside
from autosched.spaces.nans import keeping_nan
from autosched.spaces.program import Packing, PackingStep
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.low_precision import LowPrecision
from autosched.workloads.pool2d import Pool2d
from autosched.workloads.tensor import FLOAT32, INT8, UINT8, Tensor


@dataclass(frozen=True)
class FloatTaps(Packing):
    """Packs depthwise weights as [row][column][channel], in float32."""

    def steps(self, shape: tuple[int, ...]) -> list[PackingStep]:
        return [("reshape", (shape[0], -1)), ("transpose", (1, 0))]

    def pack(self, tensor: np.ndarray) -> np.ndarray:
        return super().pack(tensor).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class WindowCore:
    """A tile is `pixels` of a row by `width` channels. With one pixel, its taps are loops."""

    workload: LowPrecision
    dot: DotInstruction
    pixels: int
    width: int
    threads: int

    def lower(self) -> Any:
        return _WindowWriter(self).write()


@dataclass(frozen=True)
class _Row:
    """Says which row of results a task has."""

    image: Expr
    number: Expr
    taps: tuple[Expr, Expr]  # The count and the first of the window's rows inside the image.


class _WindowWriter:
    def __init__(self, core: WindowCore) -> None:
        self.core = core
        window = core.workload.operation
        assert isinstance(window, Conv2d | Pool2d)
        self.window = window
        self.function = window.function if isinstance(window, Pool2d) else "weighted"
        self.code = code = Emitter(FLOAT32)
        weights = core.workload.constants.get("weights")
        packed = Tensor.flat(weights.size, FLOAT32) if weights else None
        self.finisher = Finisher(code, core.workload, packed, core.dot)
        self.buffers = self.finisher.buffers
        self.data_type = core.workload.inputs["data"].dtype
        self.on_bytes = self.function == "max" and self.data_type == UINT8

    def write(self) -> Any:
        core, code, window = self.core, self.code, self.window
        out_h, out_w = window.out_image
        # With too few rows to go round, the threads divide the channels.
        parts = core.threads if window.batch * out_h < core.threads else 1
        with code.tasks(window.batch, out_h, parts, parallel=core.threads > 1) as task:
            image, number, part = task
            row = _Row(image, number, taps_inside(code, window, 0, number))
            for channel, width in code.vectors(window.channels, core.width, part, parts):
                write_tile = self._tile_writer(row, channel, width)
                if core.pixels == 1:
                    with code.loop(out_w) as column:
                        write_tile(column, None)
                    continue
                tiles = ColumnTiles(window, core.pixels)
                for edge in tiles.edges:
                    write_tile(edge.start, edge)
                if inner := tiles.inner:
                    with code.loop(code.opaque(len(inner))) as tile:
                        first = code.let(inner.start + tile * core.pixels)
                        write_tile(first, range(inner.start, inner.start + core.pixels))
        return code.function()

    def _tile_writer(
        self, row: _Row, channel: Expr, width: int
    ) -> Callable[[Expr, range | None], None]:
        """Returns what writes the tile that starts at a column.

        It also takes the columns of a tile whose windows the image cuts in the same way.
        """
        code, window = self.code, self.window
        store = self.finisher.columns(channel, width)
        zero_point = code.let(splat(self.finisher.zero_point("data"), width))
        out_h, out_w = window.out_image

        def read(tap_row: Expr, column: Expr) -> Expr:
            y = row.number * window.stride[0] + tap_row * window.dilation[0] - window.padding[0]
            pixel = (row.image * window.image[0] + y) * window.image[1] + column
            values = load(self.buffers["data"], pixel * window.channels + channel, width)
            if self.on_bytes:
                return code.let(values)
            values = to_float32(code, values, self.data_type, width)
            return code.let(values - zero_point if self.data_type == UINT8 else values)

        def write(first: Expr, like: range | None) -> None:
            sums = self._cleared(len(like) if like else 1, width)
            if like:
                counts = self._add_unrolled(sums, row, first, like, read, channel, width)
            else:
                counts = self._add_in_loops(sums, row, first, read, channel, width)
            pixel = (row.image * out_h + row.number) * out_w + first
            target = code.let(pixel * window.channels + channel)
            for i, count in enumerate(counts):
                offset = target + i * window.channels
                if self.on_bytes:
                    code.store(self.buffers["output"], offset, sums[i], width)
                else:
                    values = code.let(self._averaged(sums[i], row.taps[0] * count, width))
                    store(offset, as_vectors(values, width, self.core.dot.lanes))

        return write

    def _cleared(self, pixels: int, width: int) -> Registers:
        dtype = UINT8 if self.on_bytes else FLOAT32
        start = -math.inf if self.function == "max" and not self.on_bytes else 0
        sums = self.code.registers(pixels, width, dtype)
        for i in range(pixels):
            sums[i] = self.code.constant(start, width, dtype)
        return sums

    def _add_unrolled(
        self,
        sums: Registers,
        row: _Row,
        first: Expr,
        like: range,
        read: Callable[[Expr, Expr], Expr],
        channel: Expr,
        width: int,
    ) -> Sequence[Expr]:
        """Reads each input once for all the windows that hold it, and returns their widths."""
        window = self.window
        tiles = ColumnTiles(window, len(like))
        takers: dict[int, list[tuple[int, int]]] = {}
        for i, tap in np.ndindex(len(like), window.kernel[1]):
            if 0 <= (column := tiles.input_column(like[i], tap)) < window.image[1]:
                takers.setdefault(column, []).append((i, tap))
        moved = (first - like.start) * window.stride[1]
        with self.code.loop(*row.taps) as tap_row:
            weights = [self._weight(tap_row, j, channel, width) for j in range(window.kernel[1])]
            for column, pairs in sorted(takers.items()):
                values = read(tap_row, moved + column)
                for i, tap in pairs:
                    sums[i] = self._combined(sums[i], values, weights[tap])
        taken = [i for pairs in takers.values() for i, _ in pairs]
        return [taken.count(i) for i in range(len(like))]

    def _add_in_loops(
        self,
        sums: Registers,
        row: _Row,
        column: Expr,
        read: Callable[[Expr, Expr], Expr],
        channel: Expr,
        width: int,
    ) -> Sequence[Expr]:
        code, window = self.code, self.window
        taps = taps_inside(code, window, 1, column)
        with code.loop(*row.taps) as tap_row, code.loop(*taps) as tap:
            values = read(tap_row, ColumnTiles(window, 1).input_column(column, tap))
            sums[0] = self._combined(sums[0], values, self._weight(tap_row, tap, channel, width))
        return [taps[0]]

    def _weight(self, tap_row: Expr, tap: Expr, channel: Expr, width: int) -> Expr | None:
        if self.function != "weighted":
            return None
        offset = (tap_row * self.window.kernel[1] + tap) * self.window.channels + channel
        weights = load(self.buffers["weights"], offset, width)
        if "weight_zeros" in self.buffers:
            zeros = load(self.buffers["weight_zeros"], channel, width)
            weights = weights - to_float32(self.code, zeros, INT8, width)
        return self.code.let(weights)

    def _combined(self, total: Expr, values: Expr, weights: Expr | None) -> Expr:
        if self.on_bytes:
            return tirx.Max(values, total)
        if self.function == "max":
            return keeping_nan(tirx.Max, values, total)
        return values + total if weights is None else values * weights + total

    def _averaged(self, sums: Expr, inside: Expr, width: int) -> Expr:
        counts = {"mean": inside, "padmean": math.prod(self.window.kernel)}
        if self.function not in counts:
            return sums
        return sums / splat(cast(index(counts[self.function]), FLOAT32, 1), width)
