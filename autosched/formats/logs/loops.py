"""Matches a log's tiled loops to a workload's axes, in whichever order and fusion they came."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

from autosched.formats.logs.record import CHANNELS_LAST, SkippedError, Task, template_of
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.matmul import Matmul

OTHER_LOOPS = "its tiled loops do not fit its task's shapes"
_AS_A_PRODUCT = "tuned as a matrix product"

# Each word is a loop and names its axes. With each order is how it differs from our kernel.
_CONVOLUTION_ORDERS = {
    "n f y x c r s": "",
    "n y x f r s c": CHANNELS_LAST,
    "f nyx crs": _AS_A_PRODUCT,
    "nyx f rsc": _AS_A_PRODUCT,
    "n f yx crs": _AS_A_PRODUCT,
}


def levels_of(
    task: Task, extents: tuple[int, ...], factors: Sequence[Sequence[int]]
) -> tuple[Task, Mapping[str, Sequence[int]]]:
    """Returns the task, and the factors of each axis, from the factors of each loop."""
    if not (found := loop_order(task.workload, extents)):
        raise SkippedError(OTHER_LOOPS)
    loops, difference = found
    levels: dict[str, Sequence[int]] = {}
    for axes, split in zip(loops, factors, strict=True):
        if len(axes) > 1:
            levels |= _shared_out(task.workload, axes, split)
        elif axes in levels:
            levels[axes] = [a * b for a, b in zip(levels[axes], split, strict=True)]
        else:
            levels[axes] = split
    return task.noting(difference) if difference else task, levels


@lru_cache(maxsize=256)
def loop_order(workload: Conv2d | Matmul, extents: tuple[int, ...]) -> tuple[list[str], str] | None:
    """Returns the axes of each loop and how that differs from ours, or None if no order fits."""
    template = template_of(workload)
    sizes = template.spatial | template.reduced
    if isinstance(workload, Matmul):  # Its batch may come as several loops.
        batch, matrices = extents[:-3], extents[-3:]
        fits = math.prod(batch) == workload.batch and matrices == tuple(sizes[a] for a in "mnk")
        if not fits or bool(batch) != ("b" in sizes):
            return None
        return ["b"] * len(batch) + ["m", "n", "k"], ""
    for order, difference in _CONVOLUTION_ORDERS.items():
        loops = (order.replace("c", "") if workload.depthwise else order).split()
        if extents == tuple(math.prod(sizes[axis] for axis in axes) for axes in loops):
            return loops, difference
    return None


def _shared_out(workload: Conv2d | Matmul, axes: str, split: Sequence[int]) -> dict[str, list[int]]:
    """Gives the factors of a fused loop to its axes, the innermost of both first."""
    levels = {axis: [1] * len(split) for axis in axes}
    room = {axis: template_of(workload).levels[axis][1] for axis in axes}
    for level in reversed(range(len(split))):
        factor = split[level]
        for axis in reversed(axes):
            share = math.gcd(factor, room[axis])
            levels[axis][level] = share
            factor //= share
            room[axis] //= share
        if factor != 1:
            raise SkippedError(OTHER_LOOPS)
    return levels
