"""Spells a quantized workload as ONNX's QDQ nodes, which the vendor library fuses."""

from collections.abc import Collection
from dataclasses import replace

from autosched.workloads.base import OnnxNode
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.low_precision import Operation
from autosched.workloads.pool2d import Pool2d

_ONNX_UINT8 = 2
_ONNX_INT8 = 3


def qdq_nodes(operation: Operation, operands: Collection[str]) -> list[OnnxNode]:
    """Returns the graph for an operation on bytes, given the names of its operands."""
    nodes: list[OnnxNode] = []

    def add(op_type: str, *inputs: str | float, **attributes: object) -> str:
        nodes.append(OnnxNode(op_type, inputs, f"node{len(nodes)}", attributes))
        return nodes[-1].output

    def converted(op_type: str, tensor: str, name: str) -> str:
        if (pair := f"{name}_quantization") not in operands:
            return tensor
        scale, zero = (add("Gather", pair, add("Constant", value_int=place)) for place in (0, 1))
        return add(op_type, tensor, scale, add("Cast", zero, to=_ONNX_UINT8))

    def add_all(more: list[OnnxNode]) -> None:
        for node in more:
            inputs = (renamed.get(x, x) if isinstance(x, str) else x for x in node.inputs)
            renamed[node.output] = add(node.op_type, *inputs, **node.attributes)

    renamed = {name: converted("DequantizeLinear", name, name) for name in operation.inputs}
    if isinstance(operation, Pool2d):
        add_all([_without_unit_dilations(node) for node in operation.onnx_nodes()])
    else:
        zeros = "weight_zeros"
        if zeros not in operands:
            # To multiply exactly, the library shifts the zero points. It fails if there are none.
            filters = operation.output_shape[1]
            zeros = add("Cast", add("Constant", value_ints=[0] * filters), to=_ONNX_INT8)
        axis = 0 if isinstance(operation, Conv2d) else 1
        renamed["weights"] = add("DequantizeLinear", "weights", "weight_scales", zeros, axis=axis)
        add_all(replace(operation, epilogue=operation.epilogue.only_bias).onnx_nodes())
        rounded = converted("QuantizeLinear", nodes[-1].output, "sum")
        sums = converted("DequantizeLinear", rounded, "sum")
        add_all(operation.epilogue.after_bias.onnx_nodes(sums))
    converted("QuantizeLinear", nodes[-1].output, "output")
    return nodes


def _without_unit_dilations(pool: OnnxNode) -> OnnxNode:
    """Drops an attribute that the library's average of bytes refuses, even where it is one."""
    attributes = dict(pool.attributes)
    if attributes["dilations"] == (1, 1):
        del attributes["dilations"]
    return replace(pool, attributes=attributes)
