"""Derives the models that a low-precision library's error is measured from, and held to."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper, inliner, numpy_helper

from autosched.graph.onnx import walk
from autosched.workloads.tensor import BFLOAT16, LARGEST_FLOAT16, DType

# Each may run in BF16 or FP16, with so many of its first inputs rounded.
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


def rounded_to(model: onnx.ModelProto, dtype: DType) -> onnx.ModelProto:
    """Returns the model with the tensors of products and pools rounded, for all readers.

    A value past FP16's range stays as it is, so that an overflow in the library counts as an error.
    """
    model = inliner.inline_local_functions(model) if model.functions else model
    not_float = non_floats(model)
    through = _through_bfloat16 if dtype == BFLOAT16 else _through_float16
    numbers = itertools.count()

    def rounded(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
        waiting = {
            name
            for factors, result in rounding_nodes(graph, not_float)
            for name in (*factors, result)
        }
        renamed: dict[str, str] = {}
        nodes = []
        for node in walk.in_order(graph):
            for name in waiting.intersection(node.input):
                waiting.remove(name)
                renamed[name] = f"{name}.rounded.{next(numbers)}"
                nodes += through(name, renamed[name])
            node.input[:] = [renamed.get(name, name) for name in node.input]
            nodes.append(node)
        return nodes

    return _rewritten(model, rounded)


def non_floats(model: onnx.ModelProto) -> set[str]:
    """Returns the names of the tensors that are known not to be float32."""
    typed = onnx.shape_inference.infer_shapes(model)
    return {
        entry.name
        for graph in walk.all_graphs(typed.graph)
        for entry in (*graph.input, *graph.value_info, *graph.output)
        if entry.type.tensor_type.elem_type not in (TensorProto.UNDEFINED, TensorProto.FLOAT)
    }


def rounding_nodes(graph: onnx.GraphProto, not_float: set[str]) -> Iterator[tuple[list[str], str]]:
    """Yields the factors and the result of each product and pool of floats."""
    for node in walk.in_order(graph):
        if count := _ROUNDED_INPUTS.get(node.op_type):
            factors = list(filter(None, node.input[:count]))
            if not_float.isdisjoint([*factors, node.output[0]]):
                yield factors, node.output[0]


def _through_bfloat16(source: str, result: str) -> list[onnx.NodeProto]:
    return _cast_there_and_back(source, result, TensorProto.BFLOAT16)


def _through_float16(source: str, result: str) -> list[onnx.NodeProto]:
    cast, largest, size, is_past = (f"{result}.{x}" for x in ("cast", "largest", "size", "is_past"))
    return [
        *_cast_there_and_back(source, cast, TensorProto.FLOAT16),
        _constant(largest, LARGEST_FLOAT16),
        helper.make_node("Abs", [source], [size]),
        helper.make_node("Greater", [size, largest], [is_past]),
        helper.make_node("Where", [is_past, source, cast], [result]),
    ]


def _cast_there_and_back(source: str, result: str, narrow_type: int) -> list[onnx.NodeProto]:
    narrow = f"{result}.narrow"
    return [
        helper.make_node("Cast", [source], [narrow], to=narrow_type),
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
