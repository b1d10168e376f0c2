"""Turns matrix products into kernels, with NumPy's broadcasting."""

import math

from autosched.graph.builder import GraphBuilder, broadcast_shape
from autosched.graph.nodes import Value
from autosched.workloads.matmul import BatchMatmul, Dense
from autosched.workloads.ranges import is_fixed
from autosched.workloads.tensor import Shape

# A product's kernel adds its terms in float32, so its error grows with the depth. One that is
# deeper than any ordinary layer is cut into parts, which a reduction adds up.
_MOST_DEPTH = 2**16
_PART_DEPTH = 512


def matmul(graph: GraphBuilder, left: Value, right: Value, shape: Shape) -> Value:
    if len(right.shape) == 1:
        right = graph.reshape(right, (right.size, 1))
    depth, columns = right.shape[-2:]
    if is_fixed(depth) and depth > _MOST_DEPTH:
        return _in_parts(graph, left, right, shape)
    if right.size == depth * columns:
        kind = BatchMatmul if right.constant is None else Dense
        product = kind(batch=1, rows=left.size // depth, depth=depth, columns=columns)
        weights = graph.reshape(right, (depth, columns))
        return graph.kernel(product, shape, data=left, weights=weights)
    rows = left.shape[-2] if len(left.shape) > 1 else 1
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    return graph.kernel(
        BatchMatmul(math.prod(batch), rows, depth, columns),
        shape,
        data=graph.broadcast(left, (*batch, rows, depth)),
        weights=graph.broadcast(right, (*batch, depth, columns)),
    )


def _in_parts(graph: GraphBuilder, left: Value, right: Value, shape: Shape) -> Value:
    if len(left.shape) == 1:
        left = graph.reshape(left, (1, left.size))
    *left_batch, rows, depth = left.shape
    *right_batch, _, columns = right.shape
    parts, rest = divmod(depth, _PART_DEPTH)

    def cut(terms: range) -> tuple[Value, Value]:
        return (
            graph.slice(left, {len(left_batch) + 1: terms}),
            graph.slice(right, {len(right_batch): terms}),
        )

    # The parts become one more batch axis, just before the rows.
    data, weights = cut(range(depth - rest))
    data = graph.reshape(data, (*left_batch, rows, parts, _PART_DEPTH))
    axis = len(left_batch)
    data = graph.transpose(data, [*range(axis), axis + 1, axis, axis + 2])
    weights = graph.reshape(weights, (*right_batch, parts, _PART_DEPTH, columns))
    batch = broadcast_shape(tuple(left_batch), tuple(right_batch))
    products = matmul(graph, data, weights, (*batch, parts, rows, columns))
    total = graph.reshape(graph.reduce("sum", products, [-3]), shape)
    if not rest:
        return total
    data, weights = cut(range(depth - rest, depth))
    return graph.apply("add", total, matmul(graph, data, weights, shape))
