"""Converts the operators whose indices are data. TVM would follow a bad index out of its buffer.

Each index is checked, and clamped so that the run can safely reach the point where it fails.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm_ffi
from tvm import relax, tirx
from tvm.relax import op

from autosched.graph.onnx.converters.node import (
    Node,
    constant,
    converts,
    dtype_of,
    is_constant,
    shape_of,
)
from autosched.graph.onnx.size_arithmetic import SizeTensor, as_tensor
from autosched.workloads.ranges import UnknownSizeError


def checked_indices(node: Node, indices: Any, sizes: Sequence[Any], *, wrap: bool = True) -> Any:
    """Returns indices from zero. With several sizes, the last axis has an index for each.

    With `wrap`, a negative index counts from the end.
    """
    named = (size for size in sizes if node.symbols or isinstance(size, int))
    bounds = " by ".join(map(str, named))
    message = "an index is out of range"
    if bounds:
        message += f" for a size of {bounds}"
    sizes_are_fixed = all(isinstance(size, int) for size in sizes)
    if is_constant(indices) and sizes_are_fixed:
        values = indices.value.numpy().astype(np.int64)
        limits = np.squeeze(sizes)
        values = np.where(wrap & (values < 0), values + limits, values)
        if ((values < 0) | (values >= limits)).any():
            raise ValueError(message)
        return constant(values)
    if sizes_are_fixed:
        if not all(sizes):
            raise ValueError(message)
        limits = constant(np.array(sizes, np.int64))
    else:
        limits = _run_time_limits(node, indices, sizes)

    def place_and_size(at: list[Any], given: Any, extents: Any) -> tuple[Any, Any]:
        size = extents[at[-1] if len(sizes) > 1 else 0]
        index = given(*at).astype("int64")
        place = tirx.Select(index < 0, index + size, index) if wrap else index
        return place, size

    def inside(*arguments: Any) -> Any:
        place, size = place_and_size(*arguments)
        return tirx.all(place >= 0, place < size)

    def clamped(*arguments: Any) -> Any:
        place, size = place_and_size(*arguments)
        return tirx.max(tirx.min(place, size - 1), tirx.IntImm("int64", 0))

    node.require(message, inside, indices, limits)
    return node.compute("indices", shape_of(indices), clamped, indices, limits)


def _run_time_limits(node: Node, indices: Any, sizes: Sequence[Any]) -> Any:
    """Returns a tensor of sizes that are not all fixed."""
    symbols = node.symbols
    try:
        ranged = [symbols.size(size) for size in sizes]
        count = math.prod(symbols.shape(indices))
    except UnknownSizeError:
        return node.emit(op.shape_to_tensor(relax.ShapeExpr(sizes)))
    for size in ranged:  # Even a clamped index lies outside of an empty axis.
        message = f"an index is out of range, since {size} is 0"
        node.require_at_least(size, symbols.minimum(count, 1), message)
    return as_tensor(node, SizeTensor(np.array(ranged, object), "int64"))


def _along_axis(node: Node) -> tuple[Any, Any, int]:
    """Returns the data, the checked indices, and the axis that they count along."""
    data = node.tensor(0)
    axis = node.attributes.get("axis", 0) % data.ty.ndim
    return data, checked_indices(node, node.tensor(1), [shape_of(data)[axis]]), axis


def _expect_within(data: Any, indices: Any, axis: int) -> None:
    for number, sizes in enumerate(zip(shape_of(indices), shape_of(data), strict=True)):
        if number != axis and all(isinstance(n, int) for n in sizes) and sizes[0] > sizes[1]:
            raise ValueError(f"its indices are larger than its data on axis {number}")


def _reduction(node: Node) -> str:
    return node.text("reduction", "none").replace("none", "update")


@converts("Gather")
def _gather(node: Node) -> Any:
    if isinstance(node.inputs[0], relax.ShapeExpr) and is_constant(node.inputs[1]):
        checked_indices(node, node.inputs[1], [len(node.inputs[0])])
        return node.by_tvm()
    data, indices, axis = _along_axis(node)
    sizes = shape_of(data)
    end = axis + indices.ty.ndim

    def element(at: list[Any], source: Any, chosen: Any) -> Any:
        return source(*at[:axis], chosen(*at[axis:end]), *at[end:])

    shape = [*sizes[:axis], *shape_of(indices), *sizes[axis + 1 :]]
    return node.compute("take", shape, element, data, indices)


@converts("GatherElements")
def _gather_elements(node: Node) -> Any:
    data, indices, axis = _along_axis(node)
    _expect_within(data, indices, axis)
    return op.gather_elements(data, indices, axis)


@converts("ScatterElements")
def _scatter_elements(node: Node) -> Any:
    data, indices, axis = _along_axis(node)
    _expect_within(data, indices, axis)
    sizes = shape_of(indices)
    updates = node.inputs[2]
    if tvm_ffi.structural_equal(sizes, shape_of(data)) or len(sizes) == 1:
        return op.scatter_elements(data, indices, updates, axis, _reduction(node))

    # TVM's kernel strides through smaller indices wrongly, so each place is spelt out.
    def coordinate(at: list[Any], given: Any) -> Any:
        *place, wanted = at
        value = given(*place)
        for number, own in enumerate(place):
            if number != axis:
                value = tirx.Select(wanted == number, own.astype("int64"), value)
        return value

    places = node.compute("places", [*sizes, len(sizes)], coordinate, indices)
    return op.scatter_nd(data, places, updates, _reduction(node))


@converts("GatherND")
def _gather_nd(node: Node) -> Any:
    data, indices = node.tensor(0), node.tensor(1)
    batch = node.attributes.get("batch_dims", 0)
    *places, depth = shape_of(indices)
    sizes = shape_of(data)
    if not tvm_ffi.structural_equal(places[:batch], sizes[:batch]):
        raise ValueError("the batch sizes of its data and its indices differ")
    indices = checked_indices(node, indices, sizes[batch : batch + depth])

    def element(at: list[Any], source: Any, chosen: Any) -> Any:
        place, rest = at[: len(places)], at[len(places) :]
        return source(*place[:batch], *(chosen(*place, axis) for axis in range(depth)), *rest)

    return node.compute("gather_nd", [*places, *sizes[batch + depth :]], element, data, indices)


@converts("ScatterND")
def _scatter_nd(node: Node) -> Any:
    data, indices, updates = node.inputs
    indices = checked_indices(node, indices, shape_of(data)[: shape_of(indices)[-1]])
    return op.scatter_nd(data, indices, updates, _reduction(node))


@converts("Compress")
def _compress(node: Node) -> Any:
    data, condition = node.inputs
    axis = node.attributes.get("axis")
    size = math.prod(shape_of(data)) if axis is None else shape_of(data)[axis]
    chosen = op.nonzero(op.strided_slice(condition, [0], [0], [size]))
    count = tirx.Var("_count", "int64")
    chosen = node.builder.match_cast(chosen, relax.TensorType([1, count], "int64"))
    source = op.reshape(data, [-1]) if axis is None else data
    return op.take(source, op.reshape(chosen, [count]), axis or 0, mode="clip")


@converts("Unique")
def _unique(node: Node) -> Any:
    if "axis" in node.attributes:
        return node.by_tvm()
    return node.by_tvm(node.emit(op.reshape(node.inputs[0], [-1])))


@converts("OneHot")
def _one_hot(node: Node) -> Any:
    indices, values = node.inputs[0], node.inputs[2]
    depth = int(np.asarray(node.constant(1)).item())
    sizes = shape_of(indices)
    axis = node.attributes.get("axis", -1) % (len(sizes) + 1)

    def element(at: list[Any], given: Any, choices: Any) -> Any:
        index = given(*at[:axis], *at[axis + 1 :]).astype("int64")
        hot = tirx.any(index == at[axis], index + depth == at[axis])
        return tirx.Select(hot, choices[1], choices[0])

    return node.compute("one_hot", [*sizes[:axis], depth, *sizes[axis:]], element, indices, values)


@converts("MaxUnpool")
def _max_unpool(node: Node) -> Any:
    data, indices = node.inputs[:2]
    batch, channels, *image = shape_of(data)
    window = node.attributes["kernel_shape"]
    strides = node.attributes.get("strides", [1] * len(image))
    pads = node.attributes.get("pads", [0] * 2 * len(image))
    shape = [batch, channels]
    for axis, size in enumerate(image):
        shape.append((size - 1) * strides[axis] + window[axis] - sum(pads[axis :: len(image)]))
    if (given := node.constant(2)) is not None:
        shape = given.tolist()
    places = checked_indices(node, indices, [math.prod(shape)], wrap=False)
    flat = op.scatter_elements(
        op.zeros([math.prod(shape)], dtype_of(data)),
        op.reshape(places, [-1]),
        op.reshape(data, [-1]),
    )
    return op.reshape(flat, shape)


@converts("com.microsoft.EmbedLayerNormalization")
def _embed(node: Node) -> Any:
    operands = node.inputs[:9]
    # Each pair has the operand numbers of some indices, and of the table that they index.
    words = (0, 2)
    segments = (1, 4)
    positions = (8, 3)
    _, length = shape_of(operands[0])
    if operands[8] is None:
        operands[8] = constant(np.arange(length)[None])
    for indices, table in (words, segments, positions):
        if operands[indices] is not None:
            rows = shape_of(operands[table])[:1]
            operands[indices] = checked_indices(node, operands[indices], rows, wrap=False)
    normalized, lengths = node.by_tvm(*operands).fields
    return relax.Tuple([normalized, op.astype(lengths, "int32")])
