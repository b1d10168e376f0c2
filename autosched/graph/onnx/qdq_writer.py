"""Replaces nodes of one ONNX graph, and writes the conversions that their replacements need."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from autosched.graph.onnx import walk

MICROSOFT = "com.microsoft"
PER_AXIS_OPSET = 13  # ONNX's own conversions take an axis from this opset on.


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}


class QdqWriter:
    """Each method that adds a node returns the name of its result. An absent input is ""."""

    def __init__(
        self,
        graph: onnx.GraphProto,
        opset: int,
        constants: Mapping[str, TensorProto],
        numbers: Iterator[int],
    ) -> None:
        """Takes the model's `constants`, and `numbers` that no other graph uses."""
        self.opset = opset
        self.ranks = {name: len(tensor.dims) for name, tensor in constants.items()}
        self.sizes = {name: math.prod(tensor.dims) for name, tensor in constants.items()}
        self.given = walk.in_order(graph)
        self.makers = {name: node for node in self.given for name in node.output}
        self._numbers = numbers
        self._readers = {name: node for node in self.given for name in node.input}
        self._uses = Counter(name for node in self.given for name in walk.reads(node))
        self._uses.update(entry.name for entry in graph.output)
        self._added: list[onnx.NodeProto] = []
        self._replacements: dict[str, list[onnx.NodeProto]] = {}

    def replace(self, *chain: onnx.NodeProto) -> None:
        """Puts the nodes that were just added in the place of a chain of given ones."""
        result = chain[-1].output[0]
        self._added[-1].output[0] = result
        self._replacements |= {node.output[0]: [] for node in chain} | {result: self._added}
        self._added = []

    def nodes(self) -> list[onnx.NodeProto]:
        return [
            new for node in self.given for new in self._replacements.get(node.output[0], [node])
        ]

    def only_reader(self, node: onnx.NodeProto, op_type: str) -> onnx.NodeProto | None:
        """Returns the node of this type that alone reads the given one's result, if one does."""
        reader = self._readers.get(node.output[0])
        is_alone = self._uses[node.output[0]] == 1
        return reader if reader and is_alone and reader.op_type == op_type else None

    def add(self, op_type: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        output = f"autosched.qdq.{next(self._numbers)}"
        given = [*inputs[:-1], *filter(None, inputs[-1:])]
        self._added.append(helper.make_node(op_type, given, [output], name, **attributes))
        return output

    def constant(self, number: float) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(number, np.float32)))

    def like(self, node: onnx.NodeProto, op_type: str, *inputs: str) -> str:
        """Adds the float operator that stands for a node, with its name and its attributes."""
        attributes = attributes_of(node)
        attributes.pop("channels_last", None)
        return self.add(op_type, *inputs, name=node.name, **attributes)

    def quantized(self, tensor: str, scale_and_zero: Sequence[str]) -> str:
        return self.add("QuantizeLinear", tensor, *scale_and_zero)

    def dynamically_quantized(self, tensor: str) -> Sequence[str]:
        """Returns the names of the bytes, their scale and their zero point."""
        name = self.add("DynamicQuantizeLinear", tensor)
        self._added[-1].output.extend([f"{name}.scale", f"{name}.zero"])
        return list(self._added[-1].output)

    def dequantized(self, operands: Sequence[str]) -> str:
        """Takes the bytes, their scale and their zero point."""
        return self.add("DequantizeLinear", *operands)

    def weights(self, operands: Sequence[str], axis: int) -> str:
        """Dequantizes by a scale and a zero point that are each single, or lie along the axis."""
        codes, scale, zero = operands
        if zero:
            both = self.add("Add", scale, self.add("Cast", zero, to=TensorProto.FLOAT))
            shape = self.add("Shape", both)
            scale, zero = self.add("Expand", scale, shape), self.add("Expand", zero, shape)
        domain = MICROSOFT if self.opset < PER_AXIS_OPSET else None
        return self.add("DequantizeLinear", codes, scale, zero, axis=axis, domain=domain)

    def bias(self, integers: str, data_scale: str, weight_scale: str) -> str:
        numbers = self.add("Cast", integers, to=TensorProto.FLOAT)
        return self.add("Mul", numbers, self.add("Mul", data_scale, weight_scale))
