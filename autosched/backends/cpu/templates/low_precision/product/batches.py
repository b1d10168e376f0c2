"""Packs the right-hand matrices of a batched product, which change from call to call."""

from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from autosched.backends.cpu.conversions import from_float32, to_float32
from autosched.backends.cpu.emitter import Emitter, Expr, load, resized, smaller
from autosched.backends.cpu.templates.low_precision.panels import Panels
from autosched.spaces.program import ChannelBlocks, Program, Stage
from autosched.workloads.low_precision import LowPrecision
from autosched.workloads.tensor import FLOAT32, Tensor


def packing_weights(program: Program, workload: LowPrecision, panels: Panels) -> Program:
    """Returns a program of one core, with a stage before it in the place of packing ahead."""
    (core,) = program.stages
    code = PackMatrices(workload.inputs["weights"], panels)
    pack = Stage("pack", code, reads=("weights",), writes=("packed",))
    reads = tuple("packed" if name == "weights" else name for name in core.reads)
    return replace(
        program,
        stages=(pack, replace(core, reads=reads)),
        packings={**program.packings, "weights": ChannelBlocks()},
        workspace={**program.workspace, "packed": panels.weights},
    )


@dataclass(frozen=True)
class PackMatrices:
    """Does to each matrix, as the kernel runs, what `PanelWeights` does to constant weights."""

    matrices: Tensor
    panels: Panels

    def lower(self) -> Any:
        panels, dot = self.panels, self.panels.dot
        batch, depth, columns = self.matrices.shape
        full = panels.tile_columns
        code = Emitter(FLOAT32)
        source = code.parameter("weights", self.matrices.size, self.matrices.dtype)
        packed = code.parameter("packed", panels.weights.size, dot.vector)

        def row_of(matrix: Expr, row: Expr, tile: Expr, width: int) -> Expr:
            """Returns a tile's part of a row, which is zero past the last row."""
            offset = (matrix * depth + smaller(row, depth - 1)) * columns + tile * full
            values = resized(load(source, offset, width), width, full)
            if self.matrices.dtype != dot.vector:
                numbers = to_float32(code, values, self.matrices.dtype, full)
                values = from_float32(code, numbers, dot.vector, full)
            if depth < panels.depth:
                zeros = code.constant(0, full, dot.vector)
                values = tirx.Select(tirx.convert(row < depth), values, zeros)
            return code.let(values)

        order = [row * full + column for column in range(full) for row in range(dot.depth)]
        with code.tasks(batch, panels.column_tiles, parallel=panels.threads > 1) as (matrix, tile):
            origin = code.let((matrix * panels.column_tiles + tile) * panels.tile_length)
            for whole in code.cases(tile, columns // full, panels.column_tiles):
                width = full if whole else columns % full
                with code.loop(panels.depth // dot.depth) as group:
                    numbers = (group * dot.depth + n for n in range(dot.depth))
                    rows = [row_of(matrix, number, tile, width) for number in numbers]
                    target = origin + group * len(order)
                    code.store(packed, target, tirx.Shuffle(rows, order), len(order))
        return code.function()
