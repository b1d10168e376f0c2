"""Folds the arithmetic that a model does on its own shapes, when those have ranges.

Such a tensor is held as a NumPy array of integers and `Size`s. It becomes a kernel only if an
operator needs its values as data.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import helper
from tvm import tirx

from autosched.graph.onnx.converters.node import Node, constant, dtype_of, fixed_shape, is_constant
from autosched.graph.symbols import Symbols
from autosched.workloads.ranges import UnknownSizeError, is_fixed, largest, smallest

_MOST_ELEMENTS = 64


@dataclass(frozen=True, eq=False)
class SizeTensor:
    values: np.ndarray  # Its dtype is `object`.
    dtype: str


def held(value: Any) -> np.ndarray:
    """Returns the values of a small integer tensor that the import can tell."""
    if isinstance(value, SizeTensor):
        return value.values
    is_small = is_constant(value) and math.prod(fixed_shape(value) or ()) <= _MOST_ELEMENTS
    if not is_small or "float" in dtype_of(value):
        raise UnknownSizeError("a tensor's values are known only at run time")
    return value.value.numpy().astype(object)


def listed(node: Node, number: int, attribute: str = "") -> list[Any] | None:
    """Returns a list that older opsets give as an attribute, or None if it is absent."""
    if attribute in node.attributes:
        return list(node.attributes[attribute])
    return None if node.inputs[number] is None else held(node.inputs[number]).ravel().tolist()


def fixed_list(node: Node, number: int, attribute: str = "") -> list[int] | None:
    values = listed(node, number, attribute)
    if not is_fixed(*values or ()):
        raise UnknownSizeError(f"{node.proto.input[number]!r} depends on a size")
    return values


def as_tensor(node: Node, sizes: SizeTensor) -> Any:
    """Emits a kernel that writes the values."""
    shape = sizes.values.shape

    def element(at: list[Any], *values: Any) -> Any:
        place = sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(at))
        result = values[0]
        for number, value in enumerate(values[1:], start=1):
            result = tirx.Select(place == number, value, result)
        return result.astype(sizes.dtype)

    return node.compute("sizes", shape, element, *node.symbols.expressions(sizes.values.flat))


def fold_sizes(node: Node) -> Any:
    """Returns the node's result as a constant or a `SizeTensor`, or else `UnknownSizeError`."""
    name = node.proto.op_type
    if name in ("Shape", "Size"):
        return _tensor(_measure(node), "int64")
    known = [x for x in node.inputs if isinstance(x, SizeTensor)]
    if not known or name not in _FOLDS.keys() | _PAIRWISE.keys():
        raise UnknownSizeError(f"{name} is no arithmetic on sizes")
    dtype = known[0].dtype
    if name in _COMPARISONS:
        dtype = "bool"
    elif name == "Cast":
        dtype = helper.tensor_dtype_to_np_dtype(node.attributes["to"]).name
    if name in _PAIRWISE:
        combine = np.frompyfunc(partial(_PAIRWISE[name], node.symbols), 2, 1)
        return _tensor(reduce(combine, map(held, node.inputs)), dtype)
    return _tensor(_FOLDS[name](node, held(node.inputs[0])), dtype)


def _tensor(result: Any, dtype: str) -> Any:
    values = np.array(result, object)
    if is_fixed(*values.flat):
        return constant(values.astype(np.int64).astype(dtype))
    if "int" not in dtype:
        raise UnknownSizeError(f"a size is no {dtype}")
    limits = np.iinfo(dtype)
    if any(smallest(size) < limits.min or largest(size) > limits.max for size in values.flat):
        raise UnknownSizeError(f"a size may not fit {dtype}")
    return SizeTensor(values, dtype)


def _measure(node: Node) -> Any:
    x = node.inputs[0]
    shape = list(x.values.shape) if isinstance(x, SizeTensor) else node.symbols.shape(x)
    if node.proto.op_type == "Size":
        return math.prod(shape)
    return shape[node.attributes.get("start") : node.attributes.get("end")]


def _is_less(_: Symbols, one: Any, other: Any) -> bool:
    if largest(one - other) >= 0 > smallest(one - other):
        raise UnknownSizeError(f"only a run can compare {one} and {other}")
    return largest(one - other) < 0


