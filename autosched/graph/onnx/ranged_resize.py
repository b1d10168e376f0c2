"""Converts a Resize of a tensor whose sizes have ranges."""

from dataclasses import replace
from typing import Any

import numpy as np
from tvm.relax.frontend.onnx.onnx_frontend import onnx_input

from autosched.graph.onnx.converters.node import CONVERTERS, Node, constant, is_constant
from autosched.graph.onnx.size_arithmetic import SizeTensor, listed
from autosched.workloads.ranges import UnknownSizeError, is_fixed, quotient

# With a whole scale, these pairs of a transformation and a rounding only repeat each element.
_REPEATING = {
    ("asymmetric", "floor"),
    *((f"{kind}half_pixel", "round_prefer_floor") for kind in ("", "pytorch_")),
    *((f"{kind}half_pixel", "round_prefer_ceil") for kind in ("", "pytorch_")),
}


def ranged_resize(node: Node) -> Any:
    """Leaves the fixed axes to the general converter, if the others keep their sizes."""
    x, _, scales, _ = node.inputs[:4]
    if isinstance(x, SizeTensor) or not (scales is None or is_constant(scales)):
        raise UnknownSizeError("only a run can tell the scales")
    shape = node.symbols.shape(x)
    axes = [axis % len(shape) for axis in node.attributes.get("axes", range(len(shape)))]
    sizes = listed(node, 3)
    if sizes:
        factors = [quotient(size, shape[axis]) for size, axis in zip(sizes, axes, strict=True)]
    else:
        factors = scales.value.numpy().tolist()
    transformation = node.text("coordinate_transformation_mode", "half_pixel")
    stretches = node.text("keep_aspect_ratio_policy", "stretch") == "stretch"
    if transformation == "tf_crop_and_resize" or not stretches:
        raise ValueError("it crops, or keeps the aspect ratio of, a tensor with a range of sizes")
    ranged = [n for n, axis in enumerate(axes) if not is_fixed(shape[axis], sizes and sizes[n])]
    if any(factors[number] != 1 for number in ranged):
        return _repeated(node, dict(zip(axes, factors, strict=True)), transformation)
    kept = [number for number in range(len(axes)) if number not in ranged]
    if not kept:
        return x
    if sizes:
        inputs = [x, None, None, constant(np.array([sizes[n] for n in kept], np.int64))]
    else:
        inputs = [x, None, constant(np.array([factors[n] for n in kept], np.float32))]
    attributes = node.attributes | {"axes": [axes[number] for number in kept]}
    return CONVERTERS["Resize"](replace(node, inputs=onnx_input(inputs), attributes=attributes))


def _repeated(node: Node, factors: dict[int, Any], transformation: str) -> Any:
    form = (transformation, node.text("nearest_mode", "round_prefer_floor"))
    repeats = node.text("mode", "nearest") == "nearest" and (
        form in _REPEATING or node.written_opset < 11
    )
    if not (repeats and all(f and is_fixed(f) and f == int(f) for f in factors.values())):
        raise ValueError(
            "an axis with a range of sizes can only be enlarged a whole number of times, "
            "with mode=nearest"
        )
    x = node.inputs[0]
    times = [int(factors.get(axis, 1)) for axis in range(x.ty.ndim)]

    def element(at: list[Any], source: Any) -> Any:
        return source(*(index // count for index, count in zip(at, times, strict=True)))

    shape = [size * count for size, count in zip(node.symbols.shape(x), times, strict=True)]
    return node.compute("resize", node.symbols.expressions(shape), element, x)
