"""Finds how a stage reads its operands, for the code that recognises an operator in it."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from autosched.workloads.expression.evaluate import linear_form, value_of
from autosched.workloads.expression.simplify import decided
from autosched.workloads.expression.terms import (
    GUARD,
    Call,
    Load,
    Stage,
    Term,
    call,
    indices_in,
    is_position,
    is_within,
    operands_of,
)
from autosched.workloads.expression.workload import Expression

MOST_PLACES = 2**22  # Index arithmetic is tried out at no more places than this.
# Substituting one stage in another can multiply a term's size, so it ends at these.
MOST_PARTS = 1000
MOST_DEPTH = 100


class NoOperatorError(Exception):
    """No operator that a template serves computes this."""


def operand_of(term: Term, stage: Stage, expression: Expression, padding: float = 0.0) -> Load:
    """Returns the load behind any copies and padding. It may be out of bounds."""
    match term:
        case Load(tensor, indices):
            source = next((each for each in expression.stages if each.name == tensor), None)
            value = source and source.values[0]
            is_guard = isinstance(value, Call) and value.function == GUARD
            if source and (is_guard or isinstance(value, Load)):
                behind = source.value_at(indices)
                if not is_within(behind, MOST_PARTS, MOST_DEPTH):
                    raise NoOperatorError
                return operand_of(behind, stage, expression, padding)
            return term
        case Call(guard, (condition, Load() as load, fill)) if guard in (GUARD, "select"):
            shape = expression.tensors[load.tensor].shape
            if fill == padding and _guards_just_bounds(condition, load, shape, stage):
                return load
    raise NoOperatorError


def _guards_just_bounds(condition: Term, load: Load, shape: Sequence[int], stage: Stage) -> bool:
    if not all(map(is_position, [condition, *load.indices])):
        return False
    limits = [
        limit
        for index, size in zip(load.indices, shape, strict=True)
        for limit in (call(">=", index, 0), call("<", index, size))
    ]
    stated, needed = (
        [test for test in tests if not decided(test, stage.axes)]
        for tests in (operands_of("logical_and", condition), limits)
    )

    def passes(tests: list[Term], axes: set[str]) -> np.ndarray:
        places = every_place(stage, sorted(axes))
        passed = np.array(True)
        for test in tests:
            if indices_in(test) <= axes:
                passed = passed & value_of(test, places)
        return passed

    # Rows and columns are tried apart, since both at once are too many.
    linked = _linked(map(indices_in, stated + needed))
    return all(np.all(passes(stated, axes) == passes(needed, axes)) for axes in linked)


def _linked(sets: Iterable[set[str]]) -> list[set[str]]:
    """Joins the sets that overlap."""
    joined: list[set[str]] = []
    for axes in sets:
        overlapping = [other for other in joined if other & axes]
        joined = [other for other in joined if not other & axes] + [axes.union(*overlapping)]
    return joined


def every_place(stage: Stage, axes: Sequence[str]) -> dict[str, np.ndarray | int]:
    """Returns a grid of the indices along these axes. Every other index is zero."""
    sizes = [stage.axes[axis] for axis in axes]
    if math.prod(sizes) > MOST_PLACES:
        raise NoOperatorError
    grid = dict(zip(axes, np.indices(sizes, sparse=True), strict=True))
    return {axis: grid.get(axis, 0) for axis in stage.axes}


def plain_axes(load: Load, stage: Stage) -> list[str | None]:
    """Returns the axis that each index is, or None where it is zero. No axis comes twice."""
    axes: list[str | None] = []
    for index in load.indices:
        offset, steps = linear_form(index, stage.axes) or (1, {})
        if offset or list(steps.values()) not in ([], [1]) or steps.keys() & axes:
            raise NoOperatorError
        axes.append(next(iter(steps), None))
    return axes


def whole_axes(load: Load, stage: Stage, expression: Expression) -> list[str | None]:
    """Returns the plain axes of a load that reads all of its tensor."""
    axes = plain_axes(load, stage)
    if tuple(stage.axes[a] if a else 1 for a in axes) != expression.tensors[load.tensor].shape:
        raise NoOperatorError
    return axes
