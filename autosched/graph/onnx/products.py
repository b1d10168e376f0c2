"""Finds the convolutions and matrix products of an ONNX graph, before anything rewrites it."""

from collections import Counter, defaultdict
from typing import Any

import onnx
from onnx import helper, shape_inference

from autosched.graph.onnx.padding import explicit_padding
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.matmul import Dense
from autosched.workloads.tensor import Shape
from autosched.workloads.uses import Product, Use

_NO_OPS = ("Identity", "Dropout")
_ADDS = ("Add", "Sum")


def find_products(model: onnx.ModelProto) -> Counter[Product]:
    """Counts the 2-D convolutions and the products of two matrices. The shapes must be fixed."""
    try:
        typed = shape_inference.infer_shapes(model, data_prop=True)
    except shape_inference.InferenceError:  # Its products are then of unknown sizes.
        typed = model
    graph = _Graph(typed.graph)
    products = Counter[Product]()
    for node in graph.nodes:
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            shapes = [graph.shapes.get(name) for name in node.input[:2]]
            read = _convolution if node.op_type == "Conv" else _matrix_product
            if product := read(graph, node, *shapes):
                products[product] += 1
    return products


class _Graph:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes = graph.node
        self.shapes: dict[str, Shape] = {t.name: tuple(t.dims) for t in graph.initializer}
        self.constants = set(self.shapes)
        for entry in (*graph.input, *graph.value_info, *graph.output):
            sizes = tuple(axis.dim_value for axis in entry.type.tensor_type.shape.dim)
            if entry.type.tensor_type.HasField("shape") and all(sizes):
                self.shapes[entry.name] = sizes
        self._outputs = {entry.name for entry in graph.output}
        self._readers = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node)
            if self.constants.issuperset(filter(None, node.input)):
                self.constants.update(node.output)

    def next_operator(self, tensor: str) -> tuple[Any, str, bool]:
        """Follows a tensor that has one reader, past whatever folds into the node before it.

        Returns that reader or None, the tensor that it reads, and whether a batch norm was passed.
        """
        normalized = False
        while len(self._readers[tensor]) == 1 and tensor not in self._outputs:
            (reader,) = self._readers[tensor]
            if reader.op_type == "BatchNormalization":
                normalized = True
            elif reader.op_type not in _NO_OPS:
                return reader, tensor, normalized
            tensor = reader.output[0]
        return None, tensor, normalized

    def is_bias(self, tensor: str) -> bool:
        """Tells whether a tensor is a constant that varies along the channels alone."""
        shape = self.shapes.get(tensor)
        if tensor not in self.constants or shape is None:
            return False
        batch, _, height, width = (1, 1, 1, 1, *shape)[-4:]
        return batch == height == width == 1


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _convolution(
    graph: _Graph, node: onnx.NodeProto, data: Shape | None, weights: Shape | None
) -> Product | None:
    if weights and len(weights) != 4:
        return None
    if not (data and weights):
        return Product(None, _use_of_convolution(graph, node))
    attributes = _attributes(node)
    batch, channels, height, width = data
    filters, _, rows, columns = weights
    top, left, bottom, right = explicit_padding(attributes, (height, width), (rows, columns))
    conv = Conv2d(
        batch=batch,
        channels=channels,
        image=(height, width),
        filters=filters,
        kernel=(rows, columns),
        stride=tuple(attributes.get("strides", (1, 1))),
        dilation=tuple(attributes.get("dilations", (1, 1))),
        padding=(top, left, bottom, right),
        groups=attributes.get("group", 1),
    )
    return Product(conv, _use_of_convolution(graph, node))


def _use_of_convolution(graph: _Graph, node: onnx.NodeProto) -> Use:
    reader, result, normalized = graph.next_operator(node.output[0])
    has_bias = normalized or any(node.input[2:])
    if reader and reader.op_type == "Relu":
        return Use.BIAS_RELU if has_bias else Use.RELU
    # With a bias there are two additions, and so the Relu stands too far off to be fused.
    if has_bias or not (reader and reader.op_type in _ADDS and len(reader.input) == 2):
        return Use.PLAIN
    activation, _, _ = graph.next_operator(reader.output[0])
    if not (activation and activation.op_type == "Relu"):
        return Use.PLAIN
    first, second = reader.input
    if first != result:
        return Use.SECOND_RELU
    return Use.BIAS_RELU if graph.is_bias(second) else Use.TENSOR_RELU


def _matrix_product(
    graph: _Graph, node: onnx.NodeProto, left: Shape | None, right: Shape | None
) -> Product | None:
    attributes = _attributes(node)
    flip_left, flip_right = (attributes.get(name, 0) for name in ("transA", "transB"))
    use = Use.TRANSPOSED if flip_left or flip_right else Use.PLAIN
    if any(shape is not None and len(shape) != 2 for shape in (left, right)):
        return None
    if not (left and right):
        return Product(None, use)
    rows, depth = left[::-1] if flip_left else left
    columns = right[0] if flip_right else right[1]
    return Product(Dense(batch=1, rows=rows, depth=depth, columns=columns), use)
