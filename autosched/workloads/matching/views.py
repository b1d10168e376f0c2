"""Turns loads into strided views, whatever reshapes their indices went through."""

from collections.abc import Iterator, Sequence

from autosched.workloads.expression.evaluate import linear_form
from autosched.workloads.expression.operands import NoOperatorError
from autosched.workloads.expression.simplify import Axes, simplified
from autosched.workloads.expression.terms import (
    Call,
    Index,
    Load,
    Term,
    call,
    parts_of,
    substituted,
)
from autosched.workloads.expression.workload import Expression
from autosched.workloads.view import View, row_major


def views_of(loads: Sequence[Load], axes: Axes, expression: Expression) -> tuple[Axes, list[View]]:
    """Returns a view of an input for each load, and the axes that their strides are along.

    An axis is split where an index takes its digits, and its parts keep its first letter.
    """
    axes = {axis: extent for axis, extent in axes.items() if extent > 1}
    terms: list[Term] = list(loads)
    while split := next((found for term in terms for found in _splits(term, axes)), None):
        axes, indices = _after_split(axes, *split)
        terms = [simplified(substituted(term, indices), axes) for term in terms]
    return axes, [_view(term, axes, expression) for term in terms]


def _splits(term: Term, axes: Axes) -> Iterator[tuple[str, int]]:
    """Yields each axis that a division cuts through, with the extent of its inner part."""
    for part in parts_of(term):
        match part:
            case Call("//" | "%", (dividend, int(divisor))):
                _, steps = linear_form(dividend, axes) or (0, {})
                for axis, step in steps.items():
                    inner, left_over = divmod(divisor, step)
                    if not left_over and 1 < inner < axes[axis] and axes[axis] % inner == 0:
                        yield axis, inner


def _after_split(axes: Axes, split: str, inner: int) -> tuple[Axes, dict[str, Term]]:
    """Returns the new axes, and each old index in their terms."""
    high, low = f"{split}h", f"{split}l"
    parts: dict[str, int] = {}
    for axis, extent in axes.items():
        parts |= {high: extent // inner, low: inner} if axis == split else {axis: extent}
    indices: dict[str, Term] = {axis: Index(axis) for axis in axes}
    indices[split] = call("+", call("*", Index(high), inner), Index(low))
    return parts, indices


def _view(load: Term, axes: Axes, expression: Expression) -> View:
    if not isinstance(load, Load) or load.tensor not in expression.inputs:
        raise NoOperatorError
    tensor = expression.inputs[load.tensor]
    flat: Term = 0
    for index, stride in zip(load.indices, row_major(tensor.shape), strict=True):
        flat = call("+", flat, call("*", index, stride))
    offset, steps = linear_form(flat, axes) or (-1, {})
    last = offset + sum(step * (axes[axis] - 1) for axis, step in steps.items())
    if min([offset, *steps.values()]) < 0 or last >= tensor.size:
        raise NoOperatorError
    return View(tensor.size, offset, tuple(steps.get(axis, 0) for axis in axes))


def stored_axes(view: View, axes: Axes) -> list[str]:
    """Returns the axes of a view that reads each element of its tensor, outermost first."""
    strides = {axis: stride for axis, stride in zip(axes, view.strides, strict=True) if stride}
    ordered = sorted(strides, key=strides.__getitem__, reverse=True)
    whole = row_major((1, *(axes[axis] for axis in ordered)))
    if whole != [view.size, *(strides[axis] for axis in ordered)]:
        raise NoOperatorError
    return ordered
