"""A vectorized, threaded schedule for any TVM function that no template serves."""

from contextlib import suppress
from typing import Any

from tvm import s_tir, tirx

from autosched.devices.machine import Machine


def schedule_generically(function: Any, machine: Machine) -> Any:
    """Inlines what it can, threads the outer loops and vectorizes the innermost.

    TVM refuses each step that would change the result, and that step is then left out.
    """
    schedule = s_tir.Schedule(function)
    root = schedule.get_sblock("root")
    for block in schedule.get_child_blocks(root):
        if len(schedule.get_consumers(block)) == 1:
            with suppress(s_tir.ScheduleError):
                schedule.compute_inline(block)
    for block in schedule.get_child_blocks(root):
        kinds = [variable.iter_type for variable in schedule.get(block).iter_vars]
        loops = schedule.get_loops(block)
        if len(loops) == len(kinds):
            spatial = [
                loop for loop, k in zip(loops, kinds, strict=True) if k == tirx.IterVar.DataPar
            ]
            with suppress(s_tir.ScheduleError):
                _spread(schedule, spatial, [loop for loop in loops if loop not in spatial], machine)
    return schedule.mod["main"]


def _spread(schedule: Any, spatial: list[Any], reduced: list[Any], machine: Machine) -> None:
    extents = [schedule.get(loop).extent for loop in spatial]
    sizes = [extent.value if isinstance(extent, tirx.IntImm) else 1 for extent in extents]
    while sizes and sizes[-1] == 1 and len(spatial) > 1:
        reduced.insert(0, spatial.pop())
        sizes.pop()
    if not spatial:
        return
    lanes = max(n for n in range(1, machine.device.lanes + 1) if sizes[-1] % n == 0)
    outer, inner = schedule.split(spatial[-1], [None, lanes])
    schedule.reorder(*spatial[:-1], outer, *reduced, inner)
    # Fusing costs a division for each vector, so only as many loops as the threads need.
    loops, tasks = [*spatial[:-1], outer], 1
    for count, size in enumerate(sizes, start=1):
        tasks *= size
        if tasks >= 8 * machine.threads or count == len(sizes):
            if machine.threads > 1 and tasks > lanes:
                schedule.parallel(schedule.fuse(*loops[:count]))
            break
    if lanes > 1:
        schedule.vectorize(inner)
