"""Writes the asynchronous copies of one step's factors, from global to shared memory.

Neighbouring threads copy neighbouring chunks of a row. A thread keeps its chunk, and takes
another row in each turn.
"""

import math
from abc import ABC, abstractmethod

from autosched.backends.cuda.templates.pipelined.blocking import Blocking
from autosched.backends.cuda.templates.pipelined.instructions import copy_chunk, fill_chunk
from autosched.backends.cuda.templates.pipelined.tiles import Tile
from autosched.backends.cuda.text import Text, digits, index_type, is_wide, total
from autosched.workloads.sizes import ceil_div

Source = tuple[str, list[str]]  # A chunk's first element, and the conditions that it exists.


class Fetch(ABC):
    """Making one adds the statements that hold for every step."""

    name: str

    def __init__(self, text: Text, blocking: Blocking, tile: Tile, start: int) -> None:
        self.text = text
        self.blocking = blocking
        self.gemm = blocking.gemm
        self._tile = tile
        self._start = start  # The bytes before its tile, in a slot.
        self._turn_rows = blocking.threads // tile.chunks
        self.turns = ceil_div(tile.rows, self._turn_rows)
        self.chunk = f"{self.name}_chunk"
        text.add(f"const unsigned {self.name}_row = threadIdx.x / {tile.chunks};")
        text.add(f"const unsigned {self.chunk} = threadIdx.x % {tile.chunks};")
        text.add(f"const unsigned {self.name}_place = {tile.offset(self.row('0'), self.chunk)};")
        self._prepare()

    def row(self, turn: str) -> str:
        return total([(f"{self.name}_row", 1), (turn, self._turn_rows)])

    def start(self, step: str, slot: str) -> None:
        """Starts this thread's copies of a step, into the slot at that address."""
        text, tile = self.text, self._tile
        self._locate(step)
        with text.loop("turn", self.turns, unrolled=True) as turn:
            place = total([(f"{self.name}_place", 1), (turn, self._turn_rows * tile.pitch)])
            if not tile.repeats_after(self._turn_rows):
                place = tile.offset(self.row(turn), self.chunk)
            address = total([(slot, 1), (place, 1)], self._start)
            is_ragged = tile.rows % self._turn_rows
            with text.branch([f"{self.row(turn)} < {tile.rows}"] if is_ragged else []):
                self._copy(address, self._source(turn))

    def _copy(self, address: str, source: Source) -> None:
        element, conditions = source
        copy_chunk(self.text, address, f"&{element}", conditions)

    def _prepare(self) -> None:  # noqa: B027
        """Adds what its own kind works out once."""

    @abstractmethod
    def _locate(self, step: str) -> None:
        """Adds what all turns of a step share."""

    @abstractmethod
    def _source(self, turn: str) -> Source: ...


