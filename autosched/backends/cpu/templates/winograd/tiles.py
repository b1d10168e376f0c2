"""Cuts an image into Winograd's tiles and transforms them, a vector of channels at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from autosched.backends.cpu.emitter import (
    Buffer,
    Emitter,
    Expr,
    index,
    larger,
    load,
    smaller,
)
from autosched.backends.cpu.transforms import transformed
from autosched.devices.cpu import staggered
from autosched.spaces.winograd import input_transform, output_transform
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import DType


@dataclass(frozen=True)
class Tiles:
    """A transformed chunk is [point][group][block of channels][tile][channel].

    The first groups have `group` tiles, and the others one fewer.
    """

    batch: int
    image: tuple[int, int]
    out_image: tuple[int, int]
    corner: tuple[int, ...]  # The padding at the top and on the left.
    blocks: int
    dtype: DType
    lanes: int
    size: int  # Results along a tile's side.
    group: int
    chunks: int

    @property
    def side(self) -> int:
        return self.size + 2

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.out_image[0], self.size), ceil_div(self.out_image[1], self.size)

    @property
    def count(self) -> int:
        return self.batch * self.grid[0] * self.grid[1]

    @property
    def groups(self) -> int:
        return ceil_div(self.count, self.group)

    @property
    def full_groups(self) -> int:
        return self.count - self.groups * (self.group - 1)

    @property
    def chunk_groups(self) -> int:
        return ceil_div(self.groups, self.chunks)

    @property
    def point_elements(self) -> int:
        return staggered(self.chunk_groups * self.blocks * self.group * self.lanes, self.dtype)

    @property
    def chunk_elements(self) -> int:
        return self.side**2 * self.point_elements

    @property
    def input_elements(self) -> int:
        return self.batch * self.blocks * self.image[0] * self.image[1] * self.lanes

    @contextmanager
    def each(self, code: Emitter, chunk: Expr) -> Iterator[tuple[Expr, Expr, Expr, Expr, Expr]]:
        """Yields each tile of a chunk as its group, its place there, its image, row and column."""
        groups, first = code.share(chunk, self.chunks, self.groups)
        with code.loop(groups) as group:
            start, end = (
                code.let(n * (self.group - 1) + smaller(n, self.full_groups))
                for n in (first + group, first + group + 1)
            )
            with code.loop(end - start) as place:
                rest, column = code.divmod(start + place, self.grid[1])
                image, row = code.divmod(rest, self.grid[0])
                yield group, place, image, code.let(row * self.size), code.let(column * self.size)

    def transform_input(
        self, code: Emitter, data: Buffer, target: Buffer, origin: Expr, chunk: Expr, block: Expr
    ) -> None:
        height, width = self.image
        lanes, side = self.lanes, self.side
        transform = input_transform(self.size)
        halfway = code.registers(side * side, lanes)
        zero = code.constant(0.0, lanes)

        def transform_columns(plane: Expr, top: Expr, left: Expr, *, inside: bool) -> None:
            """Fills `halfway`. Unless all rows are `inside` the image, those outside read zero."""
            rows = [top + i for i in range(side)]
            if not inside:
                rows = [code.let(larger(0, smaller(y, height - 1))) for y in rows]
            with code.loop(code.opaque(side)) as j:
                in_image = code.let(tirx.all(left + j >= 0, left + j < width))
                with code.when(in_image):
                    values = [
                        load(data, (plane + y * width + left + j) * lanes, lanes) for y in rows
                    ]
                    if not inside:
                        values = [
                            tirx.Select(rows[i] == top + i, value, zero)
                            for i, value in enumerate(values)
                        ]
                    for i, value in enumerate(
                        transformed(code, transform, values, lanes, self.dtype)
                    ):
                        halfway[j + i * side] = value
                with code.when(tirx.Not(in_image)):
                    for i in range(side):
                        halfway[j + i * side] = zero

        with self.each(code, chunk) as (group, place, image, row, column):
            top = code.let(index(row - self.corner[0]))
            left = code.let(index(column - self.corner[1]))
            plane = code.let((image * self.blocks + block) * (height * width))
            whole = code.let(tirx.all(top >= 0, top + side <= height))
            with code.when(whole):
                transform_columns(plane, top, left, inside=True)
            with code.when(tirx.Not(whole)):
                transform_columns(plane, top, left, inside=False)
            at = code.let(origin + ((group * self.blocks + block) * self.group + place) * lanes)
            with code.loop(code.opaque(side)) as i:
                values = [halfway[i * side + j] for j in range(side)]
                for j, value in enumerate(transformed(code, transform, values, lanes, self.dtype)):
                    code.store(target, at + (i * side + j) * self.point_elements, value, lanes)

    def transform_output(
        self,
        code: Emitter,
        read: Callable[[Expr], Expr],
        write: Callable[[Expr, Expr], None],
        row: Expr,
        column: Expr,
    ) -> None:
        """Turns one tile's sums into its results.

        `read` takes a point. `write` takes a pixel of the image, and its value.
        """
        height, width = self.out_image
        lanes, side = self.lanes, self.side
        transform = output_transform(self.size)
        halfway = code.registers(self.size * side, lanes)
        with code.loop(code.opaque(side)) as j:
            values = [read(j + i * side) for i in range(side)]
            for i, value in enumerate(transformed(code, transform, values, lanes, self.dtype)):
                halfway[j + i * side] = value
        with code.loop(code.let(smaller(code.opaque(self.size), height - row))) as i:
            values = [halfway[i * side + j] for j in range(side)]
            for j, value in enumerate(transformed(code, transform, values, lanes, self.dtype)):
                with code.when(j < (width % self.size or self.size) or column + j < width):
                    write((row + i) * width + column + j, value)
