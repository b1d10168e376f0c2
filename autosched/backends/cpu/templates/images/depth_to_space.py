"""Writes the loop nest that interleaves phases into an image, one row of the output at a time."""

from dataclasses import dataclass
from typing import Any

from tvm import tirx

from autosched.backends.cpu.emitter import Emitter, Expr, load
from autosched.backends.cpu.epilogue import ResultWriter
from autosched.workloads.depth_to_space import DepthToSpace
from autosched.workloads.sizes import ceil_div

_MOST_SHUFFLED = 8  # LLVM takes long over a shuffle of more vectors.


@dataclass(frozen=True)
class DepthToSpaceCode:
    spread: DepthToSpace
    source_block: int
    block: int
    width: int  # The lanes in flight.
    threads: int

    def lower(self) -> Any:
        return _Writer(self).write()


@dataclass(frozen=True)
class _Row:
    source: Expr  # The start of the input's row for the first column of each cell.
    target: Expr
    channel: Expr  # The first of its block.


class _Writer:
    def __init__(self, stage: DepthToSpaceCode) -> None:
        self.stage = stage
        self.spread = spread = stage.spread
        self.code = code = Emitter(spread.dtype)
        self.channels = spread.output_shape[1]
        self.data = code.parameter("data", spread.data.size)
        self.gain = code.parameter("gain", self.channels)
        self.shift = code.parameter("shift", self.channels)
        self.result = ResultWriter(code, spread.output.size, spread.epilogue)
        self.image_elements = spread.data.size // spread.batch
        # With channels last, a pixel holds all the phases. Else each has planes of its own.
        has_planes = stage.source_block == stage.block
        self.phase_gap = self.image_elements // spread.phases if has_planes else self.channels

    def write(self) -> Any:
        stage, spread, code = self.stage, self.spread, self.code
        height, width = spread.out_image
        source_row = spread.image[1] * stage.source_block
        planes = self.channels // stage.block
        with code.tasks(spread.batch, planes, height, parallel=stage.threads > 1) as task:
            image, plane, y = task
            cell, phase = code.divmod(y + spread.corner[0], spread.stride[0])
            phases = image * self.image_elements + phase * (spread.stride[1] * self.phase_gap)
            row = _Row(
                source=code.let(phases + (plane * spread.image[0] + cell) * source_row),
                target=code.let(((image * planes + plane) * height + y) * (width * stage.block)),
                channel=plane * stage.block,
            )
            shuffled = self._shuffled_columns()
            self._write_pixels(row, range(shuffled.start))
            self._write_cells(row, shuffled)
            self._write_pixels(row, range(shuffled.stop, width))
        return code.function()

    def _shuffled_columns(self) -> range:
        """Returns the columns of whole cells, where the vectors must lie along a row."""
        step, left = self.spread.stride[1], self.spread.corner[1]
        first = ceil_div(left, step)
        end = (left + self.spread.out_image[1]) // step
        if self.stage.source_block > 1 or step > _MOST_SHUFFLED or end - first < 2:
            return range(0)
        return range(first * step - left, end * step - left)

    def _write_pixels(self, row: _Row, columns: range) -> None:
        stage, code = self.stage, self.code
        if not columns:
            return
        with code.loop(len(columns), columns.start) as x:
            cell, phase = code.divmod(x + self.spread.corner[1], self.spread.stride[1])
            source = code.let(row.source + phase * self.phase_gap + cell * stage.source_block)
            for at, lanes in code.vectors(stage.block, stage.width):
                scaled = self._scaled(source + at, row.channel + at, lanes, step=1)
                self.result.store(row.target + x * stage.block + at, scaled, lanes)

    def _write_cells(self, row: _Row, columns: range) -> None:
        step = self.spread.stride[1]
        first = (columns.start + self.spread.corner[1]) // step
        for at, lanes in self.code.vectors(len(columns) // step, self.stage.width):
            starts = (row.source + phase * self.phase_gap + first + at for phase in range(step))
            phases = [self._scaled(start, row.channel, lanes, step=0) for start in starts]
            order = [phase * lanes + cell for cell in range(lanes) for phase in range(step)]
            mixed = self.code.hold(tirx.Shuffle(phases, order))
            self.result.store(row.target + columns.start + at * step, mixed, len(order))

    def _scaled(self, source: Expr, channel: Expr, lanes: int, step: int) -> Expr:
        """Returns a vector after its gain and shift. With a `step` of 0, it is of one channel."""
        gain, shift = (load(table, channel, lanes, step) for table in (self.gain, self.shift))
        return self.code.hold(load(self.data, source, lanes) * gain + shift)
