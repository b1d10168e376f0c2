"""Converts the operators that only move values, and that TVM's importer lacks."""

from typing import Any

from tvm import tirx
from tvm.relax import op

from autosched.graph.onnx.converters.node import Node, converts, shape_of


@converts("SpaceToDepth")
def _space_to_depth(node: Node) -> Any:
    x = node.inputs[0]
    batch, channels, height, width = shape_of(x)
    block = node.attributes["blocksize"]
    rows, columns = height // block, width // block
    blocks = op.reshape(x, [batch, channels, rows, block, columns, block])
    order = [0, 1, 3, 5, 2, 4] if node.text("mode", "DCR") == "CRD" else [0, 3, 5, 1, 2, 4]
    return op.reshape(op.permute_dims(blocks, order), [batch, channels * block**2, rows, columns])


@converts("ReverseSequence")
def _reverse_sequences(node: Node) -> Any:
    x, lengths = node.inputs[0], node.tensor(1)
    batch_axis = node.attributes.get("batch_axis", 1)
    time_axis = node.attributes.get("time_axis", 0)

    def fits(at: list[Any], given: Any, steps: Any) -> Any:
        return tirx.all(given(*at) >= 0, given(*at) <= steps)

    def element(at: list[Any], source: Any, given: Any) -> Any:
        length = tirx.min(given[at[batch_axis]], source.shape[time_axis])
        at[time_axis] = tirx.Select(
            at[time_axis] < length, length - 1 - at[time_axis], at[time_axis]
        )
        return source(*at)

    node.require("a sequence's length is out of range", fits, lengths, shape_of(x)[time_axis])
    return node.compute("reverse_sequence", shape_of(x), element, x, lengths)


@converts("TensorScatter")
def _update_cache(node: Node) -> Any:
    """Returns the cache with each sequence's update, which begins at its own position."""
    cache, update = node.inputs[0], node.inputs[1]
    axis = node.attributes.get("axis", -2) % cache.ty.ndim
    wraps = node.text("mode", "linear") == "circular"
    starts = [] if node.inputs[2] is None else [node.tensor(2)]

    def fits(at: list[Any], given: Any, room: Any) -> Any:
        return given(*at) >= 0 if wraps else tirx.all(given(*at) >= 0, given(*at) <= room)

    def element(at: list[Any], old: Any, new: Any, given: Any = None) -> Any:
        place = at[axis] if given is None else at[axis] - given[at[0]]
        if wraps:
            place = tirx.floormod(place, old.shape[axis])
        is_new = tirx.all(place >= 0, place < new.shape[axis])
        return tirx.if_then_else(is_new, new(*at[:axis], place, *at[axis + 1 :]), old(*at))

    if starts:
        room = shape_of(cache)[axis] - shape_of(update)[axis]
        node.require("a write index is out of range", fits, *starts, room)
    return node.compute("tensor_scatter", shape_of(cache), element, cache, update, *starts)
