"""Converts the operators of detection models."""

import math
from typing import Any

import numpy as np
from tvm import topi
from tvm.relax import op

from autosched.graph.onnx.converters.indexing import checked_indices
from autosched.graph.onnx.converters.node import Node, constant, converts, like, shape_of
from autosched.graph.onnx.converters.shapes import symbols, viewed

_LEAST_OVERLAP = 1e-30
_TOP_SCORE = 2**24  # A float32 holds every integer up to this one.


@converts("NonMaxSuppression")
def _suppress(node: Node) -> Any:
    """Wraps TVM's suppression kernel.

    TVM's own form mishandles negative scores, and hides from later nodes how many boxes it kept.
    """
    boxes, scores = node.inputs[:2]
    most = _scalar_input(node, 2, default=0)
    overlap = _scalar_input(node, 3, default=0.0)
    least_score = _scalar_input(node, 4, default=-math.inf)
    if most <= 0:
        return constant(np.zeros((0, 3), np.int64))
    if node.attributes.get("center_point_box"):
        centres, sizes = (node.emit(op.strided_slice(boxes, [2], [n], [n + 2])) for n in (0, 2))
        halves = node.emit(op.multiply(sizes, like(0.5, sizes)))
        boxes = node.emit(op.concat([op.subtract(centres, halves), op.add(centres, halves)], 2))
    # TVM suppresses a box at the threshold, and ONNX only above it. At zero it suppresses none.
    above = np.nextafter(np.float32(max(overlap, _LEAST_OVERLAP)), np.float32(2))
    thresholds = constant(above), constant(np.float32(0))
    scores = _positive(node, scores, least_score)
    suppression = topi.vision.all_class_non_max_suppression
    count = shape_of(boxes)[1]
    if isinstance(count, int):
        most = min(most, count)
    result = node.builder.emit_te(suppression, boxes, scores, most, *thresholds)
    (kept,) = symbols(node, op.astype(result[1], "int64"))
    return viewed(node.emit(result[0]), [kept, 3])


def _scalar_input(node: Node, number: int, default: float) -> float:
    given = node.constant(number)
    return default if given is None else given.item()


def _positive(node: Node, scores: Any, least: float) -> Any:
    """Returns scores in the same order, which are positive above `least` and else zero."""
    ranks = op.argsort(op.argsort(scores, descending=True))
    places = op.subtract(like(_TOP_SCORE, scores), op.astype(ranks, "float32"))
    return node.emit(op.where(op.greater(scores, like(least, scores)), places, like(0, scores)))


@converts("RoiAlign")
def _roi_align(node: Node) -> Any:
    data, regions, images = node.inputs
    images = checked_indices(node, images, shape_of(data)[:1], wrap=False)
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    if node.text("coordinate_transformation_mode", default) == "half_pixel":
        # TVM takes its half pixel off before it scales, where ONNX does so after.
        scale = like(node.attributes.get("spatial_scale", 1.0), regions)
        return node.by_tvm(data, node.emit(op.multiply(regions, scale)), images, spatial_scale=1.0)
    return node.by_tvm(data, regions, images)
