"""Converts convolutions, pooling and padding."""

from typing import Any

import numpy as np
from tvm.relax import op

from autosched.graph.onnx.converters.node import Node, constant, converts, like, shape_of
from autosched.graph.onnx.converters.resize import looked_up
from autosched.graph.onnx.padding import explicit_padding


@converts("Conv", "MaxPool", "AveragePool", "LpPool")
def _window(node: Node) -> Any:
    """Spells out the padding. TVM would pad in a kernel of its own, and for some modes wrongly."""
    image = shape_of(node.inputs[0])[2:]
    window = node.attributes.get("kernel_shape") or shape_of(node.inputs[1])[2:]
    pads = explicit_padding(node.attributes, image, window)
    if node.proto.op_type == "LpPool" and node.attributes.get("ceil_mode"):
        # TVM takes this sum from a mean, which leaves out what hangs over the padding.
        pads = _rounded_up(node, image, pads)
        return node.by_tvm(pads=pads, auto_pad=b"NOTSET", ceil_mode=0)
    return node.by_tvm(pads=pads, auto_pad=b"NOTSET")


def _rounded_up(node: Node, image: list[int], pads: list[int]) -> list[int]:
    """Returns the padding that gives as many windows as `ceil_mode` does."""
    starts, ends = np.reshape(pads, (2, -1))
    strides = np.array(node.attributes.get("strides", 1))
    dilations = np.array(node.attributes.get("dilations", 1))
    spans = (np.array(node.attributes["kernel_shape"]) - 1) * dilations + 1
    last = np.ceil((starts + image + ends - spans) / strides).astype(int) * strides
    last = np.where(last >= starts + image, last - strides, last)
    return [*starts.tolist(), *np.maximum(0, last + spans - starts - image).tolist()]


@converts("ConvTranspose")
def _transposed_convolution(node: Node) -> Any:
    x, weights, bias = node.inputs[:3]
    image = np.array(shape_of(x)[2:])
    window = np.array(shape_of(weights)[2:])
    strides = np.array(node.attributes.get("strides", [1] * len(image)))
    dilations = np.array(node.attributes.get("dilations", [1] * len(image)))
    extra = np.array(node.attributes.get("output_padding", [0] * len(image)))
    whole = (image - 1) * strides + (window - 1) * dilations + 1
    starts, sizes = _kept_part(node, image * strides, whole + extra)
    ends = whole - starts - sizes
    only_pads = {"auto_pad": b"NOTSET", "output_padding": [0] * len(image)}
    pads = np.maximum(0, [*starts, *ends]).tolist()
    if min(*starts, *ends) >= 0:
        return node.by_tvm(pads=pads, **only_pads)
    overhang = np.maximum(0, -ends)
    if min(starts) >= 0 and (overhang < strides).all():
        return node.by_tvm(pads=pads, auto_pad=b"NOTSET", output_padding=overhang.tolist())
    # No input reaches the places past the whole result, so they hold the bias alone.
    result = node.emit(node.by_tvm(x, weights, None, pads=pads, **only_pads))
    margins = np.maximum(0, -np.stack([starts, ends], axis=1)).ravel().tolist()
    result = op.nn.pad(result, [0, 0, 0, 0, *margins])
    return result if bias is None else op.add(result, op.reshape(bias, [-1, *[1] * len(image)]))


def _kept_part(node: Node, same: np.ndarray, whole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns where a transposed convolution's output starts in its whole result, and its sizes."""
    mode = node.text("auto_pad", "NOTSET")
    rank = len(whole)
    if "output_shape" in node.attributes:
        sizes = np.array(node.attributes["output_shape"][-rank:])
    elif mode.startswith("SAME"):
        sizes = np.minimum(same, whole)
    else:
        starts, ends = np.reshape(node.attributes.get("pads", [0] * 2 * rank), (2, rank))
        return starts, whole - starts - ends
    cut = np.maximum(0, whole - sizes)
    starts = cut // 2 if mode == "SAME_UPPER" else cut - cut // 2
    return starts, sizes


@converts("Pad")
def _pad(node: Node) -> Any:
    x = node.inputs[0]
    mode = node.text("mode", "constant")
    shape = shape_of(x)
    given_axes = node.constant(3)
    axes = range(len(shape)) if given_axes is None else (given_axes % len(shape)).tolist()
    pads = np.zeros((2, len(shape)), np.int64)
    pads[:, axes] = np.reshape(np.asarray(node.constant(1)), (2, -1))
    cuts = np.maximum(0, -pads)
    pads = np.maximum(0, pads)
    if mode == "constant":
        filler = node.constant(2)
        value = like(filler.item() if filler is not None and filler.size else 0, x)
        padded = node.emit(node.by_tvm(x, constant(pads.ravel()), value)) if pads.any() else x
        return _cut(node, padded, cuts)
    x = _cut(node, x, cuts)
    tables = {
        axis: np.pad(np.arange(size), pads[:, axis], mode)  # type: ignore[call-overload]
        for axis, size in enumerate(shape_of(x))
        if pads[:, axis].any()
    }
    return looked_up(node, x, tables)


def _cut(node: Node, x: Any, cuts: np.ndarray) -> Any:
    """Returns the tensor without the elements that negative pads take off."""
    for axis, (start, end) in enumerate(cuts.T.tolist()):
        if start or end:
            x = node.emit(op.strided_slice(x, [axis], [start], [shape_of(x)[axis] - end]))
    return x
