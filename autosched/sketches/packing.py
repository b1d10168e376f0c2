"""Lays a reduction's tensors out so that vectors run along any one of its axes.

TVM's sketches put vectors along the last axis of the result, whichever way the operands lie. A
packing goes before a sketch. It is made of schedule primitives, so stock TVM replays it too.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from autosched.workloads.expression.terms import Index, Stage, indices_in
from autosched.workloads.expression.workload import Expression

_LEAST_LANES = 8
_LEAST_REUSE = 8  # An operand is copied only if each of its elements is then read this often.
_MOST_PACKINGS = 2


@dataclass(frozen=True)
class Packing:
    stage: Stage
    axis: str  # Vectors run along it.
    moved: tuple[tuple[str, int], ...]  # Each tensor's dimension that goes last.

    @property
    def axes(self) -> list[str]:
        """Returns the stage's axes in their new order."""
        others = [axis for axis in self.stage.spatial_axes if axis != self.axis]
        return [*others, self.axis, *self.stage.reduced_axes]


def packings_of(expression: Expression) -> Iterator[Packing]:
    """Yields the packings of the heaviest stage, the longest axis first."""
    stage = expression.heaviest
    if not stage.reduced or len(stage.results) > 1:
        return
    long = [axis for axis, size in stage.spatial_axes.items() if size >= _LEAST_LANES]
    found = (_packing(expression, stage, axis) for axis in sorted(long, key=stage.axes.__getitem__))
    yield from [packing for packing in found if packing][::-1][:_MOST_PACKINGS]


def _packing(expression: Expression, stage: Stage, axis: str) -> Packing | None:
    steps = stage.steps
    moved = {}
    for load in stage.loads:
        along = [place for place, index in enumerate(load.indices) if axis in indices_in(index)]
        if not along:
            continue
        if len(along) > 1 or load.indices[along[0]] != Index(axis):
            return None
        if along[0] < len(load.indices) - 1:
            is_reused = steps >= _LEAST_REUSE * expression.tensors[load.tensor].size
            if not is_reused or sum(other.tensor == load.tensor for other in stage.loads) > 2:
                return None
            moved[load.tensor] = along[0]
    if (place := list(stage.spatial_axes).index(axis)) < len(stage.shape) - 1:
        if steps < _LEAST_REUSE * expression.tensors[stage.name].size:
            return None
        moved[stage.name] = place
    return Packing(stage, axis, tuple(moved.items())) if moved else None


def last(place: int, rank: int) -> list[int]:
    """Returns the order of dimensions in which that one is last."""
    return [*(other for other in range(rank) if other != place), place]


def copy_name(tensor: str) -> str:
    return f"{tensor}.copy"


def pack(
    schedule: Any, packing: Packing, block_name: str, parameters: Collection[str]
) -> dict[str, str]:
    """Applies the packing. Returns our name for each block that copies, by TVM's name for it."""
    copies = {}
    stage = packing.stage
    block = schedule.get_sblock(block_name)
    for tensor, place in packing.moved:
        if tensor == stage.name:
            side, number = "write", 0
        else:
            side, number = "read", _read_number(stage, tensor)
        if tensor in parameters:  # A parameter keeps its layout, so it is copied.
            cache = schedule.cache_write if side == "write" else schedule.cache_read
            copy = cache(block, number, "global")
            schedule.annotate(copy, "meta_schedule.inline_rule", "disable")
            copies[schedule.get(copy).name_hint] = copy_name(tensor)
        regions = schedule.get(block).writes if side == "write" else schedule.get(block).reads
        order = last(place, len(regions[number].region))
        schedule.transform_layout(block, (side, number), permutation(order))
        if side == "read" and tensor in parameters:
            schedule.transform_block_layout(copy, permutation(order))
    if packing.axes != list(stage.axes):
        order = [list(stage.axes).index(axis) for axis in packing.axes]
        schedule.transform_block_layout(block, permutation(order))
    return copies


def _read_number(stage: Stage, tensor: str) -> int:
    return list(dict.fromkeys(load.tensor for load in stage.loads)).index(tensor)


def permutation(order: list[int]) -> Any:
    from tvm import tirx

    return tirx.IndexMap.from_func(lambda *axes: [axes[place] for place in order], len(order))
