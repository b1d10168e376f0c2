"""Converts the operators that take sizes as operands, when those sizes have ranges.

Each raises `UnknownSizeError` before it emits anything if a tensor's values decide a size. The
operator's general converter then takes over.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from onnx import numpy_helper
from tvm import relax, tirx
from tvm.relax import op

from autosched.graph.onnx.agreement import agreed, broadcast_together
from autosched.graph.onnx.converters.node import Converter, Node, constant, describe, dtype_of
from autosched.graph.onnx.converters.shapes import viewed
from autosched.graph.onnx.ranged_resize import ranged_resize
from autosched.graph.onnx.size_arithmetic import SizeTensor, as_tensor, fixed_list, held, listed
from autosched.workloads.ranges import UnknownSizeError, is_fixed, largest, quotient, smallest


def _data(node: Node) -> Any:
    x = node.inputs[0]
    return as_tensor(node, x) if isinstance(x, SizeTensor) else x


def _shape(node: Node, sizes: Sequence[Any]) -> Any:
    for size in sizes:
        node.require_at_least(size, 0, f"the size {size} is negative")
    return relax.ShapeExpr(node.symbols.expressions(sizes))


def _reshaped(node: Node, x: Any, sizes: Sequence[Any]) -> Any:
    own = node.symbols.shape(x)
    if own == list(sizes):
        return x
    before, after = math.prod(own), math.prod(sizes)
    if before == after:
        return op.reshape(x, _shape(node, sizes))
    message = f"{describe(node.proto)}: {before} elements do not fit a shape of {after}"
    node.symbols.require_equal(before, after, message)
    return viewed(x, list(_shape(node, sizes).values))


def _reshape(node: Node) -> Any:
    sizes = listed(node, 1) or []
    x = _data(node)
    own = node.symbols.shape(x)
    if not node.attributes.get("allowzero"):
        sizes = [own[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    if -1 in sizes:
        known = -math.prod(sizes)
        rest = quotient(math.prod(own), known)
        if rest is None:
            rest = node.symbols.floor_divide(math.prod(own), node.symbols.maximum(known, 1))
        sizes[sizes.index(-1)] = rest
    return _reshaped(node, x, sizes)


def _flatten(node: Node) -> Any:
    x = _data(node)
    own = node.symbols.shape(x)
    axis = node.attributes.get("axis", 1)
    return _reshaped(node, x, [math.prod(own[:axis]), math.prod(own[axis:])])


def _squeeze(node: Node) -> Any:
    axes = fixed_list(node, 1, "axes")
    x = _data(node)
    own = node.symbols.shape(x)
    if not axes:
        if unsure := [s for s in own if not is_fixed(s) and smallest(s) <= 1 <= largest(s)]:
            raise ValueError(f"it names no axes, so its rank depends on whether {unsure[0]} is 1")
        axes = [axis for axis, size in enumerate(own) if size == 1]
    gone = {axis % len(own) for axis in axes}
    for axis in gone:
        agreed(node, [own[axis], 1])
    return _reshaped(node, x, [size for axis, size in enumerate(own) if axis not in gone])


def _expand(node: Node) -> Any:
    wanted = listed(node, 1) or []
    (x,), sizes = broadcast_together(node, [_data(node)], wanted)
    return x if node.symbols.shape(x) == sizes else op.broadcast_to(x, _shape(node, sizes))


def _filled(node: Node) -> Any:
    given = node.attributes.get("value")
    value = np.float32(0) if given is None else numpy_helper.to_array(given).reshape(())
    return op.broadcast_to(constant(value), _shape(node, listed(node, 0) or []))


def _steps_between(node: Node, start: Any, end: Any, step: int) -> Any:
    span = node.symbols.maximum(end - start if step > 0 else start - end, 0)
    return node.symbols.floor_divide(span + abs(step) - 1, abs(step))


def _range(node: Node) -> Any:
    start, limit, step = (held(x).item() for x in node.inputs)
    if not is_fixed(step) or step == 0:
        raise UnknownSizeError("the step may be zero")
    dtype = next(x.dtype for x in node.inputs if isinstance(x, SizeTensor))

    def element(at: list[Any], first: Any) -> Any:
        return (first + at[0] * step).astype(dtype)

    count, first = node.symbols.expressions([_steps_between(node, start, limit, step), start])
    return node.compute("range", [count], element, first)


def _place(node: Node, place: Any, size: Any, least: int, most: Any) -> Any:
    """Returns where a slice starts or ends, counted from the start and clamped."""
    if largest(place) < 0:
        place += size
    elif smallest(place) < 0:
        raise UnknownSizeError(f"only a run can tell the sign of {place}")
    return node.symbols.minimum(node.symbols.maximum(place, least), most)


def _slice(node: Node) -> Any:
    symbols = node.symbols
    starts, ends = listed(node, 1) or [], listed(node, 2) or []
    axes = fixed_list(node, 3) or range(len(starts))
    steps = fixed_list(node, 4) or [1] * len(starts)
    x = _data(node)
    own = symbols.shape(x)
    sizes = list(own)
    firsts, strides = [0] * len(own), [1] * len(own)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = own[axis]
        backwards = int(step < 0)
        firsts[axis] = _place(node, start, size, 0, size - backwards)
        last = _place(node, end, size, -backwards, size - backwards)
        sizes[axis] = _steps_between(node, firsts[axis], last, step)
        strides[axis] = step
    cut = [axis for axis, size in enumerate(sizes) if size != own[axis] or strides[axis] != 1]
    if not cut:
        return x
    if all(step > 0 for step in strides):
        sliced = op.strided_slice(
            x,
            cut,
            symbols.expressions(firsts[axis] for axis in cut),
            symbols.expressions(firsts[axis] + sizes[axis] * strides[axis] for axis in cut),
            [strides[axis] for axis in cut],
            assume_inbound=True,
        )
        # TVM clamps some ends for all that, and rounds in its own way.
        if all(step == 1 for step in strides) and _has_shape(node, sliced, sizes):
            return sliced

    def element(at: list[Any], source: Any, *offsets: Any) -> Any:
        places = zip(offsets, at, strides, strict=True)
        return source(*(first + index * step for first, index, step in places))

    shape = symbols.expressions(sizes)
    return node.compute("slice", shape, element, x, *symbols.expressions(firsts))


def _has_shape(node: Node, result: Any, sizes: Sequence[Any]) -> bool:
    try:
        return node.symbols.shape(node.builder.normalize(result)) == list(sizes)
    except UnknownSizeError:
        return False


def _split(node: Node) -> Any:
    symbols = node.symbols
    lengths = listed(node, 1, "split")
    x = _data(node)
    axis = node.attributes.get("axis", 0) % x.ty.ndim
    size = symbols.shape(x)[axis]
    if not lengths:
        count = len(node.proto.output)
        share = symbols.floor_divide(size + count - 1, count)
        lengths = [share] * (count - 1) + [size - share * (count - 1)]
    for length in lengths:
        node.require_at_least(length, 0, f"the size {length} is negative")
    agreed(node, [size, sum(lengths)])
    ends = list(accumulate(lengths))
    if is_fixed(size, *lengths):
        return op.split(x, ends[:-1], axis) if ends[:-1] else x
    bounds = symbols.expressions([0, *ends])
    parts = [
        op.strided_slice(x, [axis], [bounds[number]], [bounds[number + 1]], assume_inbound=True)
        for number in range(len(lengths))
    ]
    return relax.Tuple(parts)


def _tile(node: Node) -> Any:
    repeats = listed(node, 1) or []
    x = _data(node)
    own = node.symbols.shape(x)
    pairs = list(zip(repeats, own, strict=True))
    apart = node.emit(op.reshape(x, _shape(node, [n for size in own for n in (1, size)])))
    copies = node.emit(op.broadcast_to(apart, _shape(node, [n for pair in pairs for n in pair])))
    return op.reshape(copies, _shape(node, [count * size for count, size in pairs]))


def _triangle(node: Node) -> Any:
    (diagonal,) = listed(node, 1) or [0]
    x = _data(node)
    is_upper = node.attributes.get("upper", 1)

    def element(at: list[Any], source: Any, offset: Any) -> Any:
        kept = at[-1] - at[-2] >= offset if is_upper else at[-1] - at[-2] <= offset
        return tirx.Select(kept, source(*at), tirx.const(0, dtype_of(x)))

    shape = node.symbols.expressions(node.symbols.shape(x))
    return node.compute("triangle", shape, element, x, node.symbols.expression(diagonal))


def _softmax(node: Node) -> Any:
    """Before opset 13, it covers all the axes from its own on, which is most often the last."""
    x = _data(node)
    own = node.symbols.shape(x)
    function = op.nn.softmax if node.proto.op_type == "Softmax" else op.nn.log_softmax
    axis = node.attributes.get("axis", 1 if node.opset < 13 else -1)
    if node.opset >= 13 or axis % len(own) == len(own) - 1:
        return function(x, axis)
    rows = op.reshape(x, _shape(node, [math.prod(own[:axis]), math.prod(own[axis:])]))
    return op.reshape(function(rows, -1), _shape(node, own))


RANGED_CONVERTERS: dict[str, Converter] = {
    "ConstantOfShape": _filled,
    "Expand": _expand,
    "Flatten": _flatten,
    "LogSoftmax": _softmax,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": ranged_resize,
    "Slice": _slice,
    "Softmax": _softmax,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Trilu": _triangle,
}
