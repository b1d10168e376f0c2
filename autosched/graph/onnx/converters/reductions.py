"""Converts the Reduce operators, and those that find where the extreme is."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import te, tirx
from tvm.relax import op

from autosched.graph.onnx.converters.node import Node, converts, dtype_of, is_float, like, shape_of


def _unchanged(x: Any) -> Any:
    return x


def _square(x: Any) -> Any:
    return op.multiply(x, x)


# What is done to each element, how they are combined, and what is done to the result.
_REDUCTIONS: dict[str, tuple[Callable, Callable, Callable]] = {
    "ReduceSum": (_unchanged, op.sum, _unchanged),
    "ReduceMean": (_unchanged, op.mean, _unchanged),
    "ReduceProd": (_unchanged, op.prod, _unchanged),
    "ReduceMax": (_unchanged, op.max, _unchanged),
    "ReduceMin": (_unchanged, op.min, _unchanged),
    "ReduceL1": (op.abs, op.sum, _unchanged),
    "ReduceL2": (_square, op.sum, op.sqrt),
    "ReduceSumSquare": (_square, op.sum, _unchanged),
    "ReduceLogSum": (_unchanged, op.sum, op.log),
}
_INEXACT = ("ReduceMean", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")


def _axes(node: Node) -> list[int]:
    """Returns the axes to reduce, of which there may be none."""
    rank = node.inputs[0].ty.ndim
    given = node.constant(1)
    axes = node.attributes.get("axes", []) if given is None else given.ravel().tolist()
    if not axes and not node.attributes.get("noop_with_empty_axes"):
        return list(range(rank))
    return sorted({axis % rank for axis in axes})


@converts(*_REDUCTIONS, "ReduceLogSumExp")
def _reduce(node: Node) -> Any:
    x = node.inputs[0]
    operator = node.proto.op_type
    dtype = dtype_of(x)
    axes = _axes(node)
    keep = bool(node.attributes.get("keepdims", 1))
    if dtype == "bool":
        x = node.emit(op.astype(x, "uint8"))
    elif operator in _INEXACT and not is_float(x):
        x = node.emit(op.astype(x, "float64"))
    if operator == "ReduceLogSumExp":
        result = _log_sum_exp(node, x, axes, keep) if axes else x
    else:
        before, combine, after = _REDUCTIONS[operator]
        result = after(combine(before(x), axes, keep) if axes else before(x))
    return result if dtype_of(x) == dtype else op.astype(result, dtype)


def _log_sum_exp(node: Node, x: Any, axes: list[int], keep: bool) -> Any:
    # An infinite shift would make NaN of a row that is all masked.
    most = float(np.finfo(dtype_of(x)).max)
    shift = op.maximum(op.max(x, axes, keepdims=True), like(-most, x))
    shift = node.emit(op.minimum(shift, like(most, x)))
    total = op.sum(op.exp(op.subtract(x, shift)), axes, keepdims=True)
    result = op.add(op.log(total), shift)
    return result if keep else op.squeeze(result, axes)


@converts("ArgMax", "ArgMin")
def _arg_extreme(node: Node) -> Any:
    x = node.inputs[0]
    axis = node.attributes.get("axis", 0) % x.ty.ndim
    sizes = shape_of(x)
    found = _position_of_extreme(node, x, axis)
    keep = node.attributes.get("keepdims", 1)
    return found if keep else op.reshape(found, sizes[:axis] + sizes[axis + 1 :])


@converts("Hardmax")
def _hardmax(node: Node) -> Any:
    x = node.inputs[0]
    sizes = shape_of(x)
    is_flattened = node.opset < 13
    axis = node.attributes.get("axis", 1 if is_flattened else -1) % len(sizes)
    if is_flattened:
        x = node.emit(op.reshape(x, [*sizes[:axis], -1]))

    def element(at: list[Any], found: Any) -> Any:
        return (found(*at[:axis], 0, *at[axis + 1 :]) == at[axis]).astype(dtype_of(x))

    marked = node.compute("hardmax", shape_of(x), element, _position_of_extreme(node, x, axis))
    return op.reshape(marked, sizes)


def _position_of_extreme(node: Node, x: Any, axis: int) -> Any:
    """Returns where the largest or the smallest value lies along an axis.

    TVM's gives -1 for a row that holds only the dtype's lowest value, or minus infinity.
    """
    largest = node.proto.op_type != "ArgMin"
    floats = is_float(x)
    last = bool(node.attributes.get("select_last_index"))
    sign = 1 if largest else -1

    def positions(source: Any) -> Any:
        length = source.shape[axis]
        kept = [1 if number == axis else size for number, size in enumerate(source.shape)]
        if floats:
            best = tirx.const(sign * math.inf, source.dtype)
            worst = tirx.const(-sign * math.inf, source.dtype)
        else:
            worst = (tirx.min_value if largest else tirx.max_value)(source.dtype)

        def key(at: tuple[Any, ...], place: Any) -> Any:
            value = source(*at[:axis], place, *at[axis + 1 :])
            if not floats:
                return value
            # As in ONNX Runtime, nothing beats a NaN that comes first, and no other NaN wins.
            return tirx.Select(tirx.isnan(value), tirx.Select(place == 0, best, worst), value)

        better = tirx.max if largest else tirx.min
        extreme = te.comm_reducer(lambda one, other: better(one, other), lambda _: worst)
        first, second = te.reduce_axis((0, length)), te.reduce_axis((0, length))
        values = te.compute(kept, lambda *at: extreme(key(at, first.var), first))
        missed = tirx.IntImm("int64", -1) if last else length.astype("int64")

        def position(*at: Any) -> Any:
            matches = key(at, second.var) == values(*at)
            place = tirx.Select(matches, second.var.astype("int64"), missed)
            return (te.max if last else te.min)(place, second)

        return te.compute(kept, position)

    return node.builder.emit_te(positions, x, primfunc_name_hint="argmax" if largest else "argmin")
