"""Converts operators on shapes and sequences. TVM's forms hold where their sizes are constants."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper
from tvm import relax, tirx
from tvm.relax import op

from autosched.graph.onnx.converters.indexing import checked_indices
from autosched.graph.onnx.converters.node import (
    Node,
    constant,
    converts,
    dtype_of,
    fixed_shape,
    is_constant,
    like,
    shape_of,
)


def _is_run_time(value: Any) -> bool:
    return isinstance(value, relax.Var) and isinstance(value.ty, relax.TensorType)


def _integers(values: Any) -> Any:
    return constant(np.array(values, np.int64))


def _sizes(node: Node, x: Any) -> Any:
    """Returns a tensor that holds the shape of another."""
    shape = fixed_shape(x)
    return node.emit(op.shape_to_tensor(op.shape_of(x))) if shape is None else _integers(shape)


def symbols(node: Node, sizes: Any) -> list[Any]:
    """Returns a symbol for each size in a tensor, none of which may be negative."""
    sizes = node.emit(sizes)
    node.require("a size is negative", lambda at, given: given(*at) >= 0, sizes)
    symbols = [tirx.Var("_size", "int64") for _ in range(shape_of(sizes)[0])]
    kind = relax.ShapeType(ndim=len(symbols))
    safe = op.maximum(sizes, like(0, sizes))
    shape = node.emit(relax.call_pure_packed("vm.builtin.tensor_to_shape", safe, ty_args=kind))
    node.builder.match_cast(shape, relax.ShapeType(symbols))
    return symbols


def _require_all(node: Node, message: str, condition: Any) -> None:
    node.require(message, lambda at, holds: holds(*at), node.emit(condition))


@converts("Shape")
def _shape(node: Node) -> Any:
    if (shape := fixed_shape(node.inputs[0])) is None:
        return node.by_tvm()
    return _integers(shape[node.attributes.get("start") : node.attributes.get("end")])


@converts("Size")
def _size(node: Node) -> Any:
    shape = fixed_shape(node.inputs[0])
    return node.by_tvm() if shape is None else _integers(math.prod(shape))


@converts("EyeLike")
def _eye(node: Node) -> Any:
    x = node.inputs[0]
    code = node.attributes.get("dtype")
    dtype = helper.tensor_dtype_to_np_dtype(code) if code else dtype_of(x)
    rows, columns = shape_of(x)
    return constant(np.eye(rows, columns, node.attributes.get("k", 0), dtype))


@converts("Concat")
def _concat(node: Node) -> Any:
    """Leaves out empty parts, such as a decoder's cache on its first step."""
    parts = [part for part in node.inputs if not _is_empty(part)]
    return node.by_tvm(*parts)


def _is_empty(x: Any) -> bool:
    has_sizes = isinstance(x.ty, relax.TensorType) and isinstance(x.ty.shape, relax.ShapeExpr)
    return has_sizes and any(isinstance(size, int) and size == 0 for size in shape_of(x))


@converts("Reshape")
def _reshape(node: Node) -> Any:
    wanted = node.inputs[1]
    if not _is_run_time(wanted):
        return node.by_tvm()
    x = node.tensor(0)
    zero, one = like(0, wanted), like(1, wanted)
    own = _sizes(node, x)
    if not node.attributes.get("allowzero") and x.ty.ndim:
        copied = op.take(own, _integers(range(shape_of(wanted)[0])), mode="clip")
        wanted = node.emit(op.where(op.equal(wanted, zero), copied, wanted))
    is_open = node.emit(op.equal(wanted, like(-1, wanted)))
    known = op.maximum(op.prod(op.where(is_open, one, wanted)), one)
    sizes = node.emit(op.where(is_open, op.divide(op.prod(own), known), wanted))
    return _reshaped(node, x, sizes)


def _reshaped(node: Node, x: Any, sizes: Any) -> Any:
    fits = op.equal(op.prod(sizes), op.prod(_sizes(node, x)))
    _require_all(node, "the new shape does not fit the data", fits)
    return viewed(x, symbols(node, sizes))


def viewed(x: Any, shape: Sequence[Any]) -> Any:
    """Returns a view in another shape. TVM's runtime refuses one that is larger than its data."""
    kind = relax.TensorType(shape, dtype_of(x))
    return relax.call_pure_packed("vm.builtin.reshape", x, relax.ShapeExpr(shape), ty_args=kind)


@converts("Squeeze", "Unsqueeze")
def _change_rank(node: Node) -> Any:
    x, axes = node.inputs[:2]
    if is_constant(axes):  # ONNX Runtime takes a scalar for a list of one.
        return node.by_tvm(x, constant(axes.value.numpy().ravel()))
    if not _is_run_time(axes):
        return node.by_tvm()
    (count,) = shape_of(axes)
    rank = x.ty.ndim
    adds = node.proto.op_type == "Unsqueeze"
    axes = checked_indices(node, axes, [rank + count if adds else rank])

    def squeezed(at: list[Any], own: Any, gone: Any) -> Any:
        place = at[0]
        for axis in range(rank):
            is_gone = tirx.any(*(gone[number] == axis for number in range(count)))
            place += tirx.all(is_gone, place >= axis).astype("int64")
        return own[tirx.min(place, rank - 1)]

    def unsqueezed(at: list[Any], own: Any, added: Any) -> Any:
        is_added = tirx.any(*(added[number] == at[0] for number in range(count)))
        place = at[0] - sum((added[number] < at[0]).astype("int64") for number in range(count))
        size = own[tirx.max(0, tirx.min(place, rank - 1))] if rank else 1
        return tirx.Select(is_added, tirx.IntImm("int64", 1), tirx.Cast("int64", size))

    new_rank = rank + count if adds else rank - count
    element = unsqueezed if adds else squeezed
    sizes = node.compute("sizes", [new_rank], element, _sizes(node, x), axes)
    return _reshaped(node, x, sizes)


