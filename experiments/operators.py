"""Defines six operators that have no template, in TE as a user would write them.

`scale` multiplies one size of each, and so its work.
"""

from collections.abc import Callable
from typing import Any

from tvm import te, topi


def conv3d(scale: int = 1) -> list[Any]:
    data = te.placeholder((1, 16, 8 * scale, 28, 28), name="data")
    weights = te.placeholder((32, 16, 3, 3, 3), name="weights")
    return [data, weights, topi.nn.conv3d_ncdhw(data, weights, 1, 1, 1, 1, "float32")]


def transposed_conv(scale: int = 1) -> list[Any]:
    """Returns a layer of DCGAN's generator."""
    data = te.placeholder((1, 128, 16, 16), name="data")
    weights = te.placeholder((128, 64 * scale, 4, 4), name="weights")
    output = topi.nn.conv2d_transpose_nchw(data, weights, (2, 2), 1, "float32", (0, 0))
    return [data, weights, output]


def l2_distance(scale: int = 1) -> list[Any]:
    queries = te.placeholder((256 * scale, 128), name="queries")
    points = te.placeholder((1024, 128), name="points")
    k = te.reduce_axis((0, 128), "k")

    def squared(i: Any, j: Any) -> Any:
        difference = queries[i, k] - points[j, k]
        return te.sum(difference * difference, axis=k)

    sums = te.compute((256 * scale, 1024), squared, name="sums")
    return [queries, points, te.compute(sums.shape, lambda i, j: te.sqrt(sums[i, j]), "distance")]


def bilinear(scale: int = 1) -> list[Any]:
    """Returns PyTorch's `Bilinear`, without its bias."""
    left = te.placeholder((64 * scale, 64), name="left")
    weights = te.placeholder((128, 64, 64), name="weights")
    right = te.placeholder((64 * scale, 64), name="right")
    i, j = (te.reduce_axis((0, 64), name) for name in "ij")

    def product(n: Any, o: Any) -> Any:
        return te.sum(left[n, i] * weights[o, i, j] * right[n, j], axis=[i, j])

    return [left, weights, right, te.compute((64 * scale, 128), product, name="bilinear")]


def frobenius_norm(scale: int = 1) -> list[Any]:
    matrices = te.placeholder((8 * scale, 256, 256), name="matrices")
    i, j = (te.reduce_axis((0, 256), name) for name in "ij")

    def squares(b: Any) -> Any:
        return te.sum(matrices[b, i, j] * matrices[b, i, j], axis=[i, j])

    sums = te.compute((8 * scale,), squares, name="sums")
    return [matrices, te.compute(sums.shape, lambda b: te.sqrt(sums[b]), name="norm")]


def min_plus(scale: int = 1) -> list[Any]:
    """Returns one step of all-pairs shortest paths."""
    first = te.placeholder((256 * scale, 384), name="first")
    second = te.placeholder((384, 384), name="second")
    k = te.reduce_axis((0, 384), "k")

    def shortest(i: Any, j: Any) -> Any:
        return te.min(first[i, k] + second[k, j], axis=k)

    return [first, second, te.compute((256 * scale, 384), shortest, name="shortest")]


OPERATORS: dict[str, Callable[[int], list[Any]]] = {
    define.__name__: define
    for define in (conv3d, transposed_conv, l2_distance, bilinear, frobenius_norm, min_plus)
}


def prim_func(name: str, scale: int = 1) -> Any:
    return te.create_prim_func(OPERATORS[name](scale))
