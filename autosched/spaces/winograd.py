"""Gives the matrices of Winograd's F(m, 3) as short programs, for any device.

A tile of m x m results is A'[(G g G') * (B' d B)]A, for a filter g and (m + 2)^2 inputs d.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from autosched.spaces.program import PackingStep
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d

# Each also serves as its negative, beside zero and infinity. These keep the rounding error low.
_POINTS = {2: (1.0,), 4: (math.sqrt(0.5), math.sqrt(2)), 6: (1.0, 2.0, 0.5)}
TILE_SIZES = tuple(_POINTS)
_LEAST_CHANNELS = 8

Sum = tuple[tuple[float, int], ...]  # Factors, each with the number of an earlier value.


@dataclass(frozen=True)
class Transform:
    """Values are numbered from the inputs on. A sum begins with a factor of 1 where it has one."""

    sums: tuple[Sum, ...]
    results: tuple[int, ...]

    @property
    def operations(self) -> int:
        return sum(len(terms) - (terms[0][0] == 1) for terms in self.sums)


def suits_winograd(workload: Workload) -> bool:
    return (
        isinstance(workload, Conv2d)
        and (workload.kernel, workload.stride, workload.dilation) == ((3, 3), (1, 1), (1, 1))
        and workload.groups == 1
        and min(workload.channels, workload.filters) >= _LEAST_CHANNELS
    )


def _points(tile: int) -> list[float]:
    return [0.0, *(sign * point for point in _POINTS[tile] for sign in (1, -1))]


def _sum(terms: list[tuple[float, int]]) -> Sum:
    rounded = ((round(float(factor), 12), value) for factor, value in terms)
    return tuple(sorted((term for term in rounded if term[0]), key=lambda term: term[0] != 1))


@cache
def input_transform(tile: int) -> Transform:
    """Returns B'. The rows of two opposite points share their even and their odd half."""
    points = _points(tile)
    side = tile + 2

    def row(left_out: float | None) -> list[tuple[float, int]]:
        factors = np.poly([point for point in points if point != left_out])[::-1]
        return [(factor, power) for power, factor in enumerate(factors)]

    sums = [_sum(row(0.0))]
    results = [side]
    for point in _POINTS[tile]:
        even = side + len(sums)
        sums += [_sum(row(point)[::2]), _sum(row(point)[1::2])]
        sums += [((1, even), (1, even + 1)), ((1, even), (-1, even + 1))]
        results += [even + 2, even + 3]
    return Transform((*sums, _sum(row(None))), (*results, side + len(sums)))


@cache
def output_transform(tile: int) -> Transform:
    """Returns A'. Even rows take the sum of two opposite points, and odd rows their difference."""
    side = tile + 2
    pairs = range(len(_POINTS[tile]))
    sums: list[Sum] = [((1, 1 + 2 * n), (sign, 2 + 2 * n)) for n in pairs for sign in (1, -1)]
    first = side + len(sums)
    for power in range(tile):
        terms = [(_POINTS[tile][n] ** power, side + 2 * n + power % 2) for n in pairs]
        if power == 0:
            terms.append((1, 0))  # Only the first row takes the point at zero.
        if power == tile - 1:
            terms.append((1, side - 1))  # Only the last takes the point at infinity.
        sums.append(_sum(terms))
    return Transform(tuple(sums), tuple(range(first, first + tile)))


def weight_steps(tile: int) -> list[PackingStep]:
    """Returns the steps from OIHW weights to [filter and channel][point], with (m + 2)^2 points."""
    points = _points(tile)
    rows = [np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points]
    one_axis = np.array([*rows, [0, 0, 1]])
    both_axes = np.kron(one_axis, one_axis).T
    return [("reshape", (-1, 9)), ("matmul", tuple(map(tuple, both_axes.tolist())))]
