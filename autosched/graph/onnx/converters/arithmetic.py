"""Converts the numerical operators that TVM's importer lacks."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper
from tvm import tirx
from tvm.relax import op
from tvm.relax.frontend.onnx.onnx_frontend import onnx_input

from autosched.graph.onnx.converters.node import (
    CONVERTERS,
    Node,
    converts,
    dtype_of,
    like,
    shape_of,
)


@converts("Celu")
def _celu(node: Node) -> Any:
    x = node.inputs[0]
    alpha = like(node.attributes.get("alpha", 1.0), x)
    below = op.multiply(op.subtract(op.exp(op.divide(x, alpha)), like(1, x)), alpha)
    return op.add(op.nn.relu(x), op.minimum(below, like(0, x)))


@converts("LpNormalization")
def _unit_vectors(node: Node) -> Any:
    x = node.inputs[0]
    axes = [node.attributes.get("axis", -1) % x.ty.ndim]
    if node.attributes.get("p", 2) == 1:
        norm = op.sum(op.abs(x), axes, keepdims=True)
    else:
        norm = op.sqrt(op.sum(op.multiply(x, x), axes, keepdims=True))
    norm = node.emit(norm)
    # A vector of no length becomes zeros.
    return op.divide(x, op.where(op.equal(norm, like(0, x)), like(np.inf, x), norm))


@converts("CumProd")
def _running_product(node: Node) -> Any:
    x = node.inputs[0]
    axis = int(np.asarray(node.constant(1)).item()) % x.ty.ndim
    is_exclusive = bool(node.attributes.get("exclusive"))
    if node.attributes.get("reverse"):
        return op.flip(op.cumprod(op.flip(x, axis), axis, exclusive=is_exclusive), axis)
    return op.cumprod(x, axis, exclusive=is_exclusive)


@converts("BitCast")
def _reinterpret(node: Node) -> Any:
    x = node.inputs[0]
    dtype = helper.tensor_dtype_to_np_dtype(node.attributes["to"]).name

    def element(at: list[Any], source: Any) -> Any:
        if dtype == "bool":
            return source(*at) != 0
        if dtype_of(x) == "bool":
            return source(*at).astype(dtype)
        return tirx.reinterpret(dtype, source(*at))

    return x if dtype == dtype_of(x) else node.compute("bit_cast", shape_of(x), element, x)


@converts("ConvInteger")
def _integer_convolution(node: Node) -> Any:
    """Convolves in int32. One whose result is scaled to floats has become a quantized Conv."""

    def centred(codes: Any, zero: Any) -> Any:
        wide = op.astype(codes, "int32")
        if zero is not None:
            by_filter = [-1, *[1] * (codes.ty.ndim - 1)]
            wide = op.subtract(wide, op.reshape(node.emit(op.astype(zero, "int32")), by_filter))
        return node.emit(wide)

    operands = [centred(node.inputs[number], node.inputs[number + 2]) for number in range(2)]
    proto = onnx.NodeProto()
    proto.CopyFrom(node.proto)
    proto.op_type = "Conv"
    return CONVERTERS["Conv"](replace(node, proto=proto, inputs=onnx_input(operands)))
