"""Recognises pools, and sums, means and maxima along neighbouring axes."""

import math
from collections.abc import Sequence

import numpy as np

from autosched.errors import InputError
from autosched.workloads.expression.evaluate import value_of
from autosched.workloads.expression.operands import (
    MOST_PLACES,
    NoOperatorError,
    every_place,
    operand_of,
)
from autosched.workloads.expression.simplify import simplified
from autosched.workloads.expression.terms import (
    Call,
    Index,
    Load,
    Partial,
    Stage,
    Term,
    indices_in,
    parts_of,
)
from autosched.workloads.expression.windows import Window, window_of
from autosched.workloads.expression.workload import Expression
from autosched.workloads.matching.match import Match
from autosched.workloads.matching.views import stored_axes, views_of
from autosched.workloads.matching.windows import window_fields
from autosched.workloads.pool2d import Pool2d
from autosched.workloads.reduction import Reduction

_BELOW_ANY_PIXEL = -3.4e38


def as_reduction(expression: Expression) -> Match:
    stage, term, divisors = _reduced_term(expression)
    if not isinstance(term, Load) or any(map(indices_in, divisors)):
        raise NoOperatorError
    axes, (view,) = views_of([term], stage.axes, expression)
    stored = stored_axes(view, axes)
    kinds = "".join(axis[0] for axis in stored)
    kept = [axis for axis in axes if axis.startswith("i")]
    is_in_order = [axis for axis in stored if axis in kept] == kept
    if len(stored) < len(axes) or not is_in_order or "i" in kinds.strip("i"):
        raise NoOperatorError
    length = math.prod(stage.reduced)
    outer = math.prod(axes[axis] for axis in stored[: kinds.index("k")])
    functions = {1: "sum", length: "mean"} if stage.summand else {1: "max"}
    function = functions.get(_product(divisors, stage).item())
    if not function:
        raise NoOperatorError
    return Match(Reduction(function, outer, length, view.size // outer // length), (term.tensor,))


def as_pool(expression: Expression) -> Match:
    stage, term, divisors = _reduced_term(expression)
    padding = 0.0
    match term:
        case Call(_, (_, _, float(fill))) if not stage.summand:
            padding = min(fill, _BELOW_ANY_PIXEL)
    load = operand_of(term, stage, expression, padding)
    shape = expression.tensors[load.tensor].shape
    planes = tuple(simplified(Index(axis), stage.axes) for axis in list(stage.axes)[:2])
    is_by_plane = load.indices[:2] == planes and shape[:2] == stage.shape[:2]
    if not is_by_plane or (len(shape), len(stage.shape)) not in ((3, 3), (4, 4)):
        raise NoOperatorError
    windows = [_pooled(load, place, shape[place], stage) for place in range(2, len(shape))]
    if sorted(window.tap for window in windows if window.tap) != sorted(stage.reduced_axes):
        raise NoOperatorError
    fields = window_fields([Window(), *windows][-2:], (1, *shape[2:])[-2:], stage)
    for function in ("mean", "padmean") if stage.summand else ("max",):
        try:
            pool = Pool2d(function, batch=shape[0], channels=shape[1], **fields)
        except InputError:
            break
        if np.all(_product(divisors, stage) == _divisor(pool)):
            return Match(pool, (load.tensor,))
    raise NoOperatorError


def _reduced_term(expression: Expression) -> tuple[Stage, Term, list[Term]]:
    """Returns its only stage, what that adds up or takes the greatest of, and its divisors."""
    stage, *others = expression.stages
    match stage.values, stage.starts:
        case [Call("max", (Partial(), term))], [float(start)] if start <= _BELOW_ANY_PIXEL:
            pass
        case _ if stage.summand:
            term = stage.summand
        case _:
            raise NoOperatorError
    divisors = []
    while isinstance(term, Call) and term.function == "/":
        term, divisor = term.operands
        divisors.append(divisor)
    if others or any(isinstance(part, Load) for each in divisors for part in parts_of(each)):
        raise NoOperatorError
    return stage, term, divisors


def _pooled(load: Load, place: int, size: int, stage: Stage) -> Window:
    index = load.indices[place]
    if index == 0 and size == stage.shape[place] == 1:
        return Window()
    window = window_of(place, index, size, stage)
    if not window or window.axis != f"i{place}":
        raise NoOperatorError
    return window


def _product(divisors: Sequence[Term], stage: Stage) -> np.ndarray:
    """Returns the product of the divisors at each pixel."""
    pixels = list(stage.spatial_axes)[2:] if any(map(indices_in, divisors)) else []
    if not all(indices_in(divisor) <= set(pixels) for divisor in divisors):
        raise NoOperatorError
    places = every_place(stage, pixels)
    return np.asarray(math.prod(value_of(divisor, places) for divisor in divisors))


def _divisor(pool: Pool2d) -> np.ndarray | int:
    """Returns what the pool divides the terms of each pixel by."""
    if pool.function == "max":
        return 1
    if pool.function == "padmean" or not any(pool.padding):
        return math.prod(pool.kernel)
    if math.prod(pool.out_image) * max(pool.kernel) > MOST_PLACES:
        raise NoOperatorError
    counts = []
    for axis, results in enumerate(pool.out_image):
        starts, taps = np.indices((results, pool.kernel[axis]), sparse=True)
        places = starts * pool.stride[axis] + taps * pool.dilation[axis] - pool.padding[axis]
        counts.append(((places >= 0) & (places < pool.image[axis])).sum(axis=1))
    return np.outer(*counts)
