"""Writes ONNX's Attention as the products and the softmax that the plan fuses into one kernel."""

import math
from functools import reduce
from typing import Any

import numpy as np
from tvm import relax, tirx
from tvm.relax import op

from autosched.graph.onnx.converters.node import (
    Node,
    constant,
    converts,
    describe,
    dtype_of,
    is_constant,
    is_same_size,
    like,
    shape_of,
)
from autosched.graph.onnx.converters.shapes import viewed

_MASK, _PAST_KEYS, _PAST_VALUES, _LENGTHS = 3, 4, 5, 6  # The numbers of the optional inputs.


@converts("Attention")
def _attention(node: Node) -> Any:
    queries = _by_head(node, node.inputs[0], "q_num_heads")
    keys = _cached(node, node.inputs[_PAST_KEYS], _by_head(node, node.inputs[1], "kv_num_heads"))
    values = _by_head(node, node.inputs[2], "kv_num_heads")
    values = _cached(node, node.inputs[_PAST_VALUES], values)
    batch, heads, length, depth = shape_of(queries)

    transposed = op.permute_dims(_repeated(node, keys, heads), [0, 1, 3, 2])
    scale = node.attributes.get("scale") or 1 / math.sqrt(depth)
    scores = node.emit(op.multiply(op.matmul(queries, transposed), like(scale, queries)))
    capped = _capped(node, scores)
    mask = _mask(node, shape_of(scores))
    masked = capped if mask is None else node.emit(op.add(capped, mask))
    weights = node.emit(op.nn.softmax(masked, axis=-1))
    if _may_hide_a_whole_row(node, mask):
        weights = node.emit(op.where(op.isnan(weights), like(0, weights), weights))
    result = node.emit(op.matmul(weights, _repeated(node, values, heads)))
    if node.inputs[0].ty.ndim == 3:
        width = heads * shape_of(values)[3]
        result = op.reshape(op.permute_dims(result, [0, 2, 1, 3]), [batch, length, width])
    shown = (scores, capped, masked, weights)[node.attributes.get("qk_matmul_output_mode", 0)]
    return relax.Tuple([result, keys, values, shown])


