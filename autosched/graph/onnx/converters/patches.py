"""Converts the operators that work on an image's patches one tap at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from tvm import relax, te, tirx
from tvm.relax import op

from autosched.graph.onnx.converters import windows  # noqa: F401  MaxPool's values come from it.
from autosched.graph.onnx.converters.node import CONVERTERS, Node, converts, is_float, shape_of
from autosched.graph.onnx.padding import explicit_padding

_pooled_values = CONVERTERS["MaxPool"]


@dataclass(frozen=True)
class _Axis:
    """Describes how a window moves along one axis of an image."""

    size: Any
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def windows(self) -> Any:
        span = (self.taps - 1) * self.dilation + 1
        return (self.before + self.size + self.after - span) // self.stride + 1

    def pixel(self, window: Any, tap: Any) -> Any:
        return window * self.stride + tap * self.dilation - self.before


def _axes(node: Node, image: Sequence[Any], kernel: Sequence[int]) -> list[_Axis]:
    rank = len(image)
    strides, dilations = (node.attributes.get(key, [1] * rank) for key in ("strides", "dilations"))
    pads = explicit_padding(node.attributes, image, kernel)
    return list(map(_Axis, image, kernel, strides, dilations, pads[:rank], pads[rank:]))


def _taps(axes: Sequence[_Axis]) -> list[Any]:
    return [te.reduce_axis((0, tirx.IntImm("int64", axis.taps))) for axis in axes]


def _flat(indices: Sequence[Any], sizes: Sequence[Any]) -> Any:
    place = indices[0]
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        place = place * size + index
    return place


def _inside(indices: Sequence[Any], sizes: Sequence[Any]) -> Any:
    pairs = zip(indices, sizes, strict=True)
    return tirx.all(*(tirx.all(index >= 0, index < size) for index, size in pairs))


@converts("Col2Im")
def _add_up_patches(node: Node) -> Any:
    columns = node.inputs[0]
    image, kernel = (np.asarray(node.constant(number)).tolist() for number in (1, 2))
    axes = _axes(node, image, kernel)
    counts = [axis.windows for axis in axes]
    batch, rows, patches = shape_of(columns)
    if patches != math.prod(counts) or rows % math.prod(kernel):
        raise ValueError(f"its input does not hold {math.prod(counts)} patches of {kernel}")

    def element(at: list[Any], source: Any) -> Any:
        sample, channel, *pixel = at
        taps = _taps(axes)
        # This is how far the window has moved whose tap lies on the pixel.
        moved = [p - axis.pixel(0, tap.var) for p, axis, tap in zip(pixel, axes, taps, strict=True)]
        window = [shift // axis.stride for shift, axis in zip(moved, axes, strict=True)]
        lands = [shift % axis.stride == 0 for shift, axis in zip(moved, axes, strict=True)]
        row = _flat([channel, *(tap.var for tap in taps)], [None, *kernel])
        value = source[sample, row, _flat(window, counts)]
        exists = tirx.all(*lands, _inside(window, counts))
        return te.sum(tirx.if_then_else(exists, value, tirx.const(0, source.dtype)), taps)

    return node.compute("col2im", [batch, rows // math.prod(kernel), *image], element, columns)


@converts("DeformConv")
def _deformable_convolution(node: Node) -> Any:
    """Samples each tap where its offset leads, and leaves the sums to a pointwise convolution."""
    x, weights, offsets, bias, mask = (node.inputs[number] for number in range(5))
    batch, channels, *image = shape_of(x)
    filters, _, *kernel = shape_of(weights)
    if len(image) != 2:
        raise ValueError("its image does not have two axes")
    vertical, horizontal = _axes(node, image, kernel)
    taps = math.prod(kernel)
    group_size = channels // node.attributes.get("offset_group", 1)

    def element(at: list[Any], source: Any, moves: Any, weighting: Any = None) -> Any:
        sample, row, *pixel = at
        channel, tap = row // taps, row % taps
        point = channel // group_size * taps + tap
        y = vertical.pixel(pixel[0], tap // kernel[1]).astype(source.dtype)
        x = horizontal.pixel(pixel[1], tap % kernel[1]).astype(source.dtype)
        y += moves(sample, 2 * point, *pixel)
        x += moves(sample, 2 * point + 1, *pixel)
        value = _bilinear(source, [sample, channel], y, x)
        return value if weighting is None else value * weighting(sample, point, *pixel)

    shape = [batch, channels * taps, *shape_of(offsets)[2:]]
    sampled = node.compute("deform", shape, element, x, offsets, *([] if mask is None else [mask]))
    pointwise = op.reshape(weights, [filters, -1, 1, 1])
    result = op.nn.conv2d(sampled, pointwise, groups=node.attributes.get("group", 1))
    return result if bias is None else op.add(result, op.reshape(bias, [filters, 1, 1]))


def _bilinear(source: Any, plane: list[Any], y: Any, x: Any) -> Any:
    """Returns a plane's value between its pixels. It is zero beyond its edge."""
    sizes = source.shape[2:]
    zero = tirx.const(0, source.dtype)

    def neighbours(place: Any, size: Any) -> list[tuple[Any, Any]]:
        # A place that is far away, or is NaN, has no integer.
        is_near = tirx.all(place > -1, place < size.astype(source.dtype))
        near = tirx.Select(is_near, place, tirx.const(-2, source.dtype))
        before = tirx.floor(near)
        index = before.astype("int64")
        return [(index, 1 - (near - before)), (index + 1, near - before)]

    total = zero
    for row, row_share in neighbours(y, sizes[0]):
        for column, column_share in neighbours(x, sizes[1]):
            value = tirx.if_then_else(
                _inside([row, column], sizes), source(*plane, row, column), zero
            )
            total += value * row_share * column_share
    return total


