"""Derives the models that an INT8 or BF16 library's error is measured from, and held to."""

import itertools
from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto, helper, inliner, numpy_helper

from autosched.graph.onnx import walk

# Each may run in BF16, with so many of its first inputs rounded.
_ROUNDED_INPUTS = {
    **dict.fromkeys(["Conv", "Gemm", "MatMul", "Einsum", "Attention"], 2),
    **dict.fromkeys(["MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"], 1),
    "LSTM": 3,
}


def without_rounding(qdq: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a model in QDQ form with its activations left in float.

    They are still clipped to the range of their bytes, which quantizers use in the place of a Relu.
    """
    varying = walk.input_sources(qdq.graph)
    makers = {node.output[0]: node for node in walk.all_nodes(qdq.graph)}
    constants = walk.constants(qdq.graph)

    def unrounded(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        maker = makers.get(node.input[0]) if node.op_type == "DequantizeLinear" else None
        if not maker or maker.input[0] not in varying:
            return [node]
        if maker.op_type == "DynamicQuantizeLinear" and node.input[1:] == maker.output[1:]:
            return [helper.make_node("Identity", maker.input[:1], node.output)]
        if maker.op_type != "QuantizeLinear":
            return [node]
        bounds = _bounds(maker, constants)
        if bounds is None or bounds != _bounds(node, constants):
            return [node]
        low, high, floored = (f"{node.output[0]}.{part}" for part in ("low", "high", "floored"))
        return [
            _constant(low, bounds[0]),
            _constant(high, bounds[1]),
            helper.make_node("Max", [maker.input[0], low], [floored]),
            helper.make_node("Min", [floored, high], node.output),
        ]

    return _rewritten(qdq, lambda graph: [new for node in graph.node for new in unrounded(node)])


def _bounds(
    conversion: onnx.NodeProto, constants: dict[str, TensorProto]
) -> tuple[float, float] | None:
    """Returns what the least and the greatest integer stand for, if one constant scale says so."""
    names = list(filter(None, conversion.input[1:]))
    is_typed = any(attribute.name == "output_dtype" for attribute in conversion.attribute)
    if not constants.keys() >= set(names) or (is_typed and len(names) == 1):
        return None
    scale, zero, *_ = *(numpy_helper.to_array(constants[name]) for name in names), np.uint8(0)
    if scale.size > 1 or zero.dtype.kind not in "iu":
        return None
    limits = np.iinfo(zero.dtype)
    low, high = sorted((code - zero.item()) * scale.item() for code in (limits.min, limits.max))
    return low, high


def _constant(name: str, number: float) -> onnx.NodeProto:
    value = numpy_helper.from_array(np.array(number, np.float32))
    return helper.make_node("Constant", [], [name], value=value)


def rounded_to_bfloat16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the model with the tensors of products and pools rounded to BF16, for all readers."""
    model = inliner.inline_local_functions(model) if model.functions else model
    typed = onnx.shape_inference.infer_shapes(model)
    not_float = {
        entry.name
        for graph in walk.all_graphs(typed.graph)
        for entry in (*graph.input, *graph.value_info, *graph.output)
        if entry.type.tensor_type.elem_type not in (TensorProto.UNDEFINED, TensorProto.FLOAT)
    }

    numbers = itertools.count()

    def rounded(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
        waiting = set[str]()
        for node in graph.node:
            if count := _ROUNDED_INPUTS.get(node.op_type):
                names = {*node.input[:count], node.output[0]} - {""}
                if not_float.isdisjoint(names):
                    waiting |= names
        renamed: dict[str, str] = {}
        nodes = []
        for node in walk.in_order(graph):
            for name in waiting.intersection(node.input):
                waiting.remove(name)
                renamed[name] = f"{name}.rounded.{next(numbers)}"
                nodes += _through_bfloat16(name, renamed[name])
            node.input[:] = [renamed.get(name, name) for name in node.input]
            nodes.append(node)
        return nodes

    return _rewritten(model, rounded)


def _through_bfloat16(source: str, result: str) -> list[onnx.NodeProto]:
    narrow = f"{result}.bf16"
    return [
        helper.make_node("Cast", [source], [narrow], to=TensorProto.BFLOAT16),
        helper.make_node("Cast", [narrow], [result], to=TensorProto.FLOAT),
    ]


def _rewritten(
    model: onnx.ModelProto, nodes_for: Callable[[onnx.GraphProto], list[onnx.NodeProto]]
) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    # A graph is copied when the one around it is rewritten, so the innermost go first.
    for graph in reversed(list(walk.all_graphs(copy.graph))):
        nodes = nodes_for(graph)
        graph.ClearField("node")
        graph.node.extend(nodes)
    return copy
