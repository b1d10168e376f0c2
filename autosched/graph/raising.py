"""Writes an expression as Relax operators, if it is really a convolution or a matrix product."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tvm import relax

from autosched.workloads.expression.evaluate import linear_form, value_of
from autosched.workloads.expression.terms import (
    GUARD,
    Call,
    Load,
    Stage,
    Term,
    indices_in,
    is_position,
    substituted,
)
from autosched.workloads.expression.workload import Expression
from autosched.workloads.tensor import FLOAT32

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{"+": relax.op.add, "-": relax.op.subtract, "*": relax.op.multiply, "/": relax.op.divide},
    **{"max": relax.op.maximum, "min": relax.op.minimum, "fabs": relax.op.abs},
    **{name: getattr(relax.op, name) for name in ("sqrt", "exp", "log", "tanh", "sigmoid", "erf")},
}


class _NoOperator(Exception):
    """No Relax operator that a template serves computes this."""


class _Window(NamedTuple):
    """Describes how one dimension of a convolution's data is read."""

    place: int | None = None  # It is None for a dimension that the data lacks.
    axis: str | None = None
    tap: str | None = None
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int] = (0, 0)


def as_operators(expression: Expression, inputs: Mapping[str, Any]) -> list[Any] | None:
    """Returns its outputs, if it is products with elementwise work around them."""
    has_product = any(stage.reduced for stage in expression.stages)
    if not has_product or any(t.dtype != FLOAT32 for t in expression.tensors.values()):
        return None
    try:
        return list(map(_Raiser(expression, inputs).tensor, expression.outputs))
    except _NoOperator:
        return None


def is_product(expression: Expression) -> bool:
    inputs = {
        name: relax.Var(name, relax.TensorType(tensor.shape, FLOAT32.name))
        for name, tensor in expression.inputs.items()
    }
    return as_operators(expression, inputs) is not None


