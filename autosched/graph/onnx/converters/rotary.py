"""Converts RotaryEmbedding into elementwise work on the two halves of each head."""

from typing import Any

from tvm.relax import op

from autosched.graph.onnx.converters.indexing import checked_indices
from autosched.graph.onnx.converters.node import Node, constant, converts, is_constant, shape_of


@converts("RotaryEmbedding")
def _rotate(node: Node) -> Any:
    x = node.inputs[0]
    cosines, sines = _angles(node)
    tokens = shape_of(cosines)[:2]
    if x.ty.ndim == 3:
        batch, length, width = shape_of(x)
        heads = node.attributes["num_heads"]
        x = node.emit(op.reshape(x, [batch, length, heads, width // heads]))
        tokens.insert(2, 1)
    else:
        tokens.insert(1, 1)
    *rows, depth = shape_of(x)
    rotated = node.attributes.get("rotary_embedding_dim") or depth
    half = rotated // 2
    if shape_of(cosines)[-1] != half:
        raise ValueError(f"its caches must have {half} angles for each position")
    cosines, sines = (node.emit(op.reshape(table, [*tokens, half])) for table in (cosines, sines))

    is_interleaved = node.attributes.get("interleaved")
    if is_interleaved:
        real, imaginary = (_columns(node, x, start, rotated, step=2) for start in (0, 1))
    else:
        real, imaginary = (_columns(node, x, start, start + half) for start in (0, half))
    parts = [
        op.subtract(op.multiply(real, cosines), op.multiply(imaginary, sines)),
        op.add(op.multiply(real, sines), op.multiply(imaginary, cosines)),
    ]
    if is_interleaved:
        pairs = op.concat([op.expand_dims(part, -1) for part in parts], axis=-1)
        parts = [op.reshape(pairs, [*rows, rotated])]
    if rotated < depth:
        parts.append(_columns(node, x, rotated, depth))
    return op.reshape(op.concat(parts, axis=-1), shape_of(node.inputs[0]))


def _angles(node: Node) -> list[Any]:
    """Returns the cosines and the sines for each token of each sequence."""
    _, *tables, positions = [node.inputs[number] for number in range(4)]
    if positions is None:
        return tables
    rows = checked_indices(node, positions, shape_of(tables[0])[:1], wrap=False)
    if all(map(is_constant, [rows, *tables])):
        return [constant(table.value.numpy()[rows.value.numpy()]) for table in tables]
    return [node.emit(op.take(table, rows, axis=0, mode="clip")) for table in tables]


def _columns(node: Node, x: Any, start: int, end: int, step: int = 1) -> Any:
    return node.emit(op.strided_slice(x, [x.ty.ndim - 1], [start], [end], [step]))
