"""Describes the matrices that a product of panels multiplies, and packs their weights.

A panel of rows is copied from the input, and stays in a cache while tiles of weights pass it.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from autosched.backends.cpu.dot_instructions import DotInstruction, Form
from autosched.devices.cpu import line_elements, staggered
from autosched.spaces.program import Packing, PackingStep
from autosched.workloads.elements import SIGNED_SHIFT, as_elements
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import INT32, Tensor

# These are the kinds of `prefetch`, beside 0 for none.
PREFETCH_WEIGHTS = 1
PREFETCH_ROWS = 2  # It fetches the weights too.

_SIGN_BIT = 7
_GROWTH = 2


@dataclass(frozen=True, kw_only=True)
class Panels:
    """Describes [rows, depth] by [depth, columns], for each of `groups` and each of `points`.

    The first row tiles have `tile_rows` rows, and the others one fewer. A chunk is the row tiles
    that are in the panel at once.
    """

    dot: DotInstruction
    groups: int = 1
    batched: bool = False  # Whether the groups are whole matrices, and not parts of the channels.
    points: int = 1
    rows: int
    depth: int  # It is padded to whole steps.
    columns: int
    tile_rows: int
    tile_vectors: int
    row_chunks: int
    column_chunks: int
    unroll: int
    prefetch: int
    threads: int
    spreads: bool = False  # As for a `DepthLoop`.
    # With a `Size` here, a run counts the rows. The fixed ones then size a chunk.
    ranged_rows: Any = None
    joined_rows: int = 1  # So many of those make one of its own, as in Strassen's algorithm.

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.rows, self.tile_rows)

    @property
    def tall_tiles(self) -> int:
        return self.rows - self.row_tiles * (self.tile_rows - 1)

    @property
    def chunk_tiles(self) -> int:
        tiles = ceil_div(self.row_tiles, self.row_chunks)
        # Where a thread took all its rows at once, it goes on doing so for somewhat more.
        grows = self.ranged_rows and self.row_chunks <= self.threads
        return _GROWTH * tiles if grows else tiles

    @property
    def chunk_rows(self) -> int:
        """Returns the rows that a panel has room for, with those that are read and ignored."""
        spare = self.dot.rows_at_once - 1
        return self.chunk_tiles * self.tile_rows + spare

    @property
    def row_stride(self) -> int:
        """Returns the distance between a panel's rows, which end in zeros up to a whole vector."""
        whole_vectors = self.row_vectors * self.row_vector
        is_short = whole_vectors <= 4 * line_elements(self.dot.broadcast)
        return whole_vectors if is_short else staggered(whole_vectors, self.dot.broadcast)

    @property
    def row_vector(self) -> int:
        """Returns how many of a row's values fill a vector."""
        return self.dot.lanes * self.dot.sums.itemsize // self.dot.broadcast.itemsize

    @property
    def row_vectors(self) -> int:
        return ceil_div(self.depth, self.row_vector)

    @property
    def tile_columns(self) -> int:
        return self.tile_vectors * self.dot.lanes

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.columns, self.tile_columns)

    @property
    def header_length(self) -> int:
        """Returns the elements of weights that one integer for each column takes the place of."""
        return self.tile_columns * INT32.itemsize // self.dot.vector.itemsize

    @property
    def headers(self) -> int:
        """Returns how many integers for each column come before a tile's weights.

        The first is the sum of the column's weights, and any second is the form's surplus.
        """
        return self.dot.is_integer + self.dot.has_surplus

    @property
    def tile_length(self) -> int:
        weights = self.dot.weight_parts * self.depth * self.tile_columns
        return self.headers * self.header_length + weights

    @property
    def weights(self) -> Tensor:
        tiles = self.groups * self.column_tiles * self.points
        return Tensor.flat(tiles * self.tile_length, self.dot.vector)


@dataclass(frozen=True)
class PanelWeights(Packing):
    """Packs a tile of weights for each group, column tile and point, in that order.

    A tile is its headers, and then [group of the depth][column][value].
    """

    dot: DotInstruction
    groups: int
    depth: int
    tile_columns: int

    @abstractmethod
    def _matrices(self, filters: np.ndarray) -> np.ndarray:
        """Turns [filter][row][column][channel] into [filter][point][depth]."""

    def _sums(self, filters: np.ndarray, matrices: np.ndarray) -> np.ndarray:
        """Returns, by filter and point, what an input of all ones would give."""
        return filters.sum(axis=(1, 2, 3), dtype=np.int32)[:, None]

    def steps(self, shape: tuple[int, ...]) -> list[PackingStep]:
        raise NotImplementedError("INT8 and BF16 weights must be constants of the model")

    def pack(self, tensor: np.ndarray) -> np.ndarray:
        is_dense = tensor.ndim == 2
        filters = tensor.T[:, None, None] if is_dense else tensor.transpose(0, 2, 3, 1)
        matrices = self._matrices(filters)
        if not self.dot.is_integer:
            matrices = as_elements(matrices, self.dot.vector)
        matrices = matrices.astype(self.dot.vector.name, copy=False)
        matrices = np.pad(matrices, [(0, 0), (0, 0), (0, self.depth - matrices.shape[2])])
        headers = []
        if self.dot.is_integer:
            headers.append(np.broadcast_to(self._sums(filters, matrices), matrices.shape[:2]))
        if self.dot.form is Form.CROSSED:
            headers.append(self._crossed_surplus(matrices))
        elif self.dot.form is Form.MAGNITUDES:
            # Centring x takes 128 times each weight off a sum, and inverting it adds the weight.
            negatives = np.minimum(matrices, 0).sum(axis=2, dtype=np.int32)
            headers.append(negatives - SIGNED_SHIFT * headers[0])
            matrices = self._magnitudes_and_masks(matrices)
        parts = [*map(self._header, headers), self._tiled(matrices, self.dot.depth)]
        return np.concatenate(parts, axis=1).reshape(-1)

    def _crossed_surplus(self, matrices: np.ndarray) -> np.ndarray:
        """Returns each column's sum of w0 * w1. Like the kernel's own sums, it may wrap around."""
        pairs = matrices.reshape(*matrices.shape[:2], -1, 2, self.dot.depth)
        return np.einsum("fpsv,fpsv->fp", pairs[..., 0, :], pairs[..., 1, :], dtype=np.int32)

    def _magnitudes_and_masks(self, matrices: np.ndarray) -> np.ndarray:
        groups = matrices.reshape(*matrices.shape[:2], -1, self.dot.depth)
        masks = (groups >> _SIGN_BIT) ^ np.int8(-SIGNED_SHIFT)
        return np.concatenate([np.abs(groups), masks], axis=-1).reshape(*matrices.shape[:2], -1)

    def _header(self, integers: np.ndarray) -> np.ndarray:
        return self._tiled(integers[..., None], 1).view(self.dot.vector.name)

    def _tiled(self, matrices: np.ndarray, values: int) -> np.ndarray:
        """Returns a row for each tile and point, in which `values` of a column lie side by side."""
        _, points, depth = matrices.shape
        grouped = matrices.reshape(self.groups, -1, points * depth)
        padded = np.pad(grouped, [(0, 0), (0, -grouped.shape[1] % self.tile_columns), (0, 0)])
        tiles = padded.reshape(-1, self.tile_columns, points, depth // values, values)
        # NumPy moves a lane's values far faster as one element.
        lanes = np.ascontiguousarray(tiles).view(f"u{values * tiles.itemsize}")
        ordered = np.ascontiguousarray(lanes.transpose(0, 2, 3, 1, 4))
        return ordered.view(matrices.dtype).reshape(-1, depth * self.tile_columns)
