"""Folds each Pad of a quantized model into the convolution that it feeds.

ONNX Runtime does so for float models, but not across the conversions of a quantized one.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from autosched.graph.onnx import walk


def fold_padding(graph: onnx.GraphProto) -> None:
    """Changes the graph in place. Nodes that nothing reads any more are left in it."""
    makers = {name: node for node in graph.node for name in node.output}
    constants = walk.constants(graph)
    nodes = []
    for node in graph.node:
        if node.op_type == "Conv":
            nodes += _bypass(node, makers, constants)
        nodes.append(node)
    if len(nodes) > len(graph.node):
        graph.ClearField("node")
        graph.node.extend(nodes)


def _bypass(
    conv: onnx.NodeProto,
    makers: dict[str, onnx.NodeProto],
    constants: dict[str, onnx.TensorProto],
) -> list[onnx.NodeProto]:
    """Gives the convolution the padding, and returns its conversions of the unpadded tensor."""

    def value(node: onnx.NodeProto, number: int, default: float) -> np.ndarray | None:
        name = node.input[number] if number < len(node.input) else ""
        if not name:
            return np.array(default)
        # A quantizer may have turned even the Pad's own zero into a byte.
        if (maker := makers.get(name)) and maker.op_type == "DequantizeLinear":
            code, zero = value(maker, 0, default=0), value(maker, 2, default=0)
            return np.array(0) if code is not None and np.all(code == zero) else None
        return numpy_helper.to_array(constants[name]) if name in constants else None

    conversions = []
    source = makers.get(conv.input[0])
    for op_type in ("DequantizeLinear", "QuantizeLinear"):
        if source and source.op_type == op_type:
            conversions.append(source)
            source = makers.get(source.input[0])
    if not conversions or not source or source.op_type != "Pad" or any(source.input[3:]):
        return []
    # What the Pad adds must stand for zero: so it is the zero point, if the Pad is on bytes.
    zeros = [value(conversion, 2, default=0) for conversion in conversions]
    wanted = zeros[0] if len(conversions) == 1 else np.array(0)
    fill, pads = value(source, 2, default=0), value(source, 1, default=0)
    if any(x is None for x in (*zeros, fill, pads)) or conversions[0].op_type != "DequantizeLinear":
        return []
    assert pads is not None
    settings = {a.name: helper.get_attribute_value(a) for a in (*source.attribute, *conv.attribute)}
    sides = pads.reshape(2, -1)
    is_zero = np.all(fill == wanted) and np.all(zeros[0] == zeros[-1])
    is_plain = settings.get("mode", b"constant") == b"constant"
    is_explicit = settings.get("auto_pad", b"NOTSET") in (b"NOTSET", b"VALID")
    if not (is_zero and is_plain and is_explicit) or sides[:, :2].any() or (sides < 0).any():
        return []

    total = sides[:, 2:].ravel() + settings.get("pads", 0)
    kept = [a for a in conv.attribute if a.name not in ("pads", "auto_pad")]
    conv.ClearField("attribute")
    conv.attribute.extend([*kept, helper.make_attribute("pads", total.tolist())])
    copies, name = [], source.input[0]
    for conversion in reversed(conversions):
        copy = onnx.NodeProto()
        copy.CopyFrom(conversion)
        copy.input[0] = name
        copy.output[0] = name = f"{conversion.output[0]}.for.{conv.output[0]}"
        copies.append(copy)
    conv.input[0] = name
    return copies