@converts("Expand")
def _expand(node: Node) -> Any:
    wanted = node.inputs[1]
    if not _is_run_time(wanted):
        return node.by_tvm()
    x = node.tensor(0)
    one = like(1, wanted)
    rank = max(x.ty.ndim, shape_of(wanted)[0])

    def with_leading_ones(sizes: Any, count: int) -> Any:
        if count == rank:
            return sizes
        return node.emit(op.concat([_integers([1] * (rank - count)), sizes]))

    own = with_leading_ones(_sizes(node, x), x.ty.ndim)
    wanted = with_leading_ones(wanted, shape_of(wanted)[0])
    sizes = node.emit(op.where(op.equal(own, one), wanted, own))
    fits = op.logical_or(op.equal(wanted, one), op.equal(wanted, sizes))
    _require_all(node, "the data cannot be broadcast to that shape", fits)

    def element(at: list[Any], source: Any) -> Any:
        last = at[rank - source.ndim :]
        return source(*(tirx.min(i, size - 1) for i, size in zip(last, source.shape, strict=True)))

    return node.compute("expand", symbols(node, sizes), element, x)


@converts("ConstantOfShape")
def _filled(node: Node) -> Any:
    if not _is_run_time(node.inputs[0]):
        return node.by_tvm()
    return node.by_tvm(relax.ShapeExpr(symbols(node, node.inputs[0])))


@converts("Tile")
def _tile(node: Node) -> Any:
    repeats = node.tensor(1)
    if not _is_run_time(repeats):
        return node.by_tvm()
    x = node.inputs[0]

    def element(at: list[Any], source: Any) -> Any:
        return source(*(index % size for index, size in zip(at, source.shape, strict=True)))

    shape = symbols(node, op.multiply(_sizes(node, x), repeats))
    return node.compute("tile", shape, element, x)


@converts("Range")
def _range(node: Node) -> Any:
    start, limit, step = node.inputs
    if _is_run_time(step):
        _require_all(node, "its step is zero", op.not_equal(step, like(0, step)))
        step = node.emit(op.where(op.equal(step, like(0, step)), like(1, step), step))
    return node.by_tvm(start, limit, step)


@converts("Slice")
def _slice(node: Node) -> Any:
    if not any(map(_is_run_time, node.inputs[1:])):
        return node.by_tvm()
    x = node.tensor(0)
    count = shape_of(node.tensor(1))[0]
    rank = x.ty.ndim
    sizes = _sizes(node, x)
    axes = _integers(range(count)) if node.inputs[3] is None else node.tensor(3)
    axes = checked_indices(node, axes, [rank])

    def for_every_axis(number: int, others: Any) -> Any:
        if node.inputs[number] is None:
            return others
        given = op.astype(node.tensor(number), "int64")
        return node.emit(op.scatter_elements(others, axes, given))

    zero, one = like(0, sizes), like(1, sizes)
    steps = for_every_axis(4, _integers([1] * rank))
    _require_all(node, "a step is zero", op.not_equal(steps, zero))
    backwards = node.emit(op.astype(op.less(steps, zero), "int64"))

    def clamped(places: Any, least: Any) -> Any:
        from_start = op.where(op.less(places, zero), op.add(places, sizes), places)
        return node.emit(op.minimum(op.maximum(from_start, least), op.subtract(sizes, backwards)))

    starts = clamped(for_every_axis(1, _integers([0] * rank)), zero)
    ends = clamped(for_every_axis(2, sizes), op.negative(backwards))
    span = op.multiply(op.subtract(ends, starts), op.sign(steps))
    strides = op.maximum(op.abs(steps), one)
    lengths = op.add(op.floor_divide(op.subtract(span, one), strides), one)

    def element(at: list[Any], source: Any, first: Any, step: Any) -> Any:
        return source(*(first[axis] + index * step[axis] for axis, index in enumerate(at)))

    shape = symbols(node, op.maximum(lengths, zero))
    if is_constant(axes):  # The other sizes stay known.
        cut = axes.value.numpy().tolist()
        shape = [shape[n] if n in cut else size for n, size in enumerate(shape_of(x))]
    return node.compute("slice", shape, element, x, starts, steps)


@converts("SplitToSequence")
def _split_to_sequence(node: Node) -> Any:
    x = node.inputs[0]
    lengths = node.constant(1)
    if lengths is None:
        return node.by_tvm()
    axis = node.attributes.get("axis", 0)
    size = shape_of(x)[axis]
    cuts = np.cumsum(lengths)[:-1] if lengths.ndim else np.arange(0, size, int(lengths))[1:]
    return op.split(x, cuts.tolist(), axis) if cuts.size else relax.Tuple([x])


@converts("SequenceInsert")
def _insert(node: Node) -> Any:
    items = list(node.inputs[0])
    given = node.constant(2)
    position = len(items) if given is None else given.item()
    if abs(position) > len(items):
        raise ValueError(f"the position {position} is out of range")
    items.insert(position, node.inputs[1])
    return relax.Tuple(items)
