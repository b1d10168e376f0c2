"""Folds each Pad of a quantized model into the convolution that it feeds.

ONNX Runtime does so for float models, but not across the conversions of a quantized one.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from autosched.graph.onnx import walk


def fold_padding(graph: onnx.GraphProto) -> None:
    """Changes the graph in place. Nodes that nothing reads any more are left in it."""
    sources = _Sources(graph)
    nodes = []
    for node in graph.node:
        if node.op_type == "Conv":
            nodes += _bypass_pad(node, sources)
        nodes.append(node)
    if len(nodes) > len(graph.node):
        graph.ClearField("node")
        graph.node.extend(nodes)


class _Sources:
    """Finds where a node's inputs come from."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._makers = {name: node for node in graph.node for name in node.output}
        self._constants = walk.constants(graph)

    def conversions_before(
        self, node: onnx.NodeProto
    ) -> tuple[list[onnx.NodeProto], onnx.NodeProto | None]:
        """Returns the conversions of its first input, nearest first, and the node before them."""
        conversions = []
        source = self._makers.get(node.input[0])
        for op_type in ("DequantizeLinear", "QuantizeLinear"):
            if source is None or source.op_type != op_type:
                break
            conversions.append(source)
            source = self._makers.get(source.input[0])
        return conversions, source

    def value(self, node: onnx.NodeProto, number: int) -> np.ndarray | None:
        """Returns a constant input, which is zero if it is left out, or else None."""
        name = node.input[number] if number < len(node.input) else ""
        if not name:
            return np.array(0)
        # A quantizer may have turned even the Pad's own zero into a byte.
        if (maker := self._makers.get(name)) and maker.op_type == "DequantizeLinear":
            code, zero = self.value(maker, 0), self.value(maker, 2)
            return np.array(0) if code is not None and np.all(code == zero) else None
        return numpy_helper.to_array(self._constants[name]) if name in self._constants else None


def _bypass_pad(conv: onnx.NodeProto, sources: _Sources) -> list[onnx.NodeProto]:
    """Gives the convolution the padding, and returns its conversions of the unpadded tensor."""
    conversions, pad = sources.conversions_before(conv)
    if not conversions or pad is None or pad.op_type != "Pad":
        return []
    total = _total_padding(pad, conv, sources)
    if total is None or not _adds_zeros(pad, conversions, sources):
        return []
    kept = [a for a in conv.attribute if a.name not in ("pads", "auto_pad")]
    conv.ClearField("attribute")
    conv.attribute.extend([*kept, helper.make_attribute("pads", total)])
    copies, name = [], pad.input[0]
    for conversion in reversed(conversions):
        copy = onnx.NodeProto()
        copy.CopyFrom(conversion)
        copy.input[0] = name
        copy.output[0] = name = f"{conversion.output[0]}.for.{conv.output[0]}"
        copies.append(copy)
    conv.input[0] = name
    return copies


def _adds_zeros(pad: onnx.NodeProto, conversions: list[onnx.NodeProto], sources: _Sources) -> bool:
    """Tells whether the Pad's filling stands for zero, as the zero point does among bytes."""
    fill = sources.value(pad, 2)
    zeros = [sources.value(conversion, 2) for conversion in conversions]
    if any(value is None for value in (fill, *zeros)):
        return False
    wanted = zeros[0] if len(conversions) == 1 else 0
    return bool(np.all(fill == wanted) and np.all(zeros[0] == zeros[-1]))


def _total_padding(
    pad: onnx.NodeProto, conv: onnx.NodeProto, sources: _Sources
) -> list[int] | None:
    """Returns the padding of both together, or None if a convolution cannot pad so."""
    pads = sources.value(pad, 1)
    if pads is None or any(pad.input[3:]):
        return None
    settings = {a.name: helper.get_attribute_value(a) for a in (*pad.attribute, *conv.attribute)}
    sides = pads.reshape(2, -1)
    is_plain = settings.get("mode", b"constant") == b"constant"
    is_explicit = settings.get("auto_pad", b"NOTSET") in (b"NOTSET", b"VALID")
    if not (is_plain and is_explicit) or sides[:, :2].any() or (sides < 0).any():
        return None
    return list(map(int, sides[:, 2:].ravel() + settings.get("pads", 0)))