class _Raiser:
    def __init__(self, expression: Expression, inputs: Mapping[str, Any]) -> None:
        self._tensors = expression.tensors
        self._stages = {stage.name: stage for stage in expression.stages}
        self._raised = dict(inputs)

    def tensor(self, name: str) -> Any:
        if name not in self._raised:
            stage = self._stages.get(name)
            if not stage or len(stage.results) > 1:
                raise _NoOperator
            if stage.reduced:
                self._raised[name] = self._product(stage)
            else:
                value = self._elementwise(stage.values[0], stage)
                self._raised[name] = relax.op.broadcast_to(value, stage.shape)
        return self._raised[name]

    def _elementwise(self, term: Term, stage: Stage) -> Any:
        match term:
            case float(number):
                return relax.const(number, FLOAT32.name)
            case Load():
                axes = _plain_axes(term, stage)
                groups = [[axis] if axis in axes else [] for axis in stage.spatial_axes]
                return self._arranged(term.tensor, axes, groups)
            case Call("max", (operand, 0.0)):
                return relax.op.nn.relu(self._elementwise(operand, stage))
            case Call(function, operands) if function in _ELEMENTWISE:
                return _ELEMENTWISE[function](*(self._elementwise(x, stage) for x in operands))
        raise _NoOperator

    def _arranged(self, tensor: str, labels: Sequence[Any], groups: Sequence[Sequence[Any]]) -> Any:
        return _arranged(self.tensor(tensor), self._tensors[tensor].shape, labels, groups)

    def _product(self, stage: Stage) -> Any:
        match stage.summand:
            case Call("*", factors):
                first, second = (self._operand(factor, stage) for factor in factors)
            case _:
                raise _NoOperator
        ways = (
            (self._matmul, first, second),
            (self._conv, first, second),
            (self._conv, second, first),
        )
        for way, data, weights in ways:
            try:
                product, groups = way(stage, data, weights)
            except _NoOperator:
                continue
            axes = [axis for group in groups for axis in group]
            sizes = [stage.axes[axis] for axis in axes]
            wanted = [[axis] if axis in axes else [] for axis in stage.spatial_axes]
            if math.prod(sizes) == math.prod(stage.shape):
                return _arranged(relax.op.reshape(product, sizes), sizes, axes, wanted)
        raise _NoOperator

    def _operand(self, term: Term, stage: Stage) -> Load:
        """Returns the load behind any copies and zero padding. It may be out of bounds."""
        match term:
            case Load(tensor, indices) if source := self._stages.get(tensor):
                places = dict(zip(source.spatial_axes, indices, strict=True))
                value = source.values[0]
                if isinstance(value, Load) or (isinstance(value, Call) and value.function == GUARD):
                    return self._operand(substituted(value, places), stage)
                return term
            case Load():
                return term
            case Call(guard, (condition, Load() as load, 0.0)) if guard in (GUARD, "select"):
                if self._guards_just_bounds(condition, load, stage):
                    return load
        raise _NoOperator

    def _guards_just_bounds(self, condition: Term, load: Load, stage: Stage) -> bool:
        if not all(map(is_position, [condition, *load.indices])):
            return False
        used = sorted(indices_in(condition))
        grid = np.indices([stage.axes[axis] for axis in used], sparse=True)
        places = dict.fromkeys(stage.axes, 0) | dict(zip(used, grid, strict=True))
        inside = np.array(True)
        for index, size in zip(load.indices, self._tensors[load.tensor].shape, strict=True):
            place = value_of(index, places)
            inside = inside & (place >= 0) & (place < size)
        return bool(np.all(inside == value_of(condition, places)))

    def _matmul(self, stage: Stage, left: Load, right: Load) -> tuple[Any, list[list[str]]]:
        ours, theirs = (self._whole_axes(load, stage) for load in (left, right))
        depth = [axis for axis, size in stage.reduced_axes.items() if size > 1]
        if not set(depth) <= set(ours) & set(theirs):
            raise _NoOperator
        batch = [axis for axis in stage.spatial_axes if axis in ours and axis in theirs]
        rows = [axis for axis in stage.spatial_axes if axis in ours and axis not in theirs]
        columns = [axis for axis in stage.spatial_axes if axis in theirs and axis not in ours]
        if not (rows or columns):  # A dot product reuses nothing, so it has no use for tiles.
            raise _NoOperator
        lead = [batch] if batch else []
        product = relax.op.matmul(
            self._arranged(left.tensor, ours, [*lead, rows, depth]),
            self._arranged(right.tensor, theirs, [*lead, depth, columns]),
        )
        return product, [batch, rows, columns]

    def _whole_axes(self, load: Load, stage: Stage) -> list[str | None]:
        axes = _plain_axes(load, stage)
        if tuple(stage.axes[a] if a else 1 for a in axes) != self._tensors[load.tensor].shape:
            raise _NoOperator
        return axes

    def _conv(self, stage: Stage, data: Load, weights: Load) -> tuple[Any, list[list[str]]]:
        weight_axes = self._whole_axes(weights, stage)
        filters = [axis for axis in stage.spatial_axes if axis in weight_axes]
        shape = self._tensors[data.tensor].shape
        windows, channels = [], []
        for place, (index, size) in enumerate(zip(data.indices, shape, strict=True)):
            if window := _window(place, index, size, stage, filters):
                windows.append(window)
            elif size > 1:
                channels.append(place)
        # A dimension that is read whole and in step is a batch, unless the image lacks one.
        windows.sort(key=lambda window: window[2:] != _Window()[2:])
        batch = windows[:-2]
        image = [_Window(), _Window(), *sorted(windows[-2:])][-2:]
        taps = [window.tap for window in image]
        depth = [a for a, size in stage.reduced_axes.items() if size > 1 and a not in taps]
        is_plain_batch = all(window[2:] == _Window()[2:] for window in batch)
        if not (windows and is_plain_batch) or len(channels) > 1 or len(depth) > 1:
            raise _NoOperator
        if not {*depth, *filter(None, taps)} <= set(weight_axes):
            raise _NoOperator
        index, size = (data.indices[channels[0]], shape[channels[0]]) if channels else (0, 1)
        data_groups: list[list[Any]] = [
            [w.place for w in batch],
            channels,
            *(_some(w.place) for w in image),
        ]
        convolved = relax.op.nn.conv2d(
            self._arranged(data.tensor, range(len(shape)), data_groups),
            self._arranged(weights.tensor, weight_axes, [filters, depth, *map(_some, taps)]),
            strides=[window.stride for window in image],
            padding=[window.padding[end] for end in (0, 1) for window in image],
            dilation=[window.dilation for window in image],
            groups=_groups(index, size, stage, filters, depth),
        )
        images = [axis for window in batch for axis in _some(window.axis)]
        return convolved, [images, filters, *(_some(window.axis) for window in image)]


