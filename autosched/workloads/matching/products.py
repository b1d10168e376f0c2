"""Recognises convolutions and matrix products, with their tensors' axes in any order."""

import math
import operator
from collections.abc import Sequence
from contextlib import suppress
from itertools import permutations
from typing import Any

from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.expression.operands import NoOperatorError, operand_of, plain_axes
from autosched.workloads.expression.terms import Call, Load, Stage
from autosched.workloads.expression.windows import Window, convolution_of
from autosched.workloads.expression.workload import Expression
from autosched.workloads.matching.match import Match
from autosched.workloads.matching.views import stored_axes, views_of
from autosched.workloads.matching.windows import window_fields
from autosched.workloads.matmul import BatchMatmul, Dense, Matmul
from autosched.workloads.transposed import USUAL_ORDERS, Transposed, untransposed

_FAMILIAR_ORDERS = "nhwc", "hwio", "hwoi"


def as_product(expression: Expression) -> Match:
    stage = expression.stages[-1]
    match stage.summand:
        case Call("*", factors) if len(expression.outputs) == 1:
            loads = [operand_of(factor, stage, expression) for factor in factors]
        case _:
            raise NoOperatorError
    matches = []
    for read in (_matmul, _conv):
        for data, weights in (loads, loads[::-1]):
            if {data.tensor, weights.tensor} <= expression.inputs.keys():
                with suppress(NoOperatorError):
                    workload = read(stage, data, weights, expression)
                    matches.append(Match(workload, (data.tensor, weights.tensor)))
    if not matches:
        raise NoOperatorError
    return min(matches, key=lambda match: _strangeness(match, expression))


def _strangeness(match: Match, expression: Expression) -> tuple[bool, ...]:
    """Ranks the readings of one product, by these faults in turn."""
    workload, operation = match.workload, untransposed(match.workload)
    shapes = [expression.tensors[name].shape for name in match.operands]
    is_as_written = shapes == [tensor.shape for tensor in workload.operands.values()]
    usual = USUAL_ORDERS[type(operation)]
    orders = workload.orders if isinstance(workload, Transposed) else usual
    data, weights, output = map(operator.ne, orders, usual)
    return (
        not (isinstance(workload, Conv2d) and is_as_written),
        isinstance(operation, Conv2d),
        output,
        isinstance(operation, Matmul) and operation.columns == 1,  # It would fill no vector.
        weights,
        data,
    )


def _matmul(stage: Stage, data: Load, weights: Load, expression: Expression) -> Workload:
    axes, views = views_of([data, weights], stage.axes, expression)
    left, right = (stored_axes(view, axes) for view in views)
    result = [axis for axis in axes if axis.startswith("i")]
    groups = {
        "b": [axis for axis in result if axis in left and axis in right],
        "m": [axis for axis in result if axis not in right],
        "n": [axis for axis in result if axis not in left],
        "k": [axis for axis in left if axis not in result],
    }
    # A dot product reuses nothing, so it has no use for tiles.
    if not (groups["m"] or groups["n"]) or len(groups["k"] + result) < len(axes):
        raise NoOperatorError
    batch, rows, depth, columns = (math.prod(map(axes.__getitem__, groups[g])) for g in "bmkn")
    product = (BatchMatmul if batch > 1 else Dense)(batch, rows, depth, columns)
    orders = (
        _stored_order(stored, [groups[letter] for letter in usual], usual)
        for stored, usual in zip((left, right, result), USUAL_ORDERS[type(product)], strict=True)
    )
    return Transposed.of(product, tuple(orders))


def _conv(stage: Stage, data: Load, weights: Load, expression: Expression) -> Workload:
    found = convolution_of(stage, data, weights, expression)
    rows, columns = found.image
    if rows.is_in_step and rows.place == 0 and found.channels == [1]:  # It has one dimension.
        found = found._replace(batch=[rows], image=[Window(), columns])
    shape = expression.tensors[data.tensor].shape
    batch, channels, *image = (math.prod(shape[p] for p in group) for group in found.data_groups)
    filters = math.prod(stage.axes[axis] for axis in found.filters)
    conv = Conv2d(
        batch=batch,
        channels=channels,
        filters=filters,
        groups=found.groups,
        **window_fields(found.image, image, stage),
    )
    places = [[place for place in group if shape[place] > 1] for group in found.data_groups]
    long_places = [place for place, size in enumerate(shape) if size > 1]
    long_axes = [axis for axis, size in stage.spatial_axes.items() if size > 1]
    weight_axes = [axis for axis in plain_axes(weights, stage) if axis]
    stored: list[list[Any]] = [long_places, weight_axes, long_axes]
    groups = places, found.weight_groups, found.result_groups
    return Transposed.of(conv, tuple(map(_stored_order, stored, groups, USUAL_ORDERS[Conv2d])))


def _stored_order(stored: Sequence[Any], groups: Sequence[Sequence[Any]], usual: str) -> str:
    """Returns an order of the letters, in which their groups of axes lie as they are stored."""
    by_letter = dict(zip(usual, groups, strict=True))
    familiar = (order for order in _FAMILIAR_ORDERS if sorted(order) == sorted(usual))
    for order in (usual, *familiar, *map("".join, permutations(usual))):
        if [axis for letter in order for axis in by_letter[letter]] == stored:
            return order
    raise NoOperatorError
