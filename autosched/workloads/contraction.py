"""Puts convolutions and matrix products in one form: a sum of products of two operands."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from autosched.workloads.conv2d import Conv2d
from autosched.workloads.matmul import Dense, Matmul
from autosched.workloads.tensor import DType
from autosched.workloads.transposed import TENSORS, Transposed

# These give the letter in a tensor's order that each axis of a convolution belongs to.
_IMAGE_LETTERS = {"g": "c", "f": "c", "y": "h", "x": "w"}
_CONV_LETTERS = {
    "data": _IMAGE_LETTERS,
    "weights": {"g": "o", "f": "o", "c": "i", "r": "h", "s": "w"},
    "output": _IMAGE_LETTERS,
}


@dataclass(frozen=True)
class Dimension:
    """Describes one dimension of an operand.

    Its index is `offset` plus each axis's index times that axis's factor.
    """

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


def contraction_of(workload: Conv2d | Matmul | Transposed) -> Contraction:
    if isinstance(workload, Transposed):
        return _reordered(contraction_of(workload.operation), workload)
    return _convolution(workload) if isinstance(workload, Conv2d) else _product(workload)


def _reordered(usual: Contraction, workload: Transposed) -> Contraction:
    """Puts each tensor's dimensions in the order in which it is stored."""

    def place(tensor: str, axis: str) -> int:
        letters = _CONV_LETTERS[tensor] if isinstance(workload.operation, Conv2d) else {}
        return workload.orders[TENSORS.index(tensor)].index(letters.get(axis, axis))

    spatial = sorted(usual.spatial.items(), key=lambda item: place("output", item[0]))
    operands = {
        name: tuple(sorted(dimensions, key=lambda each: place(name, each.factors[0][0])))
        for name, dimensions in usual.operands.items()
    }
    return replace(usual, spatial=dict(spatial), operands=operands)


def _plain(extents: Mapping[str, int], axes: str) -> tuple[Dimension, ...]:
    return tuple(Dimension(extents[axis], ((axis, 1),)) for axis in axes if axis in extents)


def _convolution(conv: Conv2d) -> Contraction:
    """Returns a convolution's contraction.

    Its spatial axes are batch n, groups g, filters f, rows y and columns x. It reduces over
    channels c, window rows r and window columns s.
    """
    pixels = dict(zip("yx", conv.out_image, strict=True))
    window = dict(zip("rs", conv.kernel, strict=True))
    image = tuple(
        Dimension(
            extent=conv.image[axis],
            factors=((pixel, conv.stride[axis]), (tap, conv.dilation[axis])),
            offset=-conv.padding[axis],
        )
        for axis, (pixel, tap) in enumerate(zip("yx", "rs", strict=True))
    )
    if conv.depthwise:
        spatial = {"n": conv.batch, "f": conv.filters, **pixels}
        operands = {
            "data": _plain(spatial, "nf") + image,
            "weights": _plain(spatial | window, "frs"),
        }
        return Contraction(spatial, window, operands, bias_axes=("f",), dtype=conv.dtype)
    groups = {"g": conv.groups} if conv.groups > 1 else {}
    spatial = {"n": conv.batch, **groups, "f": conv.group_filters, **pixels}
    reduced = {"c": conv.group_channels, **window}
    extents = spatial | reduced
    operands = {"data": _plain(extents, "ngc") + image, "weights": _plain(extents, "gfcrs")}
    return Contraction(
        spatial,
        reduced,
        operands,
        bias_axes=(*groups, "f"),
        dtype=conv.dtype,
        untiled=tuple(groups),
    )


def _product(product: Matmul) -> Contraction:
    """Returns a product's contraction, over batch b, rows m and columns n, with depth k."""
    batch = {} if isinstance(product, Dense) else {"b": product.batch}
    spatial = {**batch, "m": product.rows, "n": product.columns}
    reduced = {"k": product.depth}
    extents = spatial | reduced
    operands = {"data": _plain(extents, "bmk"), "weights": _plain(extents, "bkn")}
    return Contraction(spatial, reduced, operands, bias_axes=("n",), dtype=product.dtype)
