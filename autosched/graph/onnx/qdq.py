"""Rewrites each quantized operator as the float one that it means, between conversions.

That is ONNX's QDQ form, in which the graph's passes find the work that can be done on bytes.
"""

from collections.abc import Callable, Sequence
from itertools import count

import onnx
from onnx import TensorProto, helper

from autosched.graph.onnx import walk
from autosched.graph.onnx.file import opset_of
from autosched.graph.onnx.forms import operator_of
from autosched.graph.onnx.qdq_writer import MICROSOFT, PER_AXIS_OPSET, QdqWriter, attributes_of

_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_MOST_INPUTS = 9
_ONE_AXIS_SOFTMAX_OPSET = 13  # Before it, Softmax also sums over every later axis.
# Each has so many inputs of three tensors, and then the output's scale and zero point.
_INPUT_COUNTS = {
    "Add": 2,
    "Mul": 2,
    "AveragePool": 1,
    "GlobalAveragePool": 1,
    "LeakyRelu": 1,
    "Sigmoid": 1,
}


def is_quantized(model: onnx.ModelProto) -> bool:
    """Tells whether the model rounds any activations to integers, and computes on from those."""
    graph = as_qdq(model).graph
    varying = walk.input_sources(graph)
    used = {node.op_type for node in walk.all_nodes(graph) if varying.keys() & set(node.output)}
    return "DequantizeLinear" in used and not used.isdisjoint(_QUANTIZERS)


def has_quantized_weights(model: onnx.ModelProto) -> bool:
    constants = walk.constants(model.graph)
    conversions = (n for n in walk.all_nodes(model.graph) if n.op_type == "DequantizeLinear")
    return any(n.input[0] in constants and constants[n.input[0]].dims[1:] for n in conversions)


