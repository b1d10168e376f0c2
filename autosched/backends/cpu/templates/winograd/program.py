"""Assembles a Winograd convolution from its stages: pack, transform, core and unpack."""

from collections.abc import Mapping
from dataclasses import dataclass

from autosched.backends.cpu.relayout import Pack, Unpack
from autosched.backends.cpu.templates.winograd.code import InputStage, WinogradCore
from autosched.backends.cpu.templates.winograd.space import WinogradBlocking
from autosched.backends.cpu.templates.winograd.tiles import Tiles
from autosched.backends.cpu.weight_tiles import FilterTiles
from autosched.spaces.program import OUTPUT, ChannelBlocks, Packing, PackingStep, Program, Stage
from autosched.spaces.winograd import weight_steps
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.tensor import BLOCKED, Tensor


@dataclass(frozen=True)
class TransformedFilters(Packing):
    """As [chunk of filters][point][filter tile][channel][filter], which the core reads in order."""

    output_tile: int
    lanes: int
    tile_filters: int
    span: int

    def steps(self, shape: tuple[int, ...]) -> list[PackingStep]:
        missing = (-shape[0] % (self.span * self.tile_filters), -shape[1] % self.lanes, 0, 0)
        padding: list[PackingStep] = [("pad", missing)]
        tiles = (
            -1,
            self.span,
            self.tile_filters,
            shape[1] + missing[1],
            (self.output_tile + 2) ** 2,
        )
        return [
            *padding * any(missing),
            *weight_steps(self.output_tile),
            ("reshape", tiles),
            ("transpose", (0, 4, 1, 3, 2)),
        ]


def winograd_program(
    conv: Conv2d, lanes: int, knobs: Mapping[str, int], blocking: WinogradBlocking
) -> Program:
    source, result = (ChannelBlocks(lanes if side == BLOCKED else 1) for side in conv.layouts)
    threads, unpacks = int(blocking.threads), result.block == 1
    tiles = Tiles(
        batch=conv.batch,
        image=conv.image,
        out_image=conv.out_image,
        corner=conv.padding[:2],
        blocks=blocking.blocks,
        dtype=conv.dtype,
        lanes=lanes,
        size=knobs["output_tile"],
        group=knobs["tile_pixels"],
        chunks=int(blocking.chunks),
    )
    core = WinogradCore(
        tiles=tiles,
        vectors=blocking.vectors,
        tile_vectors=knobs["tile_vectors"],
        span=knobs["filter_span"],
        transforms_input=bool(knobs["fuse_input"]),
        prefetch=bool(knobs["prefetch"]),
        threads=threads,
        epilogue=conv.epilogue.only_bias if unpacks else conv.epilogue,
    )
    stages, workspace, data = (
        [],
        {"scratch": Tensor.flat(core.scratch_elements, conv.dtype)},
        "data",
    )
    if source.block == 1:
        pack = Pack(
            conv.batch,
            conv.channels,
            conv.image,
            1,
            lanes,
            (0, 0, 0, 0),
            (1, 1),
            conv.dtype,
            lanes,
            threads > 1,
        )
        stages.append(Stage("pack", pack, (data,), (data := "packed",)))
        workspace[data] = Tensor.flat(pack.elements, conv.dtype)
    if not core.transforms_input:
        stages.append(
            Stage("transform", InputStage(tiles, threads > 1), (data,), (data := "transformed",))
        )
        workspace[data] = Tensor.flat(tiles.chunks * tiles.chunk_elements, conv.dtype)
    reads, residual = (data, *conv.constants), conv.epilogue.after_bias.operands
    if unpacks:
        pixels = conv.out_image[0] * conv.out_image[1]
        unpack = Unpack(
            conv.batch, conv.filters, pixels, conv.dtype, lanes, conv.epilogue, threads > 1
        )
        stages.append(Stage("core", core, reads, ("blocked", "scratch")))
        stages.append(Stage("unpack", unpack, ("blocked", *residual), (OUTPUT,)))
        workspace["blocked"] = Tensor.flat(core.output_elements, conv.dtype)
    else:
        stages.append(Stage("core", core, reads + residual, (OUTPUT, "scratch")))
    packings: dict[str, Packing] = {
        "data": source,
        "residual": result,
        "weights": TransformedFilters(tiles.size, lanes, core.tile_vectors * lanes, core.span),
        "bias": FilterTiles(1, lanes),
    }
    return Program(tuple(stages), packings, result, workspace)