def _some(item: Any) -> list[Any]:
    return [] if item is None else [item]


def _plain_axes(load: Load, stage: Stage) -> list[str | None]:
    """Returns the axis that each index is, or None where it is zero. No axis comes twice."""
    axes: list[str | None] = []
    for index in load.indices:
        offset, steps = linear_form(index, stage.axes) or (1, {})
        if offset or list(steps.values()) not in ([], [1]) or steps.keys() & axes:
            raise _NoOperator
        axes.append(next(iter(steps), None))
    return axes


def _window(place: int, index: Term, size: int, stage: Stage, filters: list[str]) -> _Window | None:
    """Returns the window of a dimension that moves with the results, and None for the channels."""
    offset, steps = linear_form(index, stage.axes) or (0, {})
    moving = [axis for axis in steps if axis in stage.spatial_axes and axis not in filters]
    if not moving:
        return None
    axis, (tap, *further) = moving[0], [*(other for other in steps if other != moving[0]), None]
    if offset > 0 or min(steps.values()) < 1 or further[1:] or tap in stage.spatial_axes:
        raise _NoOperator
    reach = sum(step * (stage.axes[name] - 1) for name, step in steps.items())
    beyond = offset + reach + 1 - size
    if beyond <= -steps[axis]:  # A convolution would give more results than it has.
        raise _NoOperator
    return _Window(
        place, axis, tap, steps[axis], steps.get(tap or "", 1), (-offset, max(0, beyond))
    )


def _groups(index: Term, channels: int, stage: Stage, filters: list[str], depth: list[str]) -> int:
    """Returns the groups of a convolution that reads its channels at this index."""
    axes = [*filters, *depth]
    moving = {axis for axis in indices_in(index) if stage.axes[axis] > 1}
    if not is_position(index) or not moving <= set(axes):
        raise _NoOperator
    sizes = [stage.axes[axis] for axis in axes]
    places = dict.fromkeys(stage.axes, 0) | dict(zip(axes, np.indices(sizes), strict=True))
    each = math.prod(stage.axes[axis] for axis in depth)
    read = np.broadcast_to(value_of(index, places), sizes).reshape(-1, each)
    groups = channels // each
    if channels % each or len(read) % groups:
        raise _NoOperator
    if not np.array_equal(
        read, np.arange(channels).reshape(groups, each).repeat(len(read) // groups, 0)
    ):
        raise _NoOperator
    return groups


def _arranged(
    value: Any, shape: Sequence[int], labels: Sequence[Any], groups: Sequence[Sequence[Any]]
) -> Any:
    """Returns the tensor with one dimension for each group of its labelled dimensions."""
    order = [list(labels).index(label) for group in groups for label in group]
    if math.prod(shape[place] for place in order) != math.prod(shape):
        raise _NoOperator
    if order != sorted(order):
        value = relax.op.permute_dims(value, [*order, *sorted({*range(len(shape))} - {*order})])
    sizes = [math.prod(shape[list(labels).index(label)] for label in group) for group in groups]
    return relax.op.reshape(value, sizes)
