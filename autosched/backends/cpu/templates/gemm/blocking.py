"""Works out a blocked product's loop counts and cost from its knobs, for many points at once.

The knobs call a row a pixel, a column a filter, and a step of the depth a channel.
"""

from dataclasses import dataclass

import numpy as np

from autosched.backends.cpu.cost import USABLE_CACHE_SHARE, CpuCost
from autosched.backends.cpu.dot_instructions import DotInstruction
from autosched.devices.cpu import CACHE_LINE_BYTES
from autosched.devices.machine import Machine
from autosched.spaces.cost import Quantity
from autosched.spaces.space import Columns
from autosched.workloads.sizes import ceil_div, round_up


@dataclass(frozen=True, kw_only=True)
class Gemm:
    """Describes `count` products of [rows, depth] by [depth, columns].

    Each is summed over `taps` such pairs of matrices.
    """

    count: int
    weight_sets: int  # The products take turns among so many right-hand sides.
    rows: int
    depth: int
    columns: int
    taps: int = 1


@dataclass(frozen=True, kw_only=True)
class Loops:
    """Holds the loop counts of one schedule. `Blocking` explains them."""

    gemm: Gemm
    dot: DotInstruction
    strip: int
    tile_rows: int
    tile_vectors: int
    depth_block: int
    passes: int
    row_chunks: int
    column_chunks: int
    unroll: int
    prefetch: int  # It is 0, PREFETCH_EACH or PREFETCH_SHARED.
    parallel: bool

    @property
    def depth_blocks(self) -> int:
        return ceil_div(self.gemm.depth, self.depth_block)

    @property
    def vectors(self) -> int:
        return ceil_div(self.gemm.columns, self.dot.lanes)

    @property
    def tile_columns(self) -> int:
        return self.tile_vectors * self.dot.lanes

    @property
    def blocked_elements(self) -> int:
        """Returns the size of the sums when they are laid out as [product][vector][row][lane]."""
        return self.gemm.count * self.vectors * self.gemm.rows * self.dot.lanes


