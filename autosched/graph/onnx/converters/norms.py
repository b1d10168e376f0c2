"""Builds normalizations from the means and elementwise steps that templates serve."""

from collections.abc import Sequence
from typing import Any

from tvm import relax
from tvm.relax import op

from autosched.graph.onnx.converters.node import Node, converts, like, shape_of


def _moments(node: Node, x: Any, axes: Sequence[int]) -> tuple[Any, Any, Any]:
    """Returns the mean, the values less the mean, and the variance."""
    mean = node.emit(op.mean(x, list(axes), keepdims=True))
    centred = node.emit(op.subtract(x, mean))
    variance = node.emit(op.mean(op.multiply(centred, centred), list(axes), keepdims=True))
    return mean, centred, variance


def _inverse_spread(node: Node, variance: Any) -> Any:
    epsilon = like(node.attributes.get("epsilon", 1e-5), variance)
    return node.emit(op.rsqrt(op.add(variance, epsilon)))


def _last_axes(node: Node) -> range:
    rank = node.inputs[0].ty.ndim
    return range(node.attributes.get("axis", -1) % rank, rank)


@converts("LayerNormalization")
def _layer_norm(node: Node) -> Any:
    x, gain, shift = node.inputs[:3]
    axes = _last_axes(node)
    whole = all(shape_of(t) == shape_of(x)[axes[0] :] for t in (gain, shift) if t is not None)
    if whole and len(node.proto.output) == 1:
        return node.by_tvm(axis=list(axes)).fields[0]
    mean, centred, variance = _moments(node, x, axes)
    inverse = _inverse_spread(node, variance)
    result = op.multiply(op.multiply(centred, inverse), gain)
    return relax.Tuple([result if shift is None else op.add(result, shift), mean, inverse])


@converts("RMSNormalization")
def _rms_norm(node: Node) -> Any:
    x, gain = node.inputs
    square = node.emit(op.mean(op.multiply(x, x), list(_last_axes(node)), keepdims=True))
    return op.multiply(op.multiply(x, _inverse_spread(node, square)), gain)


@converts("MeanVarianceNormalization")
def _standardize(node: Node) -> Any:
    _, centred, variance = _moments(node, node.inputs[0], node.attributes.get("axes", (0, 2, 3)))
    return op.divide(centred, op.add(op.sqrt(variance), like(1e-9, variance)))