def _by_head(node: Node, x: Any, attribute: str) -> Any:
    """Returns the tensor with the axes batch, head, position and depth."""
    if x.ty.ndim == 4:
        return x
    batch, length, width = shape_of(x)
    heads = node.attributes[attribute]
    split = op.reshape(x, [batch, length, heads, width // heads])
    return node.emit(op.permute_dims(split, [0, 2, 1, 3]))


def _cached(node: Node, past: Any, x: Any) -> Any:
    if past is None or is_same_size(shape_of(past)[2], 0):
        return x
    return node.emit(op.concat([past, x], axis=2))


def _repeated(node: Node, x: Any, heads: int) -> Any:
    """Returns keys or values with a head for each head of the queries."""
    batch, groups, length, depth = shape_of(x)
    if groups == heads:
        return x
    single = op.reshape(x, [batch, groups, 1, length, depth])
    spread = op.broadcast_to(single, [batch, groups, heads // groups, length, depth])
    return node.emit(op.reshape(spread, [batch, heads, length, depth]))


def _capped(node: Node, scores: Any) -> Any:
    cap = node.attributes.get("softcap", 0)
    if cap <= 0:
        return scores
    squashed = op.tanh(op.multiply(scores, like(1 / cap, scores)))
    return node.emit(op.multiply(squashed, like(cap, scores)))


def _mask(node: Node, shape: list[Any]) -> Any:
    """Returns all that is added to the scores as one tensor, or None if nothing is."""
    parts = [_given_mask(node, shape), _position_mask(node, *shape[2:])]
    parts = [part for part in parts if part is not None]
    if not parts:
        return None
    if all(map(is_constant, parts)):
        return constant(sum(part.value.numpy() for part in parts))
    return reduce(lambda left, right: node.emit(op.add(left, right)), parts)


def _given_mask(node: Node, shape: list[Any]) -> Any:
    """Returns the mask input as floats. It hides the keys past its end."""
    mask = node.inputs[_MASK]
    if mask is None:
        return None
    dtype = dtype_of(node.inputs[0])
    *rows, width = shape_of(mask)
    keys = shape[-1]
    if node.symbols:
        mask = _fitted(node, mask, shape)
        rows = shape_of(mask)[:-1]
    if is_constant(mask) and isinstance(keys, int):
        given = mask.value.numpy()
        padded = np.full([*rows, keys], -np.inf, dtype)
        padded[..., :width] = np.where(given, 0, -np.inf) if given.dtype == bool else given
        return constant(padded)
    is_whole = is_same_size(width, keys)
    if is_whole and dtype_of(mask) == dtype:
        return mask

    def element(at: list[Any], given: Any) -> Any:
        is_boolean = dtype_of(mask) == "bool"
        value = _bias(given(*at), dtype) if is_boolean else given(*at).astype(dtype)
        if is_whole:
            return value
        return tirx.if_then_else(at[-1] < given.shape[-1], value, tirx.const(-math.inf, dtype))

    return node.compute("mask", [*rows, keys], element, mask)


def _fitted(node: Node, mask: Any, shape: list[Any]) -> Any:
    """Returns the mask in the sizes of the scores, and requires that a run's sizes fit them."""
    *rows, width = node.symbols.shape(mask)
    *wanted, keys = map(node.symbols.size, shape)
    node.require_at_least(keys, width, "its mask is longer than its keys")
    for axis in range(-len(rows), 0):
        if rows[axis] != 1:
            message = f"{describe(node.proto)}: its mask does not fit its scores"
            node.symbols.require_equal(rows[axis], wanted[axis], message)
            rows[axis] = wanted[axis]
    if [*rows, width] == node.symbols.shape(mask):
        return mask
    return node.emit(viewed(mask, node.symbols.expressions([*rows, width])))


def _position_mask(node: Node, queries: Any, keys: Any) -> Any:
    """Returns the mask of causality, the sliding window and the padding, if there is any."""
    left, right = _window(node)
    lengths = node.inputs[_LENGTHS]
    has_window = max(left, right) >= 0
    if not has_window and lengths is None:
        return None
    dtype = dtype_of(node.inputs[0])
    past = 0 if node.inputs[_PAST_KEYS] is None else shape_of(node.inputs[_PAST_KEYS])[2]
    shape = [queries if has_window else 1, keys]
    if lengths is not None:
        shape = [*shape_of(lengths), 1, *shape]

    def conditions(at: Any, past: Any, queries: Any, lengths: Any = None) -> list[Any]:
        """Returns what must hold for a query to see a key, for NumPy's indices or for TVM's."""
        *_, query, key = at
        found = []
        if lengths is not None:
            found.append(key < lengths[at[0]])
            past = lengths[at[0]] - queries
        if left >= 0:
            found.append(key >= query + past - left)
        if right >= 0:
            found.append(key <= query + past + right)
        return found

    tensors = [] if lengths is None else [lengths]
    if all(isinstance(size, int) for size in (*shape, past, queries)) and all(
        map(is_constant, tensors)
    ):
        arrays = [tensor.value.numpy() for tensor in tensors]
        indices = np.indices(shape, sparse=True)
        seen = reduce(np.logical_and, conditions(indices, past, queries, *arrays))
        return constant(np.where(seen, 0, -np.inf).astype(dtype))

    def element(*arguments: Any) -> Any:
        return _bias(tirx.all(*conditions(*arguments)), dtype)

    return node.compute("mask", shape, element, past, queries, *tensors)


def _window(node: Node) -> tuple[int, int]:
    """Returns how far a query sees to its left and to its right. A negative size has no bound."""
    left = node.attributes.get("left_window_size", -1)
    right = 0 if node.attributes.get("is_causal") else node.attributes.get("right_window_size", -1)
    return left, right


def _may_hide_a_whole_row(node: Node, mask: Any) -> bool:
    if is_constant(mask):
        return bool(np.isneginf(mask.value.numpy()).all(axis=-1).any())
    left, _ = _window(node)
    return left >= 0 or any(node.inputs[number] is not None for number in (_MASK, _LENGTHS))


def _bias(is_seen: Any, dtype: str) -> Any:
    return tirx.Select(is_seen, tirx.const(0, dtype), tirx.const(-math.inf, dtype))
