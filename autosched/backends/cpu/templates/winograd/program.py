"""Assembles a Winograd convolution from its stages: pack, transform, core and unpack."""

from collections.abc import Mapping
from dataclasses import dataclass

from autosched.backends.cpu.dot_instructions import DotInstruction
from autosched.backends.cpu.relayout import Pack, Unpack
from autosched.backends.cpu.stages import ProgramBuilder
from autosched.backends.cpu.templates.winograd.code import InputStage, WinogradCore
from autosched.backends.cpu.templates.winograd.space import WinogradBlocking
from autosched.backends.cpu.templates.winograd.tiles import Tiles
from autosched.backends.cpu.weight_tiles import FilterTiles
from autosched.devices.cpu import Cpu
from autosched.spaces.program import Packing, PackingStep, Program
from autosched.spaces.winograd import weight_steps
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.tensor import PLAIN


@dataclass(frozen=True)
class TransformedFilters(Packing):
    """Packs weights as [chunk of filters][point][filter tile][channel][filter].

    The core reads them in that order.
    """

    output_tile: int
    lanes: int
    tile_filters: int
    span: int

    def steps(self, shape: tuple[int, ...]) -> list[PackingStep]:
        filters, channels = shape[:2]
        missing = (-filters % (self.span * self.tile_filters), -channels % self.lanes, 0, 0)
        padding: list[PackingStep] = [("pad", missing)] if any(missing) else []
        points = (self.output_tile + 2) ** 2
        tiles = (-1, self.span, self.tile_filters, channels + missing[1], points)
        return [
            *padding,
            *weight_steps(self.output_tile),
            ("reshape", tiles),
            ("transpose", (0, 4, 1, 3, 2)),
        ]


def winograd_program(
    conv: Conv2d,
    cpu: Cpu,
    dot: DotInstruction,
    knobs: Mapping[str, int],
    blocking: WinogradBlocking,
) -> Program:
    threads = int(blocking.threads)
    parallel = threads > 1
    tiles = Tiles(
        batch=conv.batch,
        image=conv.image,
        out_image=conv.out_image,
        corner=conv.padding[:2],
        blocks=blocking.blocks,
        dtype=conv.dtype,
        lanes=dot.lanes,
        size=knobs["output_tile"],
        group=knobs["tile_pixels"],
        chunks=int(blocking.chunks),
    )
    unpack = None
    if conv.output.layout == PLAIN:
        unpack = Unpack.of(conv.output, conv.epilogue, cpu, parallel=parallel)
    core = WinogradCore(
        tiles=tiles,
        dot=dot,
        vectors=blocking.vectors,
        tile_vectors=knobs["tile_vectors"],
        span=knobs["filter_span"],
        transforms_input=bool(knobs["fuse_input"]),
        prefetch=bool(knobs["prefetch"]),
        threads=threads,
        epilogue=conv.epilogue.only_bias if unpack else conv.epilogue,
    )
    builder = ProgramBuilder(conv, cpu)
    if conv.data.layout == PLAIN:
        pack = Pack.of(conv, cpu, parallel=parallel)
        builder.prepare("pack", pack, operand="data", buffer="packed", size=pack.elements)
    if not core.transforms_input:
        builder.prepare(
            "transform",
            InputStage(tiles, parallel),
            operand="data",
            buffer="transformed",
            size=tiles.chunks * tiles.chunk_elements,
        )
    weights = TransformedFilters(
        output_tile=tiles.size,
        lanes=dot.lanes,
        tile_filters=core.tile_vectors * dot.lanes,
        span=core.span,
    )
    return builder.finish(
        core,
        constants={"weights": weights, "bias": FilterTiles(1, dot.lanes)},
        scratch={"scratch": core.scratch_elements},
        unpack=unpack,
    )
