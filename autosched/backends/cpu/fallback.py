"""Gives a vectorized, threaded schedule to any TVM function that no template serves."""

import math
from contextlib import suppress
from typing import Any

from tvm import s_tir, tirx

from autosched.devices.machine import Machine
from autosched.spaces.nans import with_nans_kept
from autosched.workloads.tensor import FLOAT32

# The terms in each part of a long sum. A sum of products is cut only when it is far deeper
# than a layer's, since the parts cost time and memory.
_PART_TERMS = 128
_MOST_PRODUCTS = 2**16
_TASKS_PER_THREAD = 8
_LEAST_THREADED_STEPS = 2048  # Below this, waking other threads costs more than they save.


def schedule_generically(function: Any, machine: Machine) -> Any:
    """Inlines what it can, threads the outer loops and vectorizes the innermost.

    TVM refuses each step that would change the result, and that step is then left out.
    """
    schedule = s_tir.Schedule(function)
    root = schedule.get_sblock("root")
    for block in schedule.get_child_blocks(root):
        with suppress(s_tir.ScheduleError):
            _sum_in_parts(schedule, block)
    for block in schedule.get_child_blocks(root):
        if len(schedule.get_consumers(block)) == 1:
            with suppress(s_tir.ScheduleError):
                schedule.compute_inline(block)
    for block in schedule.get_child_blocks(root):
        with suppress(s_tir.ScheduleError):
            _spread(schedule, *_loops(schedule, block), machine)
    return with_nans_kept(schedule.mod["main"], in_reductions=True)


def _sum_in_parts(schedule: Any, block: Any) -> None:
    """Turns a long sum of floats into a tree of short ones, which keeps it accurate."""
    value = getattr(schedule.get(block).body, "value", None)
    if not isinstance(value, tirx.Add) or "float" not in str(value.ty):
        return
    most_terms = _MOST_PRODUCTS if len(schedule.get(block).reads) > 1 else 2 * _PART_TERMS
    while True:
        _, summed = _loops(schedule, block)
        if math.prod(_size(schedule, loop) for loop in summed) <= most_terms:
            return
        parts, _ = schedule.split(schedule.fuse(*summed), [None, _PART_TERMS])
        schedule.rfactor(parts, 0)
        most_terms = 2 * _PART_TERMS


def _loops(schedule: Any, block: Any) -> tuple[list[Any], list[Any]]:
    """Returns the block's spatial loops and its others, or none unless each is one of its axes."""
    loops = schedule.get_loops(block)
    axes = schedule.get(block).iter_vars
    bindings = getattr(schedule.get(loops[-1]).body, "iter_values", ()) if loops else ()
    if not len(loops) == len(axes) == len(bindings):
        return [], []
    reducing = {
        variable
        for axis, binding in zip(axes, bindings, strict=True)
        if axis.iter_type != tirx.IterVar.DataPar
        for variable in tirx.analysis.undefined_vars(binding)
    }
    reduced = [loop for loop in loops if schedule.get(loop).loop_var in reducing]
    return [loop for loop in loops if loop not in reduced], reduced


def _size(schedule: Any, loop: Any) -> int:
    """Returns the loop's extent, or one if that is not known."""
    extent = schedule.get(loop).extent
    return extent.value if isinstance(extent, tirx.IntImm) else 1


def _is_tiny(schedule: Any, loops: list[Any]) -> bool:
    extents = [schedule.get(loop).extent for loop in loops]
    is_fixed = all(isinstance(extent, tirx.IntImm) for extent in extents)
    return is_fixed and math.prod(map(int, extents)) < _LEAST_THREADED_STEPS


def _spread(schedule: Any, spatial: list[Any], reduced: list[Any], machine: Machine) -> None:
    is_threaded = machine.threads > 1 and not _is_tiny(schedule, spatial + reduced)
    sizes = [_size(schedule, loop) for loop in spatial]
    while sizes and sizes[-1] == 1 and len(spatial) > 1:
        reduced.insert(0, spatial.pop())
        sizes.pop()
    if not spatial:
        return
    lanes = max(n for n in range(1, machine.device.lanes(FLOAT32) + 1) if sizes[-1] % n == 0)
    outer, inner = schedule.split(spatial[-1], [None, lanes])
    schedule.reorder(*spatial[:-1], outer, *reduced, inner)
    # Fusing costs a division for each vector, so only as many loops as the threads need.
    loops = [*spatial[:-1], outer]
    tasks = 1
    for count, size in enumerate(sizes, start=1):
        tasks *= size
        if tasks >= _TASKS_PER_THREAD * machine.threads or count == len(sizes):
            if is_threaded and tasks > lanes:
                schedule.parallel(schedule.fuse(*loops[:count]))
            break
    if lanes > 1:
        schedule.vectorize(inner)
