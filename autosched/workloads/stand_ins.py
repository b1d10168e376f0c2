"""Finds the workloads of fixed size that are tuned in the place of one whose sizes are ranges."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache, partial
from typing import Any

from autosched.workloads.base import Workload
from autosched.workloads.low_precision import LowPrecision, operation_of
from autosched.workloads.matmul import Matmul
from autosched.workloads.ranges import TUNED_PLACES, Dimension, Size, is_fixed


def with_sizes(value: Any, replacement: Callable[[Size], Any]) -> Any:
    """Returns a workload, or a part of one, with each ranged size replaced."""
    if isinstance(value, Size):
        return replacement(value)
    if isinstance(value, tuple):
        return tuple(with_sizes(part, replacement) for part in value)
    if not is_dataclass(value) or isinstance(value, type):
        return value
    parts = {field.name: getattr(value, field.name) for field in fields(value)}
    changed = {name: with_sizes(part, replacement) for name, part in parts.items()}
    return value if changed == parts else replace(value, **changed)


def dimensions_of(workload: Workload) -> list[Dimension]:
    found: set[Dimension] = set()

    def note(size: Size) -> Size:
        found.update(size.dimensions)
        return size

    with_sizes(workload, note)
    return sorted(found)


def has_fixed_sizes(workload: Workload) -> bool:
    return is_fixed(*_tensor_sizes(workload))


def batch_of(workload: Workload) -> Any:
    return getattr(operation_of(workload), "batch", 1)


def one_of_batch(workload: Workload) -> Workload | None:
    """Returns the workload for one image or matrix, if a run says how many there are."""
    return _changed(workload, batch=1) if isinstance(batch_of(workload), Size) else None


@lru_cache(maxsize=1024)
def stand_ins(workload: Workload) -> tuple[Workload, ...]:
    """Returns them from the smallest to the typical one. A fixed workload is its own."""
    if has_fixed_sizes(workload):
        return (workload,)
    if one := one_of_batch(workload):
        return stand_ins(one)
    if isinstance(operation_of(workload), Matmul):
        workload = _changed(workload, any_rows=True)
    fixed = (with_sizes(workload, partial(Size.at, place=place)) for place in TUNED_PLACES)
    return tuple(each for each in dict.fromkeys(fixed) if min(_tensor_sizes(each)) > 0)


def _tensor_sizes(workload: Workload) -> list[int]:
    return [tensor.size for tensor in (*workload.operands.values(), workload.output)]


def _changed(workload: Any, **changes: Any) -> Workload:
    if isinstance(workload, LowPrecision):
        return replace(workload, operation=replace(workload.operation, **changes))
    return replace(workload, **changes)
