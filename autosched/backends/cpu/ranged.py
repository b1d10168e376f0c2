"""Joins the programs of a workload's stand-ins into one function, which serves all of its sizes.

for each image or matrix, if the batch is a range:
  pick the stand-in whose work is nearest, in doublings
  run its tiles, in loops that the run counts
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from tvm import tirx

from autosched.backends.cpu.emitter import Buffer, Emitter, Expr, address, buffers_of
from autosched.backends.models import Scheduled
from autosched.devices.cpu import CACHE_LINE_BYTES
from autosched.spaces.program import OUTPUT, Program, Stage
from autosched.workloads.base import Workload
from autosched.workloads.ranges import Size, largest
from autosched.workloads.sizes import round_up
from autosched.workloads.stand_ins import (
    batch_of,
    dimensions_of,
    has_fixed_sizes,
    one_of_batch,
    stand_ins,
)
from autosched.workloads.tensor import BUFFER_DTYPES, FLOAT32, UINT8, Tensor

_SCRATCH = "scratch"


@dataclass(frozen=True, eq=False)
class _Variant:
    program: Program
    flops: int

    @cached_property
    def functions(self) -> dict[Stage, Any]:
        return {stage: stage.code.lower() for stage in self.program.stages}

    @property
    def offsets(self) -> list[int]:
        """Returns where each buffer of its workspace starts in the scratch, and then the end."""
        sizes = (largest(tensor.nbytes) for tensor in self.program.workspace.values())
        return [0, *accumulate(round_up(size, CACHE_LINE_BYTES) for size in sizes)]


def ranged_program(workload: Workload, choose: Callable[[Workload], Scheduled]) -> Program:
    variants = _variants(one_of_batch(workload) or workload, choose)
    code = RangedCode(workload, tuple(variants))
    stage = Stage("core", code, reads=tuple(workload.operands), writes=(OUTPUT, _SCRATCH))
    typical = variants[-1].program
    return Program((stage,), typical.packings, typical.output, {_SCRATCH: code.scratch})


def _variants(workload: Workload, choose: Callable[[Workload], Scheduled]) -> list[_Variant]:
    """Returns those of the stand-ins that can read the weights as the typical one packs them."""
    if has_fixed_sizes(workload):
        space, schedule = choose(workload)
        return [_Variant(space.program(schedule), workload.flops)]
    variants: list[_Variant] = []
    for stand_in in stand_ins(workload):
        space, schedule = choose(stand_in)
        variants.append(_Variant(space.ranged_program(schedule, workload), stand_in.flops))
    return [each for each in variants if each.program.packings == variants[-1].program.packings]


@dataclass(frozen=True)
class RangedCode:
    workload: Workload
    variants: tuple[_Variant, ...]

    @property
    def scratch(self) -> Tensor:
        return Tensor.flat(max(1, *(variant.offsets[-1] for variant in self.variants)), UINT8)

    def lower(self) -> Any:
        code = Emitter(FLOAT32)
        whole = self.workload
        one = one_of_batch(whole) or whole
        for dimension in dimensions_of(whole):
            # The scratch has room for no more, and a user's own pipeline checks no bounds.
            size, low, high = code.size(Size.of(dimension)), dimension.low, dimension.high
            message = f"the size {dimension.name} is out of its bounds {low}..{high}"
            code.require(tirx.all(size >= low, size <= high), message)
        tensors = _tensors(whole)
        # Packing changes the length of a constant, and may change its type.
        dtypes = {
            name: BUFFER_DTYPES[str(buffer.dtype)]
            for stage, function in self.variants[-1].functions.items()
            for name, buffer in zip(stage.reads + stage.writes, buffers_of(function), strict=True)
        }
        buffers = {name: code.parameter(name, None, dtypes[name]) for name in tensors}
        scratch = code.parameter(_SCRATCH, self.scratch.size, UINT8)
        with code.loop(1 if one is whole else code.size(batch_of(whole))) as number:
            starts = {}
            for name, tensor in _tensors(one).items():
                is_shared = tensor.size == tensors[name].size
                offset = 0 if is_shared else number * code.size(tensor.size)
                starts[name] = address(buffers[name], offset)
            self._write_choice(code, code.size(one.flops), starts, scratch)
        return code.function()

    def _write_choice(
        self, code: Emitter, flops: Expr, starts: Mapping[str, Expr], scratch: Buffer
    ) -> None:
        limits = (math.isqrt(a.flops * b.flops) for a, b in pairwise(self.variants))
        number = sum(tirx.Select(flops > limit, 1, 0) for limit in limits)
        for place, variant in enumerate(self.variants):
            carved = (address(scratch, offset) for offset in variant.offsets)
            places = {**starts, **dict(zip(variant.program.workspace, carved, strict=False))}
            with code.when(number == place):
                for stage, function in variant.functions.items():
                    code.inline(function, [places[name] for name in stage.reads + stage.writes])


def _tensors(workload: Workload) -> dict[str, Tensor]:
    return workload.operands | {OUTPUT: workload.output}
