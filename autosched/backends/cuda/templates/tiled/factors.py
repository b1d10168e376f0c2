"""Lists the ways to split one axis into levels, with tails for awkward sizes."""

import math
from functools import lru_cache

import numpy as np

# A tile that does not divide its axis may add this share to it.
_MOST_TAIL = 0.2
_MOST_OWNED = 32
_LARGEST_TILE = 1024
_LARGEST_STEP = 256


def _tiles(extent: int, largest: int, *, tails: bool) -> list[int]:
    """Returns the divisors of an extent, and with `tails` the round sizes that waste little."""
    tiles = {size for size in range(1, min(extent, largest) + 1) if extent % size == 0}
    if tails:
        shifts = range(largest.bit_length())
        rounded = (size for shift in shifts for size in (1 << shift, 3 << shift) if size <= largest)
        tiles |= {size for size in rounded if -extent % size <= _MOST_TAIL * extent}
    return sorted(tiles)


def _splits(number: int, parts: int) -> list[tuple[int, ...]]:
    if parts == 1:
        return [(number,)]
    firsts = (first for first in range(1, number + 1) if number % first == 0)
    return [(first, *rest) for first in firsts for rest in _splits(number // first, parts - 1)]


@lru_cache(maxsize=1024)
def spatial_factors(extent: int) -> np.ndarray:
    """Returns rows of virtual threads, threads, and the outer and inner register tiles."""
    rows = [row for tile in _tiles(extent, _LARGEST_TILE, tails=True) for row in _splits(tile, 4)]
    return np.array([row for row in rows if math.prod(row) // row[1] <= _MOST_OWNED])


@lru_cache(maxsize=1024)
def reduced_factors(extent: int, *, tails: bool) -> np.ndarray:
    """Returns rows of the outer and inner parts of one step."""
    tiles = _tiles(extent, _LARGEST_STEP, tails=tails)
    return np.array([row for tile in tiles for row in _splits(tile, 2)])
