"""Works out the sizes of attention's tiles, and of the buffers that each thread has."""

from dataclasses import dataclass

from autosched.backends.cpu.dot_instructions import DotInstruction
from autosched.devices.cpu import staggered
from autosched.workloads.attention import Attention
from autosched.workloads.ranges import largest
from autosched.workloads.sizes import ceil_div, round_up
from autosched.workloads.tensor import FLOAT32, DType, Tensor


@dataclass(frozen=True, kw_only=True)
class Tiling:
    workload: Attention
    dot: DotInstruction
    tile_rows: int
    tile_vectors: int
    chunk_tiles: int  # So many tiles of queries have their scores in the cache at once.
    unroll: int
    threads: int

    @property
    def chunk_rows(self) -> int:
        return self.chunk_tiles * self.tile_rows

    @property
    def key_columns(self) -> int:
        return self.tile_vectors * self.dot.lanes

    @property
    def value_vectors(self) -> int:
        return min(self.tile_vectors, ceil_div(self.workload.value_columns, self.dot.lanes))

    @property
    def value_columns(self) -> int:
        return self.value_vectors * self.dot.lanes

    @property
    def value_tiles(self) -> int:
        return ceil_div(self.workload.value_columns, self.value_columns)

    @property
    def turn(self) -> int:
        """Returns how many terms one turn of a product's innermost loop adds to each sum."""
        return self.dot.step * self.unroll

    @property
    def vector_depth(self) -> int:
        """Returns how many values of a query or a key fill a vector."""
        return self.dot.lanes * self.dot.depth

    @property
    def depth(self) -> int:
        """Returns the depth with its padding of zeros."""
        return round_up(self.workload.depth, max(self.turn, self.vector_depth))

    @property
    def score_lanes(self) -> int:
        """Returns how many scores the softmax has in flight."""
        return 2 * self.dot.lanes

    @property
    def score_block(self) -> int:
        """Returns what a row of scores is padded to, for the softmax and the second product."""
        return max(self.score_lanes, self.turn)

    @property
    def most_keys(self) -> int:
        """Returns a count of keys that covers the longest row, with any of its paddings."""
        padding = max(self.score_block, self.key_columns)
        return round_up(largest(self.workload.length) + padding, self.score_block)

    @property
    def row_strides(self) -> dict[str, tuple[int, DType]]:
        """Returns what each query takes of each buffer. Powers in float32 replace the scores."""
        factor = self.dot.broadcast
        strides = {
            "panel": (self.depth, factor),
            "scores": (staggered(self.most_keys, FLOAT32), FLOAT32),
            "maxima": (1, FLOAT32),
            "inverse_sums": (1, FLOAT32),
        }
        if factor != FLOAT32:
            strides["powers"] = staggered(self.most_keys, factor), factor
        return strides

    @property
    def own_buffers(self) -> dict[str, Tensor]:
        """Returns the buffers of one thread."""
        rows = self.chunk_rows + self.dot.rows_at_once - 1
        lengths = {name: (rows * n, dtype) for name, (n, dtype) in self.row_strides.items()}
        lengths["packed_keys"] = self.most_keys * self.depth, self.dot.vector
        columns = self.value_tiles * self.value_columns
        lengths["packed_values"] = self.most_keys * columns, self.dot.vector
        return {name: Tensor.flat(staggered(n, t), t) for name, (n, t) in lengths.items()}

    @property
    def scratch(self) -> dict[str, Tensor]:
        buffers = self.own_buffers.items()
        return {name: Tensor.flat(self.threads * t.size, t.dtype) for name, t in buffers}