def as_qdq(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the model in QDQ form. One that has no other quantized operator is not copied."""
    if not any(operator_of(node) in REWRITES for node in walk.all_nodes(model.graph)):
        return model
    rewritten = onnx.ModelProto()
    rewritten.CopyFrom(model)
    opset = opset_of(model)
    if opset < PER_AXIS_OPSET and all(entry.domain != MICROSOFT for entry in model.opset_import):
        rewritten.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    constants = walk.constants(model.graph)
    numbers = count()
    # A graph is copied when the one around it is rewritten, so the innermost go first.
    for graph in reversed(list(walk.all_graphs(rewritten.graph))):
        writer = QdqWriter(graph, opset, constants, numbers)
        for node in writer.given:
            if rewrite := REWRITES.get(operator_of(node)):
                rewrite(writer, node, [*node.input, *[""] * _MOST_INPUTS])
        nodes = writer.nodes()
        graph.ClearField("node")
        graph.node.extend(nodes)
    return rewritten


def _on_bytes(writer: QdqWriter, node: onnx.NodeProto, inputs: Sequence[str]) -> None:
    if attributes_of(node).get("channels_last"):
        return
    op_type = node.op_type.removeprefix("QLinear")
    end = 3 * _INPUT_COUNTS[op_type]
    operands = [writer.dequantized(inputs[at : at + 3]) for at in range(0, end, 3)]
    writer.quantized(writer.like(node, op_type, *operands), inputs[end : end + 2])
    writer.replace(node)


def _softmax(writer: QdqWriter, node: onnx.NodeProto, inputs: Sequence[str]) -> None:
    attributes = attributes_of(node)
    axis = attributes.get("axis", -1)
    opsets = attributes.get("opset", writer.opset), writer.opset
    if axis == -1 or len({opset < _ONE_AXIS_SOFTMAX_OPSET for opset in opsets}) == 1:
        result = writer.add("Softmax", writer.dequantized(inputs[:3]), name=node.name, axis=axis)
        writer.quantized(result, inputs[3:5])
        writer.replace(node)


def _concat(writer: QdqWriter, node: onnx.NodeProto, inputs: Sequence[str]) -> None:
    parts = [writer.dequantized(inputs[at : at + 3]) for at in range(2, len(node.input), 3)]
    writer.quantized(writer.like(node, "Concat", *parts), inputs[:2])
    writer.replace(node)


def _conv(writer: QdqWriter, node: onnx.NodeProto, inputs: Sequence[str]) -> None:
    operands = [writer.dequantized(inputs[:3]), writer.weights(inputs[3:6], axis=0)]
    if bias := inputs[8]:
        operands.append(writer.bias(bias, data_scale=inputs[1], weight_scale=inputs[4]))
    writer.quantized(writer.like(node, "Conv", *operands), inputs[6:8])
    writer.replace(node)


def _matmul(writer: QdqWriter, node: onnx.NodeProto, inputs: Sequence[str]) -> None:
    # The conversions would take a scale for each row as one for each column.
    if any(writer.sizes.get(scale, 1) > 1 for scale in (inputs[1], inputs[6])):
        return
    operands = writer.dequantized(inputs[:3]), writer.weights(inputs[3:6], axis=-1)
    writer.quantized(writer.like(node, "MatMul", *operands), inputs[6:8])
    writer.replace(node)


def _gemm(writer: QdqWriter, node: onnx.NodeProto, inputs: Sequence[str]) -> None:
    attributes = attributes_of(node)
    axis = 0 if attributes.get("transB") else 1
    operands = [writer.dequantized(inputs[:3]), writer.weights(inputs[3:6], axis=axis)]
    if inputs[6]:
        bias = writer.bias(inputs[6], data_scale=inputs[1], weight_scale=inputs[4])
        operands.append(writer.add("Mul", bias, writer.constant(attributes.get("alpha", 1.0))))
    result = writer.like(node, "Gemm", *operands)
    if inputs[7]:
        writer.quantized(result, inputs[7:9])
    writer.replace(node)


def _integer_product(writer: QdqWriter, node: onnx.NodeProto, inputs: Sequence[str]) -> None:
    """Rewrites one whose sums go on in float, with any scales of dynamic quantization."""
    data, weights, data_zero, weight_zero = inputs[:4]
    cast = writer.only_reader(node, "Cast")
    if not cast or attributes_of(cast)["to"] != TensorProto.FLOAT:
        return
    is_conv = node.op_type == "ConvInteger"
    # A zero point for each row, or for each matrix of a batch, is left to the integer operator.
    is_dynamic = data_zero in writer.makers and writer.makers[data_zero].op_type in _QUANTIZERS
    if data_zero and not (is_conv or is_dynamic or writer.sizes.get(data_zero) == 1):
        return
    if weight_zero and writer.ranks.get(weight_zero) not in (0, 1):
        return
    chain = [node, cast]
    multiplier = writer.only_reader(cast, "Mul")
    # After a convolution, a vector of scales would lie along the image's rows.
    scales = multiplier and _dynamic_scales(writer, multiplier, data, most_rank=int(not is_conv))
    if multiplier and scales:
        chain.append(multiplier)
    data_scale, weight_scale = scales or [writer.constant(1.0)] * 2
    left = writer.dequantized([data, data_scale, data_zero])
    right = writer.weights([weights, weight_scale, weight_zero], axis=0 if is_conv else -1)
    writer.like(node, "Conv" if is_conv else "MatMul", left, right)
    writer.replace(*chain)


def _dynamic_scales(
    writer: QdqWriter, multiplier: onnx.NodeProto, data: str, most_rank: int
) -> tuple[str, str] | None:
    """Returns the scales of data and weights, if the node multiplies by the product of the two."""
    quantizer = writer.makers.get(data)
    if not quantizer or quantizer.op_type != "DynamicQuantizeLinear":
        return None
    data_scale = quantizer.output[1]
    for product in filter(None, map(writer.makers.get, multiplier.input)):
        others = [name for name in product.input if name != data_scale]
        is_scaling = product.op_type == "Mul" and len(others) == 1
        if is_scaling and writer.ranks.get(others[0]) in range(most_rank + 1):
            return data_scale, others[0]
    return None


def _scaled_matmul(writer: QdqWriter, node: onnx.NodeProto, inputs: Sequence[str]) -> None:
    """Rewrites either operator that ONNX Runtime fuses a dynamically quantized product into."""
    if node.op_type == "DynamicQuantizeMatMul":
        left = writer.dynamically_quantized(inputs[0])
        right, bias = inputs[1:4], inputs[4]
    else:
        left, right, bias = inputs[0:6:2], inputs[1:6:2], inputs[6]
    product = writer.like(node, "MatMul", writer.dequantized(left), writer.weights(right, axis=-1))
    if bias:
        writer.add("Add", product, bias)
    writer.replace(node)


# Each takes a node and its inputs, and replaces the node unless it has a form with no rewrite.
REWRITES: dict[str, Callable[[QdqWriter, onnx.NodeProto, Sequence[str]], None]] = {
    **{f"{MICROSOFT}.QLinear{op_type}": _on_bytes for op_type in _INPUT_COUNTS},
    f"{MICROSOFT}.QLinearSoftmax": _softmax,
    f"{MICROSOFT}.QLinearConcat": _concat,
    f"{MICROSOFT}.QGemm": _gemm,
    f"{MICROSOFT}.DynamicQuantizeMatMul": _scaled_matmul,
    f"{MICROSOFT}.MatMulIntegerToFloat": _scaled_matmul,
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    "ConvInteger": _integer_product,
    "MatMulInteger": _integer_product,
}
