"""Writes the stages of a direct convolution: pack, a blocked product over the taps, and unpack."""

import math
from dataclasses import dataclass, replace
from typing import Any

from autosched.backends.cpu.emitter import Expr
from autosched.backends.cpu.microkernel import RegisterTile
from autosched.backends.cpu.relayout import Pack, Unpack
from autosched.backends.cpu.stages import ProgramBuilder
from autosched.backends.cpu.templates.direct.blocking import DirectBlocking
from autosched.backends.cpu.templates.gemm.blocking import Loops
from autosched.backends.cpu.templates.gemm.code import (
    BlockedOffset,
    GemmWriter,
    InputStrides,
    TapAxis,
    TilePlace,
)
from autosched.backends.cpu.weight_tiles import FilterTiles
from autosched.spaces.program import Program
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.tensor import PLAIN


def direct_program(blocking: DirectBlocking) -> Program:
    conv = blocking.conv
    cpu = blocking.machine.device
    loops = blocking.loops()
    builder = ProgramBuilder(conv, cpu)
    pack = Pack(
        images=loops.gemm.count,
        channels=conv.group_channels,
        image=conv.image,
        source_block=blocking.source_block,
        block=int(blocking.knobs["input_block"]),
        padding=conv.padding,
        step=conv.stride if blocking.compacts else (1, 1),
        dtype=conv.dtype,
        lanes=loops.dot.lanes,
        parallel=loops.parallel,
    )
    if blocking.packs:
        builder.prepare("pack", pack, operand="data", buffer="packed", size=pack.elements)
    stores_planes = bool(blocking.knobs["fuse_unpack"])
    unpack = None
    if conv.output.layout == PLAIN and not stores_planes:
        unpack = Unpack.of(
            conv.output, conv.epilogue, cpu, parallel=loops.parallel, groups=conv.groups
        )
        whole_vectors = replace(loops.gemm, columns=loops.vectors * loops.dot.lanes)
        loops = replace(loops, gemm=whole_vectors)
    core = DirectCore(
        loops=loops,
        epilogue=conv.epilogue.only_bias if unpack else conv.epilogue,
        image=pack.packed_image,
        input_block=pack.block,
        kernel=conv.kernel,
        stride=(1, 1) if blocking.compacts else conv.stride,
        dilation=conv.dilation,
        out_width=conv.out_image[1],
        gathers=bool(blocking.gathers),
        stores_planes=stores_planes,
    )
    return builder.finish(
        core,
        constants={
            "weights": FilterTiles(conv.groups, loops.tile_columns, loops.depth_block),
            "bias": FilterTiles(conv.groups, loops.tile_columns),
        },
        scratch={"blocked": loops.blocked_elements} if core.own_partial_sums else None,
        unpack=unpack,
    )


@dataclass(frozen=True, kw_only=True)
class DirectCore:
    """Convolves input that is already padded, as [image][block][row][column][channel]."""

    loops: Loops
    epilogue: Epilogue
    image: tuple[int, int]
    input_block: int
    kernel: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    out_width: int
    gathers: bool  # Whether a tile's pixels lie at uneven distances in the input.
    stores_planes: bool  # Whether it stores NCHW, and not blocks of filters.

    @property
    def own_partial_sums(self) -> bool:
        """Tells whether sums need a buffer of their own between passes, as NCHW output does."""
        return self.stores_planes and self.loops.passes > 1

    def lower(self) -> Any:
        return _DirectWriter(self).write()


class _DirectWriter(GemmWriter):
    def __init__(self, core: DirectCore) -> None:
        self.core = core
        loops = core.loops
        plane = math.prod(core.image)
        strides = InputStrides(
            product=plane * loops.depth_blocks * loops.depth_block,
            depth_block=plane * loops.depth_block,
            depth=plane if core.input_block == 1 else 1,
            taps=(
                TapAxis(core.kernel[0], core.dilation[0] * core.image[1] * core.input_block),
                TapAxis(core.kernel[1], core.dilation[1] * core.input_block),
            ),
        )
        super().__init__(loops, strides, core.epilogue, own_partial_sums=core.own_partial_sums)

    def _row_starts(self, place: TilePlace, rows: int) -> list[Expr]:
        """Returns the corner of each pixel's window."""
        core, code = self.core, self.code
        across = core.stride[1] * core.input_block
        down = core.stride[0] * core.image[1] * core.input_block
        image = place.product * self.strides.product
        if not core.gathers:
            first = code.let(image + place.strip * down + place.start * across)
            return [first + pixel * across for pixel in range(rows)]
        pixels = (code.divmod(place.start + pixel, core.out_width) for pixel in range(rows))
        return [code.let(image + y * down + x * across) for y, x in pixels]

    def _store(
        self, sums: RegisterTile, place: TilePlace, first_row: Expr, blocked: BlockedOffset
    ) -> None:
        gemm, lanes = self.loops.gemm, self.lanes
        if not self.core.stores_planes:
            for row, vector in sums:
                self.result.store(blocked(row, vector), sums[row, vector], lanes)
            return
        for vector in range(sums.vectors):
            first = (place.first_vector + vector) * lanes
            self.result.store_planes(
                self.code.let((place.product * gemm.columns + first) * gemm.rows + first_row),
                [sums[row, vector] for row in range(sums.rows)],
                lanes,
                plane=gemm.rows,
                channels=gemm.columns - first if gemm.columns % lanes else lanes,
            )
