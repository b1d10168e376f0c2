"""Assembles a matrix product from the convolution's core."""

from dataclasses import dataclass, replace
from typing import Any

from autosched.backends.cpu.emitter import Emitter, load
from autosched.backends.cpu.templates.direct.blocking import DirectBlocking
from autosched.backends.cpu.templates.direct.program import core_of
from autosched.backends.cpu.weight_tiles import ColumnTiles, FilterTiles
from autosched.spaces.program import OUTPUT, ChannelBlocks, Packing, Program, Stage
from autosched.workloads.matmul import Matmul
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import Tensor


def matmul_program(product: Matmul, tiling: DirectBlocking) -> Program:
    core = replace(core_of(tiling), channels_last=True)
    tile = core.tile_vectors * core.lanes
    packings: dict[str, Packing] = dict.fromkeys(product.inputs, ChannelBlocks())
    stages, workspace = [], {}
    if product.constants:
        packings |= {"weights": ColumnTiles(tile), "bias": FilterTiles(1, tile)}
        reads = ("data", *product.constants)
    else:
        pack = PackColumns(product.base_op, tile, core.lanes, core.parallel)
        stages.append(Stage("pack", pack, ("weights",), ("packed",)))
        workspace["packed"] = Tensor.flat(pack.elements, product.dtype)
        reads = ("data", "packed")
    if core.keeps_partial_sums:
        workspace["blocked"] = Tensor.flat(core.blocked_elements, product.dtype)
    reads += product.epilogue.after_bias.operands
    writes = (OUTPUT, "blocked") if core.keeps_partial_sums else (OUTPUT,)
    stages.append(Stage("core", core, reads, writes))
    return Program(tuple(stages), packings, ChannelBlocks(), workspace)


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
        code, (batch, _, depth, columns) = Emitter(self.product.dtype), self.product.sizes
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
