"""Writes the stages around a core, which pad and convert between NCHW and blocks of channels."""

from dataclasses import dataclass
from typing import Any, Self

from tvm import tirx

from autosched.backends.cpu.emitter import Buffer, Emitter, Expr, load, resized, smaller
from autosched.backends.cpu.epilogue import ResultWriter
from autosched.devices.cpu import Cpu
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.sizes import ceil_div, round_up
from autosched.workloads.tensor import DType, Tensor
from autosched.workloads.window import Windowed


@dataclass(frozen=True, kw_only=True)
class Pack:
    """Copies images into a zero border, keeping their block size or blocking NCHW ones."""

    images: int
    channels: int
    image: tuple[int, int]
    source_block: int
    block: int
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    step: tuple[int, int] = (1, 1)  # The distance between the rows, and the columns, that it keeps.
    dtype: DType
    lanes: int
    parallel: bool

    @classmethod
    def of(cls, workload: Windowed, cpu: Cpu, *, parallel: bool) -> Self:
        """Returns the stage that turns a workload's NCHW input into the CPU's blocked layout."""
        return cls(
            images=workload.batch,
            channels=workload.channels,
            image=workload.image,
            source_block=1,
            block=cpu.channel_block,
            dtype=workload.dtype,
            lanes=cpu.lanes(workload.dtype),
            parallel=parallel,
        )

    @property
    def kept(self) -> tuple[int, int]:
        return ceil_div(self.image[0], self.step[0]), ceil_div(self.image[1], self.step[1])

    @property
    def packed_image(self) -> tuple[int, int]:
        top, left, bottom, right = self.padding
        return top + self.kept[0] + bottom, left + self.kept[1] + right

    @property
    def blocks(self) -> int:
        return ceil_div(self.channels, self.block)

    @property
    def elements(self) -> int:
        return self.images * self.blocks * self.packed_image[0] * self.packed_image[1] * self.block

    def lower(self) -> Any:
        code = Emitter(self.dtype)
        height, width = self.image
        source = code.parameter("data", self.images * self.channels * height * width)
        packed = code.parameter("packed", self.elements)
        top, left, _, right = self.padding
        kept_rows, kept_width = self.kept
        rows, row_width = self.packed_image
        if not any(self.padding) and self.step == (1, 1):
            # One long row has one tail, where many short ones would each have theirs.
            kept_width = row_width = rows * row_width
            kept_rows = rows = 1
        with code.tasks(self.images, self.blocks, rows, parallel=self.parallel) as task:
            image, block, row = task
            packed_row = (image * self.blocks + block) * rows + row
            start = code.let(packed_row * (row_width * self.block))
            inside = rows == kept_rows or tirx.all(row >= top, row < top + kept_rows)
            with code.when(rows > kept_rows and tirx.Not(inside)):
                self._zero(code, packed, start, row_width)
            with code.when(inside):
                self._zero(code, packed, start, left)
                self._zero(code, packed, start + (left + kept_width) * self.block, right)
                plane = (image * self.channels + block * self.block) * (height * width)
                origin = code.let(plane + (row - top) * (self.step[0] * width * self.source_block))
                target = start + left * self.block
                if self.source_block == self.block:
                    for at, lanes in code.vectors(kept_width * self.block, self.lanes):
                        code.store(packed, target + at, load(source, origin + at, lanes), lanes)
                else:
                    self._block_row(
                        code,
                        source,
                        packed,
                        origin=origin,
                        target=target,
                        block=block,
                        width=kept_width,
                    )
        return code.function()

    def _block_row(
        self,
        code: Emitter,
        source: Buffer,
        packed: Buffer,
        *,
        origin: Expr,
        target: Expr,
        block: Expr,
        width: int,
    ) -> None:
        lanes = self.lanes
        plane = self.image[0] * self.image[1]
        step = self.step[1]
        ragged = self.channels % self.block != 0
        last = self.channels - 1 - block * self.block
        for at, pixels in code.vectors(width, lanes):
            with code.loop(self.block // lanes) as part:
                rows = []
                for lane in range(lanes):
                    channel = part * lanes + lane
                    offset = (smaller(channel, last) if ragged else channel) * plane
                    values = load(source, origin + offset + at * step, pixels, step)
                    row = resized(values, pixels, lanes)
                    if ragged:
                        is_real = tirx.convert(channel <= last)
                        row = tirx.Select(is_real, row, code.constant(0.0, lanes))
                    rows.append(row)
                for pixel, vector in enumerate(code.transposed(rows)[:pixels]):
                    offset = target + (at + pixel) * self.block + part * lanes
                    code.store(packed, offset, vector, lanes)

    def _zero(self, code: Emitter, packed: Buffer, start: Expr, pixels: int) -> None:
        for at, lanes in code.vectors(pixels * self.block, self.lanes):
            code.store(packed, start + at, code.constant(0.0, lanes), lanes)


@dataclass(frozen=True, kw_only=True)
class Unpack:
    """Turns blocks of one vector of channels into NCHW, and finishes the epilogue."""

    images: int
    channels: int
    pixels: int
    dtype: DType
    lanes: int
    epilogue: Epilogue
    parallel: bool

    @classmethod
    def of(
        cls, output: Tensor, epilogue: Epilogue, cpu: Cpu, *, parallel: bool, groups: int = 1
    ) -> Self:
        """Returns the stage for an output of which each group has its own blocks of channels."""
        batch, channels, height, width = output.shape
        return cls(
            images=batch * groups,
            channels=channels // groups,
            pixels=height * width,
            dtype=output.dtype,
            lanes=cpu.lanes(output.dtype),
            epilogue=epilogue.after_bias,
            parallel=parallel,
        )

    @property
    def blocked_elements(self) -> int:
        return self.images * round_up(self.channels, self.lanes) * self.pixels

    def lower(self) -> Any:
        code = Emitter(self.dtype)
        lanes = self.lanes
        blocks = ceil_div(self.channels, lanes)
        blocked = code.parameter("blocked", self.blocked_elements)
        result = ResultWriter(code, self.images * self.channels * self.pixels, self.epilogue)
        with code.tasks(self.images, blocks, parallel=self.parallel) as (image, block):
            source = code.let((image * blocks + block) * (self.pixels * lanes))
            target = code.let((image * self.channels + block * lanes) * self.pixels)
            real = self.channels - block * lanes if self.channels % lanes else lanes
            for at, width in code.vectors(self.pixels, lanes):
                pixels = [load(blocked, source + (at + i) * lanes, lanes) for i in range(width)]
                result.store_planes(target + at, pixels, lanes, self.pixels, real)
        return code.function()
