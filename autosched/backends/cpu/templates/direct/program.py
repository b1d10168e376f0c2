"""Assembles a direct convolution from its stages: pack, core and unpack."""

from dataclasses import replace

from autosched.backends.cpu.relayout import Pack, Unpack
from autosched.backends.cpu.templates.direct.blocking import DirectBlocking
from autosched.backends.cpu.templates.direct.code import DirectCore
from autosched.backends.cpu.weight_tiles import FilterTiles
from autosched.spaces.program import OUTPUT, ChannelBlocks, Packing, Program, Stage
from autosched.workloads.tensor import BLOCKED, Tensor


def core_of(tiling: DirectBlocking) -> DirectCore:
    conv, knobs = tiling.conv, {name: int(value) for name, value in tiling.knobs.items()}
    return DirectCore(
        images=tiling.images,
        groups=conv.groups,
        image=conv.image,
        input_block=knobs["input_block"],
        slabs=int(tiling.slabs),
        depth=int(tiling.depth),
        kernel=conv.kernel,
        stride=conv.stride,
        dilation=conv.dilation,
        out_image=conv.out_image,
        filters=conv.group_filters,
        plain_output=bool(knobs["fuse_unpack"]),
        epilogue=conv.epilogue,
        dtype=conv.dtype,
        lanes=tiling.lanes,
        run=int(tiling.run),
        gathers=bool(tiling.gathers),
        tile_pixels=knobs["tile_pixels"],
        tile_vectors=knobs["tile_vectors"],
        passes=int(tiling.passes),
        pixel_chunks=int(tiling.pixel_chunks),
        filter_chunks=int(tiling.filter_chunks),
        unroll=knobs["unroll"],
        prefetch=knobs["prefetch"],
        parallel=bool(tiling.threads > 1),
    )


def direct_program(tiling: DirectBlocking) -> Program:
    conv, lanes = tiling.conv, tiling.lanes
    knobs = {name: int(value) for name, value in tiling.knobs.items()}
    source, result = (ChannelBlocks(lanes if side == BLOCKED else 1) for side in conv.layouts)
    parallel = bool(tiling.threads > 1)
    unpacks = result.block == 1 and not knobs["fuse_unpack"]
    pack = Pack(
        images=tiling.images,
        channels=conv.group_channels,
        image=conv.image,
        source_block=source.block,
        block=knobs["input_block"],
        padding=conv.padding,
        step=conv.stride if tiling.compacts else (1, 1),
        dtype=conv.dtype,
        lanes=lanes,
        parallel=parallel,
    )
    core = replace(
        core_of(tiling),
        image=pack.packed_image,
        stride=(1, 1) if tiling.compacts else conv.stride,
    )
    if unpacks:
        core = replace(core, filters=tiling.vectors * lanes, epilogue=conv.epilogue.only_bias)

    stages, workspace = [], {}
    residual = conv.epilogue.after_bias.operands
    if tiling.packs:
        stages.append(Stage("pack", pack, ("data",), ("packed",)))
        workspace["packed"] = Tensor.flat(pack.elements, conv.dtype)
    if unpacks or core.keeps_partial_sums:
        workspace["blocked"] = Tensor.flat(core.blocked_elements, conv.dtype)
    reads = ("packed" if tiling.packs else "data", *conv.constants)
    if unpacks:
        unpack = Unpack(
            tiling.images,
            conv.group_filters,
            tiling.pixels,
            conv.dtype,
            lanes,
            conv.epilogue,
            parallel,
        )
        stages.append(Stage("core", core, reads, ("blocked",)))
        stages.append(Stage("unpack", unpack, ("blocked", *residual), (OUTPUT,)))
    else:
        writes = (OUTPUT, "blocked") if core.keeps_partial_sums else (OUTPUT,)
        stages.append(Stage("core", core, reads + residual, writes))

    bias = FilterTiles(conv.groups, core.tile_vectors * lanes)
    packings: dict[str, Packing] = {
        "data": source,
        "residual": result,
        "weights": replace(bias, depth=core.depth),
        "bias": bias,
    }
    return Program(tuple(stages), packings, result, workspace)
