"""Walks and cuts an ONNX graph, with the branches of its If nodes."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper

from autosched.graph.onnx.dimensions import input_shapes


def input_types(model: onnx.ModelProto) -> dict[str, tuple[tuple[Any, ...], np.dtype]]:
    """Returns the shape and dtype of each input. An axis with a range has a `Size`."""
    shapes = input_shapes(model)
    types = {}
    for entry in model.graph.input:
        dtype = helper.tensor_dtype_to_np_dtype(entry.type.tensor_type.elem_type)
        types[entry.name] = shapes[entry.name], dtype
    return types


def subgraphs(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    return {entry.name: entry.g for entry in node.attribute if entry.HasField("g")}


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node).values():
            yield from all_graphs(inner)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yields every node after those that it reads from."""
    for node in in_order(graph):
        for inner in subgraphs(node).values():
            yield from all_nodes(inner)
        yield node


def reads(node: onnx.NodeProto) -> set[str]:
    """Returns the names of the tensors that a node or its branches read."""
    names = set(node.input)
    for inner in subgraphs(node).values():
        names.update(entry.name for entry in inner.output)
        names.update(*map(reads, inner.node))
    return names - {""}


def input_sources(graph: onnx.GraphProto) -> dict[str, set[str]]:
    """Returns the inputs whose values reach each tensor. Constants and shapes are left out."""
    sources = {entry.name: {entry.name} for entry in graph.input}
    for node in all_nodes(graph):
        reaching = {source for name in reads(node) for source in sources.get(name, ())}
        if reaching and node.op_type not in ("Shape", "Size"):
            sources |= dict.fromkeys(filter(None, node.output), reaching)
    return sources


def constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    found = {tensor.name: tensor for inner in all_graphs(graph) for tensor in inner.initializer}
    for node in all_nodes(graph):
        if node.op_type == "Constant":
            value = helper.get_attribute_value(node.attribute[0])
            if isinstance(value, int | float):
                value = onnx.numpy_helper.from_array(np.array(value))
            if isinstance(value, onnx.TensorProto):
                found[node.output[0]] = value
    return found


def untyped(names: Iterable[str]) -> list[onnx.ValueInfoProto]:
    """Returns graph outputs whose types ONNX Runtime works out."""
    return [onnx.ValueInfoProto(name=name) for name in names]


def with_graph(model: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    changed = helper.make_model(
        graph,
        ir_version=model.ir_version,
        opset_imports=model.opset_import,
        functions=model.functions,
    )
    changed.metadata_props.extend(model.metadata_props)  # The ranges of sizes are among them.
    return changed


def in_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Returns the nodes with each after those that it reads from, as not every exporter does."""
    makers = {name: node for node in graph.node for name in node.output if name}
    ordered = []
    waiting = list(graph.node)
    while waiting:
        still_waiting = []
        for node in waiting:
            if reads(node) & makers.keys():
                still_waiting.append(node)
                continue
            ordered.append(node)
            for name in node.output:
                makers.pop(name, None)
        if len(still_waiting) == len(waiting):  # A cycle, which the importer refuses.
            return ordered + waiting
        waiting = still_waiting
    return ordered
