"""Assembles a program from a core that keeps channels last, and any stages that transpose."""

from collections.abc import Mapping
from dataclasses import replace

from autosched.backends.cpu.templates.streams.space import transposing_code
from autosched.devices.cpu import Cpu
from autosched.spaces.program import (
    OUTPUT,
    ChannelBlocks,
    Packing,
    Program,
    Stage,
    StageCode,
    packings_of,
)
from autosched.workloads.elementwise import Elementwise, View
from autosched.workloads.low_precision import LowPrecision
from autosched.workloads.tensor import FLOAT32, PLAIN, Tensor


def channels_last_program(
    workload: LowPrecision,
    cpu: Cpu,
    core: StageCode,
    *,
    threads: int,
    weights: Packing | None,
    scratch: Mapping[str, Tensor],
) -> Program:
    """Returns the program. The core's parameters are the operands, the output and the scratch."""
    workspace = dict(scratch)

    def transposing(name: str, tensor: Tensor, *, inward: bool) -> Stage:
        images, channels, height, width = tensor.shape
        rows, columns = (channels, height * width) if inward else (height * width, channels)
        view = View(tensor.size, 0, (rows * columns, 1, columns), tensor.dtype)
        swap = Elementwise((images, columns, rows), (view,), output_type=tensor.dtype)
        inner = f"{name}_channels_last"
        workspace[inner] = replace(tensor, shape=(tensor.size,))
        source, target = (name, inner) if inward else (inner, name)
        code = transposing_code(swap, cpu.lanes(FLOAT32), threads)
        return Stage(f"transpose_{name}", code, (source,), (target,))

    before = [
        transposing(name, tensor, inward=True)
        for name, tensor in workload.inputs.items()
        if _is_planar(tensor)
    ]
    renamed = {stage.reads[0]: stage.writes[0] for stage in before}
    reads = tuple(renamed.get(name, name) for name in workload.operands)
    after = []
    if _is_planar(workload.output):
        after.append(transposing(OUTPUT, workload.output, inward=False))
    written = after[0].reads[0] if after else OUTPUT
    stages = (*before, Stage("core", core, reads, (written, *scratch)), *after)
    packings = packings_of(workload.operands, cpu)
    if weights:
        packings["weights"] = weights
    return Program(stages, packings, ChannelBlocks.of(workload.output, cpu), workspace)


def _is_planar(tensor: Tensor) -> bool:
    """Tells whether it holds images whose channels are not already side by side."""
    if tensor.layout != PLAIN or len(tensor.shape) != 4:
        return False
    return tensor.shape[1] > 1 and tensor.shape[2:] != (1, 1)
