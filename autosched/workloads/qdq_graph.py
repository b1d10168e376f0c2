"""Spells a quantized workload as ONNX nodes that the vendor library runs on bytes.

It fuses QDQ nodes only around a product whose sum is rounded next. It would run any other in
float32, and dequantize the weights in each call, which is no fair comparison.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

from autosched.workloads.base import OnnxNode
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.low_precision import Operation
from autosched.workloads.matmul import Dense, Matmul
from autosched.workloads.pool2d import Pool2d
from autosched.workloads.post_ops import RELU

_ONNX_UINT8 = 2
_ONNX_INT8 = 3


def runs_on_bytes(operation: Operation, operands: Collection[str]) -> bool:
    """Tells whether the library has a kernel on bytes for an operation with these operands."""
    if isinstance(operation, Pool2d):
        return operation.function == "max" or operation.dilation == (1, 1)
    return isinstance(operation, Dense) or _rounds_its_sum(operation.epilogue, operands)


def qdq_nodes(operation: Operation, operands: Collection[str]) -> list[OnnxNode]:
    """Returns the graph for an operation on bytes, given the names of its operands."""
    graph = _Graph(operands)
    if isinstance(operation, Pool2d):
        pooled = graph.add_all(map(_without_unit_dilations, operation.onnx_nodes()))
        graph.converted("QuantizeLinear", pooled, "output")
        return graph.nodes
    epilogue = operation.epilogue
    if _rounds_its_sum(epilogue, operands):
        sums = _dequantized_product(graph, operation)
    else:
        sums = _integer_product(graph, operation)
    rounded = graph.converted("QuantizeLinear", sums, "sum")
    sums = graph.converted("DequantizeLinear", rounded, "sum")
    graph.add_all(_in_float(epilogue, operands).onnx_nodes(sums))
    result = graph.converted("QuantizeLinear", graph.last, "output")
    if _clips_bytes(epilogue, operands):
        _, zero = graph.quantization("output")
        graph.add("Clip", result, zero)
    return graph.nodes


class _Graph:
    """Collects nodes. Those of the float operation read its inputs dequantized."""

    def __init__(self, operands: Collection[str]) -> None:
        self.nodes: list[OnnxNode] = []
        self.operands = operands
        self.renamed: dict[str, str] = {}

    @property
    def last(self) -> str:
        return self.nodes[-1].output

    def add(self, op_type: str, *inputs: str | float, **attributes: object) -> str:
        self.nodes.append(OnnxNode(op_type, inputs, f"node{len(self.nodes)}", attributes))
        return self.last

    def add_all(self, nodes: Iterable[OnnxNode]) -> str:
        for node in nodes:
            inputs = [self._as_float(x) if isinstance(x, str) else x for x in node.inputs]
            self.renamed[node.output] = self.add(node.op_type, *inputs, **node.attributes)
        return self.last

    def quantization(self, name: str) -> tuple[str, str]:
        pair = f"{name}_quantization"
        scale, zero = (self.add("Gather", pair, self.add("Constant", value_int=i)) for i in (0, 1))
        return scale, self.add("Cast", zero, to=_ONNX_UINT8)

    def converted(self, op_type: str, tensor: str, name: str) -> str:
        if f"{name}_quantization" not in self.operands:
            return tensor
        return self.add(op_type, tensor, *self.quantization(name))

    def _as_float(self, name: str) -> str:
        return self.renamed.get(name) or self.converted("DequantizeLinear", name, name)


def _dequantized_product(graph: _Graph, operation: Conv2d | Matmul) -> str:
    quantization = ("weight_scales", _weight_zeros(graph, operation))
    axis = 0 if isinstance(operation, Conv2d) else 1
    graph.renamed["weights"] = graph.add("DequantizeLinear", "weights", *quantization, axis=axis)
    return graph.add_all(replace(operation, epilogue=operation.epilogue.only_bias).onnx_nodes())


def _integer_product(graph: _Graph, operation: Conv2d | Matmul) -> str:
    scale, zero = graph.quantization("data")
    inputs = ["data", "weights", scale, "weight_scales", zero, _weight_zeros(graph, operation)]
    if operation.epilogue.bias:
        inputs.append("bias")
    return graph.add("MatMulIntegerToFloat", *inputs, domain="com.microsoft")


def _weight_zeros(graph: _Graph, operation: Conv2d | Matmul) -> str:
    if "weight_zeros" in graph.operands:
        return "weight_zeros"
    # To multiply exactly, the library shifts the zero points. It fails if there are none.
    zeros = graph.add("Constant", value_ints=[0] * operation.output_shape[1])
    return graph.add("Cast", zeros, to=_ONNX_INT8)


def _clips_bytes(epilogue: Epilogue, operands: Collection[str]) -> bool:
    """Tells whether it ends in a ReLU that can follow the rounding, with the same result."""
    return epilogue.activation == RELU and "output_quantization" in operands


def _in_float(epilogue: Epilogue, operands: Collection[str]) -> Epilogue:
    """Returns the post-ops between the biased sum and the output's rounding."""
    if _clips_bytes(epilogue, operands):
        return Epilogue.of(residual=epilogue.residual)
    return epilogue.after_bias


def _rounds_its_sum(epilogue: Epilogue, operands: Collection[str]) -> bool:
    is_output = "output_quantization" in operands and not _in_float(epilogue, operands).post_ops
    return is_output or "sum_quantization" in operands


def _without_unit_dilations(pool: OnnxNode) -> OnnxNode:
    """Drops an attribute that the library's average of bytes refuses, even where it is one."""
    attributes = dict(pool.attributes)
    if attributes["dilations"] == (1, 1):
        del attributes["dilations"]
    return replace(pool, attributes=attributes)
