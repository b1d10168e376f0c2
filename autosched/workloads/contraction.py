"""Convolutions and matrix products in one form: a sum of products of two operands."""

from collections.abc import Mapping
from dataclasses import dataclass

from autosched.workloads.conv2d import Conv2d
from autosched.workloads.matmul import Dense, Matmul
from autosched.workloads.tensor import DType


@dataclass(frozen=True)
class Dimension:
    """Of an operand. Its index is `offset` plus each axis's index times that axis's factor."""

    extent: int
    factors: tuple[tuple[str, int], ...]
    offset: int = 0


@dataclass(frozen=True)
class Contraction:
    spatial: Mapping[str, int]  # The output's axes, in order.
    reduced: Mapping[str, int]  # A split reduction divides the first.
    operands: Mapping[str, tuple[Dimension, ...]]
    bias_axes: tuple[str, ...]
    dtype: DType
    untiled: tuple[str, ...] = ()  # Spatial axes of which each block takes one index.


def contraction_of(workload: Conv2d | Matmul) -> Contraction:
    return _convolution(workload) if isinstance(workload, Conv2d) else _product(workload)


def _plain(extents: Mapping[str, int], axes: str) -> tuple[Dimension, ...]:
    return tuple(Dimension(extents[axis], ((axis, 1),)) for axis in axes if axis in extents)


def _convolution(conv: Conv2d) -> Contraction:
    """Batch n, groups g, filters f, rows y, columns x; channels c, window rows r and columns s."""
    pixels, window = (
        dict(zip(a, b, strict=True)) for a, b in (("yx", conv.out_image), ("rs", conv.kernel))
    )
    image = tuple(
        Dimension(
            conv.image[n], ((pixel, conv.stride[n]), (tap, conv.dilation[n])), -conv.padding[n]
        )
        for n, (pixel, tap) in enumerate(zip("yx", "rs", strict=True))
    )
    if conv.depthwise:
        spatial = {"n": conv.batch, "f": conv.filters, **pixels}
        operands = {
            "data": _plain(spatial, "nf") + image,
            "weights": _plain(spatial | window, "frs"),
        }
        return Contraction(spatial, window, operands, ("f",), conv.dtype)
    groups = {"g": conv.groups} if conv.groups > 1 else {}
    spatial = {"n": conv.batch, **groups, "f": conv.group_filters, **pixels}
    reduced = {"c": conv.group_channels, **window}
    extents = spatial | reduced
    operands = {"data": _plain(extents, "ngc") + image, "weights": _plain(extents, "gfcrs")}
    return Contraction(spatial, reduced, operands, (*groups, "f"), conv.dtype, tuple(groups))


def _product(product: Matmul) -> Contraction:
    """Batch b, rows m, columns n; depth k."""
    batch = {} if isinstance(product, Dense) else {"b": product.batch}
    spatial, reduced = {**batch, "m": product.rows, "n": product.columns}, {"k": product.depth}
    extents = spatial | reduced
    operands = {"data": _plain(extents, "bmk"), "weights": _plain(extents, "bkn")}
    return Contraction(spatial, reduced, operands, ("n",), product.dtype)
