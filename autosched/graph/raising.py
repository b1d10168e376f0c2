"""Writes an expression as Relax operators, if it is really a convolution or a matrix product."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm import relax

from autosched.workloads.expression.operands import (
    NoOperatorError,
    operand_of,
    plain_axes,
    whole_axes,
)
from autosched.workloads.expression.terms import Call, Load, Stage, Term
from autosched.workloads.expression.windows import convolution_of
from autosched.workloads.expression.workload import Expression
from autosched.workloads.tensor import FLOAT32

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{"+": relax.op.add, "-": relax.op.subtract, "*": relax.op.multiply, "/": relax.op.divide},
    **{"max": relax.op.maximum, "min": relax.op.minimum, "fabs": relax.op.abs},
    **{name: getattr(relax.op, name) for name in ("sqrt", "exp", "log", "tanh", "sigmoid", "erf")},
}


def as_operators(expression: Expression, inputs: Mapping[str, Any]) -> list[Any] | None:
    """Returns its outputs, if it is products with elementwise work around them."""
    has_product = any(stage.reduced for stage in expression.stages)
    if not has_product or any(t.dtype != FLOAT32 for t in expression.tensors.values()):
        return None
    try:
        return list(map(_Raiser(expression, inputs).tensor, expression.outputs))
    except NoOperatorError:
        return None


def is_product(expression: Expression) -> bool:
    inputs = {
        name: relax.Var(name, relax.TensorType(tensor.shape, FLOAT32.name))
        for name, tensor in expression.inputs.items()
    }
    return as_operators(expression, inputs) is not None


class _Raiser:
    def __init__(self, expression: Expression, inputs: Mapping[str, Any]) -> None:
        self._expression = expression
        self._tensors = expression.tensors
        self._stages = {stage.name: stage for stage in expression.stages}
        self._raised = dict(inputs)

    def tensor(self, name: str) -> Any:
        if name not in self._raised:
            stage = self._stages.get(name)
            if not stage or len(stage.results) > 1:
                raise NoOperatorError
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
                axes = plain_axes(term, stage)
                groups = [[axis] if axis in axes else [] for axis in stage.spatial_axes]
                return self._arranged(term.tensor, axes, groups)
            case Call("max", (operand, 0.0)):
                return relax.op.nn.relu(self._elementwise(operand, stage))
            case Call(function, operands) if function in _ELEMENTWISE:
                return _ELEMENTWISE[function](*(self._elementwise(x, stage) for x in operands))
        raise NoOperatorError

    def _arranged(self, tensor: str, labels: Sequence[Any], groups: Sequence[Sequence[Any]]) -> Any:
        return _arranged(self.tensor(tensor), self._tensors[tensor].shape, labels, groups)

    def _product(self, stage: Stage) -> Any:
        match stage.summand:
            case Call("*", factors):
                first, second = (operand_of(factor, stage, self._expression) for factor in factors)
            case _:
                raise NoOperatorError
        ways = (
            (self._matmul, first, second),
            (self._conv, first, second),
            (self._conv, second, first),
        )
        for way, data, weights in ways:
            try:
                product, groups = way(stage, data, weights)
            except NoOperatorError:
                continue
            axes = [axis for group in groups for axis in group]
            sizes = [stage.axes[axis] for axis in axes]
            wanted = [[axis] if axis in axes else [] for axis in stage.spatial_axes]
            if math.prod(sizes) == math.prod(stage.shape):
                return _arranged(relax.op.reshape(product, sizes), sizes, axes, wanted)
        raise NoOperatorError

    def _matmul(self, stage: Stage, left: Load, right: Load) -> tuple[Any, list[list[str]]]:
        ours, theirs = (whole_axes(load, stage, self._expression) for load in (left, right))
        depth = [axis for axis, size in stage.reduced_axes.items() if size > 1]
        if not set(depth) <= set(ours) & set(theirs):
            raise NoOperatorError
        batch = [axis for axis in stage.spatial_axes if axis in ours and axis in theirs]
        rows = [axis for axis in stage.spatial_axes if axis in ours and axis not in theirs]
        columns = [axis for axis in stage.spatial_axes if axis in theirs and axis not in ours]
        if not (rows or columns):  # A dot product reuses nothing, so it has no use for tiles.
            raise NoOperatorError
        lead = [batch] if batch else []
        product = relax.op.matmul(
            self._arranged(left.tensor, ours, [*lead, rows, depth]),
            self._arranged(right.tensor, theirs, [*lead, depth, columns]),
        )
        return product, [batch, rows, columns]

    def _conv(self, stage: Stage, data: Load, weights: Load) -> tuple[Any, list[list[str]]]:
        conv = convolution_of(stage, data, weights, self._expression)
        convolved = relax.op.nn.conv2d(
            self._arranged(data.tensor, range(len(data.indices)), conv.data_groups),
            self._arranged(weights.tensor, plain_axes(weights, stage), conv.weight_groups),
            strides=conv.stride,
            padding=conv.padding,
            dilation=conv.dilation,
            groups=conv.groups,
        )
        return convolved, conv.result_groups


def _arranged(
    value: Any, shape: Sequence[int], labels: Sequence[Any], groups: Sequence[Sequence[Any]]
) -> Any:
    """Returns the tensor with one dimension for each group of its labelled dimensions."""
    order = [list(labels).index(label) for group in groups for label in group]
    if math.prod(shape[place] for place in order) != math.prod(shape):
        raise NoOperatorError
    if order != sorted(order):
        value = relax.op.permute_dims(value, [*order, *sorted({*range(len(shape))} - {*order})])
    sizes = [math.prod(shape[list(labels).index(label)] for label in group) for group in groups]
    return relax.op.reshape(value, sizes)