class Blocking:
    """Rows are cut into strips, and strips into register tiles.

    A strip mixes tiles of `tile_pixels` rows with tiles of one row fewer, so no size leaves a
    narrow, slow tail. Columns are cut into tiles of `tile_vectors` vectors, and one shorter tile.
    The depth is cut into blocks, which are summed in one or more passes. A task is one chunk of
    row tiles by one chunk of column tiles.
    """

    def __init__(
        self,
        gemm: Gemm,
        dot: DotInstruction,
        machine: Machine,
        knobs: Columns,
        *,
        strip: np.ndarray | int,
        depth_block: np.ndarray,
    ) -> None:
        self.gemm = gemm
        self.dot = dot
        self.machine = machine
        self.knobs = knobs
        self.threads = np.where(knobs["threaded"], machine.threads, 1)
        self.strip = strip
        self.row_tiles = gemm.rows // strip * ceil_div(strip, knobs["tile_pixels"])
        self.vectors = ceil_div(gemm.columns, dot.lanes)
        self.column_tiles = ceil_div(self.vectors, knobs["tile_vectors"])
        self.depth_block = depth_block
        self.depth_blocks = ceil_div(gemm.depth, depth_block)
        self.passes = np.minimum(self.depth_blocks, ceil_div(gemm.depth, knobs["channel_span"]))
        self.row_chunks = self._chunks(gemm.rows, knobs["pixel_span"], self.row_tiles)
        self.column_chunks = self._chunks(gemm.columns, knobs["filter_span"], self.column_tiles)
        self.tasks = gemm.count * self.column_chunks * self.row_chunks

    def _chunks(self, size: int, span: np.ndarray, tiles: np.ndarray) -> np.ndarray:
        chunks = ceil_div(size, span)
        return np.minimum(tiles, np.where(chunks > 1, round_up(chunks, self.threads), 1))

    def loops(self) -> Loops:
        """Returns the counts as plain numbers, for knobs that are of one point."""
        return Loops(
            gemm=self.gemm,
            dot=self.dot,
            strip=int(self.strip),
            tile_rows=int(self.knobs["tile_pixels"]),
            tile_vectors=int(self.knobs["tile_vectors"]),
            depth_block=int(self.depth_block),
            passes=int(self.passes),
            row_chunks=int(self.row_chunks),
            column_chunks=int(self.column_chunks),
            unroll=int(self.knobs["unroll"]),
            prefetch=int(self.knobs["prefetch"]),
            parallel=bool(self.threads > 1),
        )

    def _input_rows(self) -> Quantity:
        """Returns how many rows the input of one product holds."""
        return self.gemm.rows

    def _tile_reads(self) -> tuple[Quantity, Quantity]:
        """Returns the count and the length of the stretches of input rows that a tile reads."""
        return 1, self.knobs["tile_pixels"]

    def _chunk_reads(self) -> Quantity:
        """Returns how many input rows a chunk reads."""
        return self.gemm.rows / self.row_chunks

    def cost(self) -> CpuCost:
        gemm, knobs, cpu = self.gemm, self.knobs, self.machine.device
        input_itemsize = self.dot.broadcast.itemsize
        weight_vector_bytes = self.dot.vector.itemsize * self.dot.lanes
        depth = self.depth_blocks * self.depth_block
        pass_depth = depth / self.passes
        steps = float(gemm.count * gemm.taps) * depth
        blocked = knobs["input_block"] > 1

        stretches, length = self._tile_reads()
        # Unblocked input is fetched a whole cache line at a time, however little a tile uses.
        stretch_bytes = input_itemsize * length + np.where(blocked, 0, CACHE_LINE_BYTES)
        tile_input = pass_depth * stretches * stretch_bytes
        tile_weights = pass_depth * gemm.taps * knobs["tile_vectors"] * weight_vector_bytes
        chunk_input = np.maximum(tile_input, input_itemsize * pass_depth * self._chunk_reads())
        weights = 1.0 * depth * gemm.taps * self.vectors * weight_vector_bytes
        output = 1.0 * gemm.rows * self.vectors * self.dot.lanes * self.dot.sums.itemsize
        chunk_output = output / (self.row_chunks * self.column_chunks)
        chunk_weights = weights / self.column_chunks
        input_sweep = chunk_input * self.passes * self.row_chunks

        def traffic(cache_bytes: int) -> np.ndarray:
            """Returns the bytes that a cache takes in. A loop that outgrows it fetches again."""
            room = USABLE_CACHE_SHARE * cache_bytes
            sweep = chunk_input + tile_weights
            one_pass = chunk_input + chunk_weights / self.passes + chunk_output
            task = chunk_input * self.passes + chunk_weights + chunk_output
            weight_reads = np.select(
                [task < room, tile_weights + tile_input < room],
                [1, self.row_chunks],
                self.row_tiles,
            )
            input_reads = np.where(sweep < room, self.column_chunks, self.column_tiles)
            output_trips = np.where(one_pass < room, 1, 2 * self.passes - 1)
            moved = weights * weight_reads + input_sweep * input_reads + output * output_trips
            return gemm.count * moved

        return CpuCost(
            lanes=self.dot.lanes,
            tile_pixels=knobs["tile_pixels"],
            tile_vectors=knobs["tile_vectors"],
            input_block=knobs["input_block"],
            input_step_bytes=input_itemsize * np.where(blocked, 1, self._input_rows()),
            unroll=knobs["unroll"],
            prefetch=knobs["prefetch"],
            inner_steps=self.depth_block,
            tile_steps=pass_depth * gemm.taps,
            passes=self.passes,
            tiles=gemm.count * self.row_tiles * self.column_tiles * self.passes,
            fmas=steps * gemm.rows * self.vectors,
            loads=steps * (gemm.rows * self.column_tiles + self.row_tiles * self.vectors),
            tile_weight_bytes=tile_weights,
            tile_input_bytes=tile_input,
            chunk_input_bytes=chunk_input,
            chunk_output_bytes=chunk_output,
            chunk_weight_bytes=chunk_weights,
            weight_reuse=self.row_tiles / self.row_chunks,
            input_reuse=self.column_tiles / self.column_chunks,
            l2_traffic_bytes=traffic(cpu.l1_bytes),
            l3_traffic_bytes=traffic(cpu.l2_bytes),
            tasks=self.tasks,
            threads=self.threads,
            busiest_share=self._busiest_share(),
            weight_splits=self.column_chunks,
            weight_bytes=gemm.weight_sets * weights,
        )

    def _busiest_share(self) -> np.ndarray:
        """Allows for chunks that differ by a tile, which evens out over a thread's tasks."""
        row_rounding = round_up(self.row_tiles, self.row_chunks) / self.row_tiles
        column_rounding = round_up(self.column_tiles, self.column_chunks) / self.column_tiles
        tasks_each = ceil_div(self.tasks, self.threads)
        return np.minimum(1, (tasks_each + row_rounding * column_rounding - 1) / self.tasks)