@converts("MaxPool")
def _max_pool(node: Node) -> Any:
    """Adds the place of each window's first maximum, if anything reads it."""
    if len(node.proto.output) == 1:
        return _pooled_values(node)
    proto = onnx.NodeProto()
    proto.CopyFrom(node.proto)
    del proto.output[1:]
    values = node.emit(_pooled_values(replace(node, proto=proto)))
    x = node.inputs[0]
    kernel = node.attributes["kernel_shape"]
    axes = _axes(node, shape_of(x)[2:], kernel)

    def first_tap(at: list[Any], source: Any, largest: Any) -> Any:
        taps = _taps(axes)
        pixel = [axis.pixel(*pair) for axis, *pair in zip(axes, at[2:], taps, strict=True)]
        value = source(*at[:2], *pixel)
        is_largest = value == largest(*at)
        if is_float(x):
            is_largest = tirx.any(is_largest, tirx.isnan(value))
        found = tirx.if_then_else(_inside(pixel, source.shape[2:]), is_largest, tirx.const(False))
        number = _flat([tap.var for tap in taps], kernel)
        return te.min(tirx.Select(found, number, tirx.IntImm("int64", math.prod(kernel))), taps)

    def place(at: list[Any], chosen: Any, *sizes: Any) -> Any:
        taps = [chosen(*at) // math.prod(kernel[n + 1 :]) % size for n, size in enumerate(kernel)]
        pixel = [axis.pixel(*pair) for axis, *pair in zip(axes, at[2:], taps, strict=True)]
        if node.attributes.get("storage_order"):
            return _flat([*at[:2], *pixel[::-1]], [*sizes[:2], *sizes[:1:-1]])
        return _flat([*at[:2], *pixel], sizes)

    chosen = node.compute("first_maximum", shape_of(values), first_tap, x, values)
    return relax.Tuple(
        [values, node.compute("places", shape_of(values), place, chosen, *shape_of(x))]
    )
