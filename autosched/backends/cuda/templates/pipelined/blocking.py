"""Works out what the knobs imply, for many points at once or for one."""

import math
from collections.abc import Mapping

import numpy as np

from autosched.backends.cuda.templates.pipelined.gemm import Gemm
from autosched.backends.cuda.templates.pipelined.instructions import (
    CHUNK_BYTES,
    LANE_SUMS,
    MMA_COLUMNS,
    MMA_DEPTH_BYTES,
    MMA_ROWS,
    WARP,
)
from autosched.backends.cuda.templates.tiled.tiling import Number
from autosched.workloads.sizes import ceil_div

PAIR = 2  # A lane has the sums of so many neighbouring columns of each instruction.

_BOOKKEEPING_REGISTERS = 22
_FEW_SUMS = 32


class Blocking:
    def __init__(self, gemm: Gemm, knobs: Mapping[str, Number]) -> None:
        self.gemm = gemm
        self.knobs = knobs
        self.warp_rows = MMA_ROWS * knobs["m_tiles"]
        self.warp_columns = MMA_COLUMNS * knobs["n_tiles"]
        self.rows = self.warp_rows * knobs["m_warps"]
        self.columns = self.warp_columns * knobs["n_warps"]
        self.depth = gemm.mma.depth * knobs["slices"]
        self.threads = WARP * knobs["m_warps"] * knobs["n_warps"]
        self.sums = LANE_SUMS * knobs["m_tiles"] * knobs["n_tiles"]
        self.tiles = ceil_div(gemm.rows, self.rows), ceil_div(gemm.columns, self.columns)
        self.grid = math.prod(self.tiles), knobs["split"], gemm.batch
        self.steps = ceil_div(ceil_div(gemm.depth, self.depth), knobs["split"])  # Of one block.
        self.all_steps = self.steps * knobs["split"]
        # Packing puts so many of a lane's columns side by side.
        self.run = PAIR if gemm.transposes_right else knobs["store"]

        # Each tile in shared memory is so many rows of so many chunks.
        chunks = MMA_DEPTH_BYTES // CHUNK_BYTES * knobs["slices"]
        self.left_box = self.rows, chunks
        self.right_box = self.columns, chunks
        if gemm.transposes_right:
            self.right_box = self.depth, self.columns // gemm.mma.chunk
        boxes = self.left_box, self.right_box
        padding = 1 - knobs["swizzle"]
        self.stage_bytes = sum(CHUNK_BYTES * rows * (chunks + padding) for rows, chunks in boxes)
        slots = np.minimum(knobs["stages"], self.steps)
        self.shared_bytes = slots * self.stage_bytes
        self.turns = [ceil_div(math.prod(box), self.threads) for box in boxes]

    @property
    def store_width(self) -> Number:
        """Returns how many results one store writes."""
        gemm = self.gemm
        return np.gcd(self.run, gemm.columns) if gemm.has_channels_last(gemm.workload.output) else 1

    @property
    def loads_operands_early(self) -> Number:
        """Tells whether the bias and the residual wait in registers while the main loop runs."""
        return self.sums <= _FEW_SUMS

    @property
    def matrix_loads(self) -> Number:
        """Returns the `ldmatrix` instructions that feed one slice of a step."""
        return self.knobs["m_tiles"] + self.knobs["n_tiles"] // 2

    @property
    def registers(self) -> Number:
        """Returns an estimate for one thread, which holds two slices of its factors."""
        gemm, knobs = self.gemm, self.knobs
        factors = 2 * 4 * self.matrix_loads
        rows = self.turns[0] * (3 if any(gemm.gathered.padding) else 2)
        addresses = 2 * knobs["slices"] * knobs["swizzle"]
        totals = knobs["n_tiles"] + 2 * knobs["m_tiles"] if gemm.mma.is_integer else 0
        operands = self.sums * self.loads_operands_early
        if gemm.product.epilogue.residual:  # Each result that is stored alone has its own address.
            operands = operands + 8 * knobs["m_tiles"] * (self.store_width == 1)
        return _BOOKKEEPING_REGISTERS + self.sums + factors + rows + addresses + totals + operands
