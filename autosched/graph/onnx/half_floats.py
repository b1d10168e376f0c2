"""Widens a model that was saved in FP16 or BF16 to float32, which changes none of its weights."""

import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from autosched.graph.onnx.walk import all_graphs, all_nodes

HALF_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "stash_type")

_log = logging.getLogger(__name__)


def widen_half_floats(path: Path, graph: onnx.GraphProto) -> None:
    """Changes the graph in place, if its inputs or its weights have 16 bits.

    FP16 inputs and outputs keep their type. NumPy has no BF16, so those become float32.
    """
    tensors = [tensor for inner in all_graphs(graph) for tensor in inner.initializer]
    tensors += [a.t for node in all_nodes(graph) for a in node.attribute if a.HasField("t")]
    halves = [tensor for tensor in tensors if tensor.data_type in HALF_FLOATS]
    if not any(tensor.dims[1:] for tensor in halves) and not _of_types(graph.input, *HALF_FLOATS):
        return
    if changed := _of_types([*graph.input, *graph.output], TensorProto.BFLOAT16):
        names = ", ".join(repr(entry.name) for entry in changed)
        _log.warning("%s: %s will be float32, and not BF16", path, names)
    inputs, outputs = (_of_types(side, TensorProto.FLOAT16) for side in (graph.input, graph.output))
    for tensor in halves:
        widened = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(widened, tensor.name))
    for node in all_nodes(graph):
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i in HALF_FLOATS:
                attribute.i = TensorProto.FLOAT
    for inner in all_graphs(graph):
        del inner.value_info[:]
        for entry in _of_types([*inner.input, *inner.output], *HALF_FLOATS):
            entry.type.tensor_type.elem_type = TensorProto.FLOAT
    _cast_at_the_ends(graph, inputs, outputs)


def _of_types(entries: Iterable[onnx.ValueInfoProto], *types: int) -> list[onnx.ValueInfoProto]:
    return [entry for entry in entries if entry.type.tensor_type.elem_type in types]


def _cast_at_the_ends(
    graph: onnx.GraphProto, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]
) -> None:
    """Makes these inputs and outputs of a float32 graph FP16."""
    taken = {name for node in all_nodes(graph) for name in (*node.input, *node.output)}
    suffix = ".float32"
    while any(name.endswith(suffix) for name in taken):  # `quantize` writes such names.
        suffix += "_"
    wide = {entry.name: entry.name + suffix for entry in (*inputs, *outputs)}
    for inner in all_graphs(graph):
        for node in inner.node:
            node.input[:] = [wide.get(name, name) for name in node.input]
            node.output[:] = [wide.get(name, name) for name in node.output]
        for named in (*inner.initializer, *(() if inner is graph else inner.output)):
            named.name = wide.get(named.name, named.name)
    given = {entry.name for entry in inputs}
    for name, inside in wide.items():
        if name in given:
            graph.node.insert(0, helper.make_node("Cast", [name], [inside], to=TensorProto.FLOAT))
        else:
            graph.node.append(helper.make_node("Cast", [inside], [name], to=TensorProto.FLOAT16))
    for entry in (*inputs, *outputs):
        entry.type.tensor_type.elem_type = TensorProto.FLOAT16
