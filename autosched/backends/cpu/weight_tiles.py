"""Packs weights in the order that a core reads them, padded with zeros."""

import math
from dataclasses import dataclass

from autosched.spaces.program import Packing, PackingStep
from autosched.workloads.sizes import ceil_div


@dataclass(frozen=True)
class FilterTiles(Packing):
    """Packs OIHW weights as [group][filter tile][depth block][row][column][channel][filter].

    A bias is packed as weights with one channel.
    """

    groups: int
    tile_filters: int
    depth: int = 1

    def steps(self, shape: tuple[int, ...]) -> list[PackingStep]:
        filters = shape[0] // self.groups
        channels = math.prod(shape[1:2])
        taps = math.prod(shape[2:])
        missing = (0, -filters % self.tile_filters, -channels % self.depth, 0)
        steps: list[PackingStep] = []
        if any(missing):
            steps += [("reshape", (self.groups, filters, channels, taps)), ("pad", missing)]
        tiles = (-1, self.tile_filters, ceil_div(channels, self.depth), self.depth, taps)
        return [*steps, ("reshape", tiles), ("transpose", (0, 2, 4, 3, 1))]


@dataclass(frozen=True)
class ColumnTiles(Packing):
    """Packs a matrix as [column tile][row][column]."""

    tile_columns: int

    def steps(self, shape: tuple[int, ...]) -> list[PackingStep]:
        missing = (0, -shape[1] % self.tile_columns)
        padding: list[PackingStep] = [("pad", missing)] if any(missing) else []
        tiles = (shape[0], -1, self.tile_columns)
        return [*padding, ("reshape", tiles), ("transpose", (1, 0, 2))]