def _is_equal(_: Symbols, one: Any, other: Any) -> bool:
    if one != other and smallest(one - other) <= 0 <= largest(one - other):
        raise UnknownSizeError(f"only a run can compare {one} and {other}")
    return bool(one == other)


def _unsigned(function: Callable) -> Callable:
    """Keeps a division to the operands on which rounding down and towards zero agree."""

    def checked(symbols: Symbols, dividend: Any, divisor: Any) -> Any:
        if smallest(dividend) < 0:
            raise UnknownSizeError(f"{dividend} may be negative")
        return function(symbols, dividend, divisor)

    return checked


_COMPARISONS: dict[str, Callable] = {
    "Equal": _is_equal,
    "Less": _is_less,
    "Greater": lambda symbols, one, other: _is_less(symbols, other, one),
    "LessOrEqual": lambda symbols, one, other: not _is_less(symbols, other, one),
    "GreaterOrEqual": lambda symbols, one, other: not _is_less(symbols, one, other),
}
_PAIRWISE: dict[str, Callable] = {
    **_COMPARISONS,
    "Add": lambda _, one, other: one + other,
    "Sub": lambda _, one, other: one - other,
    "Mul": lambda _, one, other: one * other,
    "Div": _unsigned(Symbols.floor_divide),
    "Mod": _unsigned(Symbols.remainder),
    "Min": Symbols.minimum,
    "Max": Symbols.maximum,
}


def _gather(node: Node, x: np.ndarray) -> Any:
    indices = np.reshape(fixed_list(node, 1) or [], held(node.inputs[1]).shape)
    return np.take(x, indices.astype(np.int64), node.attributes.get("axis", 0))


def _slice(node: Node, x: np.ndarray) -> Any:
    starts, ends, axes, steps = (fixed_list(node, number) or [] for number in range(1, 5))
    cuts = [slice(None)] * x.ndim
    for number, axis in enumerate(axes or range(len(starts))):
        # Going backwards, ONNX starts at the first element where Python would take none.
        start = max(starts[number], -x.shape[axis])
        cuts[axis] = slice(start, ends[number], steps[number] if steps else 1)
    return x[tuple(cuts)]


def _squeeze(node: Node, x: np.ndarray) -> Any:
    axes = fixed_list(node, 1, "axes")
    return np.squeeze(x, tuple(axes) if axes else None)


def _reshape(node: Node, x: np.ndarray) -> Any:
    shape = fixed_list(node, 1) or []
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])


def _expand(node: Node, x: np.ndarray) -> Any:
    shape = np.broadcast_shapes(x.shape, tuple(fixed_list(node, 1) or ()))
    if math.prod(shape) > _MOST_ELEMENTS:
        raise UnknownSizeError("the tensor is too large to be a shape")
    return np.broadcast_to(x, shape)


def _reduction(function: np.ufunc) -> Callable:
    def reduced(node: Node, x: np.ndarray) -> Any:
        axes: Sequence[int] | None = fixed_list(node, 1, "axes")
        if not axes and not node.attributes.get("noop_with_empty_axes"):
            axes = range(x.ndim)
        keep = bool(node.attributes.get("keepdims", 1))
        return function.reduce(x, axis=tuple(axes or ()), keepdims=keep)

    return reduced


def _absolute(node: Node, x: np.ndarray) -> Any:
    return np.frompyfunc(lambda size: node.symbols.maximum(size, -size), 1, 1)(x)


# Each gets the node and its first input.
_FOLDS: dict[str, Callable[[Node, np.ndarray], Any]] = {
    "Abs": _absolute,
    "Cast": lambda _, x: x,
    "Concat": lambda node, _: np.concatenate(list(map(held, node.inputs)), node.attributes["axis"]),
    "Expand": _expand,
    "Gather": _gather,
    "Identity": lambda _, x: x,
    "Neg": lambda _, x: operator.neg(x),
    "ReduceProd": _reduction(np.multiply),
    "ReduceSum": _reduction(np.add),
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Transpose": lambda node, x: np.transpose(x, node.attributes.get("perm")),
    "Unsqueeze": lambda node, x: np.expand_dims(x, tuple(fixed_list(node, 1, "axes") or ())),
    "Where": lambda node, x: np.where(x.astype(bool), held(node.inputs[1]), held(node.inputs[2])),
}
