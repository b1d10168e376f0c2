"""Writes the stages of a product of row-major matrices."""

from dataclasses import dataclass
from typing import Any

from autosched.backends.cpu.emitter import Emitter, Expr, load, resized
from autosched.backends.cpu.microkernel import RegisterTile
from autosched.backends.cpu.stages import ProgramBuilder
from autosched.backends.cpu.templates.gemm.blocking import Loops
from autosched.backends.cpu.templates.gemm.code import (
    BlockedOffset,
    GemmWriter,
    InputStrides,
    TilePlace,
)
from autosched.backends.cpu.weight_tiles import ColumnTiles, FilterTiles
from autosched.devices.cpu import Cpu
from autosched.spaces.program import Program
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.matmul import Matmul
from autosched.workloads.sizes import ceil_div


def matmul_program(product: Matmul, cpu: Cpu, loops: Loops) -> Program:
    builder = ProgramBuilder(product, cpu)
    if not product.constants:
        pack = PackColumns(product.base_op, loops.tile_columns, loops.dot.lanes, loops.parallel)
        builder.prepare("pack", pack, operand="weights", buffer="packed", size=pack.elements)
    return builder.finish(
        MatmulCore(loops, product.epilogue),
        constants={
            "weights": ColumnTiles(loops.tile_columns),
            "bias": FilterTiles(1, loops.tile_columns),
        },
        scratch={"blocked": loops.blocked_elements} if loops.passes > 1 else None,
    )


@dataclass(frozen=True)
class MatmulCore:
    loops: Loops
    epilogue: Epilogue

    def lower(self) -> Any:
        return _MatmulWriter(self).write()


class _MatmulWriter(GemmWriter):
    def __init__(self, core: MatmulCore) -> None:
        loops = core.loops
        strides = InputStrides(
            product=loops.gemm.rows * loops.gemm.depth, depth_block=loops.depth_block, depth=1
        )
        super().__init__(loops, strides, core.epilogue, own_partial_sums=loops.passes > 1)

    def _row_starts(self, place: TilePlace, rows: int) -> list[Expr]:
        depth = self.loops.gemm.depth
        first = self.code.let(place.product * self.strides.product + place.start * depth)
        return [first + row * depth for row in range(rows)]

    def _store(
        self, sums: RegisterTile, place: TilePlace, first_row: Expr, blocked: BlockedOffset
    ) -> None:
        gemm, lanes, vectors = self.loops.gemm, self.lanes, self.loops.vectors
        origin = (place.product * gemm.rows + first_row) * gemm.columns + place.first_vector * lanes
        for vector in range(sums.vectors):
            # Only the last vector of all can be short, and only a tile's last can be that one.
            ragged = vector == sums.vectors - 1 and gemm.columns % lanes != 0
            whole_vectors = vectors - 1 if ragged else vectors
            for whole in self.code.cases(place.first_vector + vector, whole_vectors, vectors):
                width = lanes if whole else gemm.columns % lanes
                for row in range(sums.rows):
                    value = resized(sums[row, vector], lanes, width)
                    self.result.store(origin + (row * gemm.columns + vector * lanes), value, width)


@dataclass(frozen=True)
class PackColumns:
    """Does to each right-hand matrix, as the kernel runs, what `ColumnTiles` does to weights."""

    product: Matmul
    tile: int
    lanes: int
    parallel: bool

    @property
    def tiles(self) -> int:
        return ceil_div(self.product.columns, self.tile)

    @property
    def elements(self) -> int:
        return self.product.batch * self.tiles * self.product.depth * self.tile

    def lower(self) -> Any:
        code = Emitter(self.product.dtype)
        batch, _, depth, columns = self.product.sizes
        source = code.parameter("weights", batch * depth * columns)
        packed = code.parameter("packed", self.elements)
        with code.tasks(batch, self.tiles, parallel=self.parallel) as (matrix, tile):
            for whole in code.cases(tile, columns // self.tile, self.tiles):
                width = self.tile if whole else columns % self.tile
                with code.loop(depth) as row:
                    origin = (matrix * depth + row) * columns + tile * self.tile
                    target = ((matrix * self.tiles + tile) * depth + row) * self.tile
                    for at, lanes in code.vectors(self.tile - width, self.lanes):
                        code.store(packed, target + width + at, code.constant(0.0, lanes), lanes)
                    for at, lanes in code.vectors(width, self.lanes):
                        code.store(packed, target + at, load(source, origin + at, lanes), lanes)
        return code.function()
