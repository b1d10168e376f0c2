"""Rewrites recurrent layers whose batch comes first, which ONNX Runtime cannot load."""

import onnx
from onnx import helper

from autosched.graph.onnx.walk import all_graphs, all_nodes

_SWAPPED = [1, 0, 2]
# Each has the transposes that bring an input to time-major order, or an output back from it.
_INPUT_ORDERS = {0: _SWAPPED, 5: _SWAPPED, 6: _SWAPPED}
_OUTPUT_ORDERS = {0: [2, 0, 1, 3], 1: _SWAPPED, 2: _SWAPPED}


def put_time_first(graph: onnx.GraphProto) -> None:
    """Changes each layer with `layout=1`, in place, into a usual one between transposes."""
    taken = {name for node in all_nodes(graph) for name in (*node.input, *node.output)}
    for inner in list(all_graphs(graph)):
        for place in reversed(range(len(inner.node))):
            node = inner.node[place]
            layout = next((each for each in node.attribute if each.name == "layout"), None)
            if node.op_type in ("GRU", "LSTM", "RNN") and layout and layout.i:
                layout.i = 0
                before, after = _transposes(node, taken)
                for transpose in after:
                    inner.node.insert(place + 1, transpose)
                for transpose in before:
                    inner.node.insert(place, transpose)


def _transposes(
    node: onnx.NodeProto, taken: set[str]
) -> tuple[list[onnx.NodeProto], list[onnx.NodeProto]]:
    """Renames the node's tensors, and returns the nodes to go before it and after it."""

    def renamed(name: str) -> str:
        while name in taken:
            name += ".time_major"
        taken.add(name)
        return name

    before, after = [], []
    for number, name in enumerate(node.input):
        if name and (order := _INPUT_ORDERS.get(number)):
            node.input[number] = renamed(name)
            before.append(helper.make_node("Transpose", [name], [node.input[number]], perm=order))
    for number, name in enumerate(node.output):
        if name and (order := _OUTPUT_ORDERS.get(number)):
            node.output[number] = renamed(name)
            after.append(helper.make_node("Transpose", [node.output[number]], [name], perm=order))
    return before, after