class Windows(Fetch):
    """Gathers left. A row knows where its window starts, and which taps are inside the image."""

    name = "left"

    def _prepare(self) -> None:
        text, gemm, conv = self.text, self.gemm, self.gemm.gathered
        matrix_stride, pixel_stride = gemm.left_strides
        height, width = conv.image
        self._strides = width * pixel_stride, pixel_stride
        # The padding may take an index past either end.
        span = gemm.left.size // math.prod(conv.image) * math.prod(conv.padded_image)
        self._wide = is_wide(span)
        self._index = index_type(span)
        self._first_bits: dict[int, int] = {}  # The key is an axis that has padding.
        for axis in (0, 1):
            if any(conv.padding[axis::2]):
                self._first_bits[axis] = conv.kernel[0] if self._first_bits else 0

        text.add(f"{self._index} window[{self.turns}];")
        if self._first_bits:
            text.add(f"unsigned inside[{self.turns}] = {{}};")
        with text.loop("turn", self.turns, unrolled=True, scoped=True) as turn:
            row = f"top + {self.row(turn)}"
            if gemm.rows % self.blocking.rows:  # Rows past the end repeat the last one.
                row = f"min({row}, {gemm.rows - 1}u)"
            text.add(f"const unsigned m = {row};")
            if conv.out_image == conv.image and not self._first_bits:
                terms = [("(int)m", pixel_stride)]
            else:
                image, *pixel = digits("m", [conv.batch, *conv.out_image])
                corner = [self._corner(axis, pixel[axis], turn) for axis in (0, 1)]
                terms = [(image, height * self._strides[0])]
                terms += zip(corner, self._strides, strict=True)
            if gemm.batch > 1:
                terms.append(("blockIdx.z", matrix_stride))
            text.add(f"window[{turn}] = {total(terms, wide=self._wide)};")

    def _corner(self, axis: int, pixel: str, turn: str) -> str:
        """Names where a window starts along an axis, and marks its taps that are in the image."""
        text, conv = self.text, self.gemm.gathered
        name = "yx"[axis]
        text.add(f"const int {name} = {total([(pixel, conv.stride[axis])], -conv.padding[axis])};")
        if axis in self._first_bits:
            with text.loop("tap", conv.kernel[axis], unrolled=True) as tap:
                place = total([(name, 1), (tap, conv.dilation[axis])])
                is_inside = f"(unsigned)((unsigned)({place}) < {conv.image[axis]})"
                text.add(f"inside[{turn}] |= {is_inside} << ({self._first_bits[axis]} + {tap});")
        return name

    def _locate(self, step: str) -> None:
        text, conv, chunk = self.text, self.gemm.gathered, self.gemm.mma.chunk
        text.add(f"const unsigned k = {total([(step, self._tile.chunks), (self.chunk, 1)])};")
        if self._has_tail:
            text.add(f"const bool is_term = k < {self.gemm.depth // chunk};")
            text.add("const unsigned term = is_term ? k : 0;")
        *tap, part = digits(
            "term" if self._has_tail else "k", [*conv.kernel, conv.channels // chunk]
        )
        terms = [(tap[axis], conv.dilation[axis] * self._strides[axis]) for axis in (0, 1)]
        text.add(f"const {self._index} along = {total([*terms, (part, chunk)], wide=self._wide)};")
        if self._first_bits:
            bits = (f"{1 << first}u << ({tap[axis]})" for axis, first in self._first_bits.items())
            text.add(f"const unsigned taps = {' | '.join(bits)};")

    @property
    def _has_tail(self) -> bool:
        return bool(self.blocking.all_steps * self.blocking.depth > self.gemm.depth)

    def _source(self, turn: str) -> Source:
        conditions = ["is_term"] if self._has_tail else []
        if self._first_bits:
            conditions.append(f"(inside[{turn}] & taps) == taps")
        return f"input0[window[{turn}] + along]", conditions

    def _copy(self, address: str, source: Source) -> None:
        element, conditions = source
        if not (conditions and self.gemm.mma.is_integer):
            super()._copy(address, source)
            return
        with self.text.branch(conditions):
            super()._copy(address, (element, []))
        self.text.add("else")
        fill_chunk(self.text, address, "(unsigned)data_zero * 0x01010101u")


class PackedColumns(Fetch):
    """Copies right from its packing, in which each step's tile is one stretch."""

    name = "right"

    def _locate(self, step: str) -> None:
        blocking = self.blocking
        step_size = blocking.tiles[1] * blocking.columns * blocking.depth
        matrix_size = blocking.all_steps * step_size
        wide = is_wide(self.gemm.batch * matrix_size)
        terms = [(step, step_size), ("start", blocking.depth), ("threadIdx.x", self.gemm.mma.chunk)]
        if self.gemm.batch > 1:
            terms.append(("blockIdx.z", matrix_size))
        self.text.add(f"const auto stretch = &input1[{total(terms, wide=wide)}];")

    def _source(self, turn: str) -> Source:
        return f"stretch[{total([(turn, self.blocking.threads * self.gemm.mma.chunk)])}]", []


class RowMajorColumns(Fetch):
    """Copies right as it lies, so that a row of the tile is one term of many columns."""

    name = "right"

    def _prepare(self) -> None:
        first = total([("start", 1), (self.chunk, self.gemm.mma.chunk)])
        self.text.add(f"const unsigned right_column = {first};")

    def _locate(self, step: str) -> None:
        self.text.add(f"const unsigned first_term = {total([(step, self.blocking.depth)])};")

    def _source(self, turn: str) -> Source:
        gemm, blocking = self.gemm, self.blocking
        term = f"first_term + {self.row(turn)}"
        depth = gemm.conv.channels
        conditions = [f"{term} < {depth}"] if blocking.all_steps * blocking.depth > depth else []
        if gemm.columns % blocking.columns:
            conditions.append(f"right_column < {gemm.columns}")
        terms = [("blockIdx.z", depth * gemm.columns), (term, gemm.columns), ("right_column", 1)]
        return f"input1[{total(terms, wide=is_wide(gemm.product.weights.size))}]", conditions
