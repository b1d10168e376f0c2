"""Works out how schedules divide a product into tiles and chunks, for many schedules at once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from autosched.backends.cpu.dot_instructions import DotInstruction
from autosched.spaces.space import Columns
from autosched.workloads.sizes import ceil_div, round_up

Instructions = Mapping[int, DotInstruction]  # By the value of their knob.


class Sizes(NamedTuple):
    """Describes the matrices, with one value for each point or one for all."""

    groups: int
    points: Any
    rows: Any
    depth: Any  # It is padded to whole steps.
    columns: Any


def of_instruction(
    instructions: Instructions, knobs: Columns, value: Callable[[DotInstruction], Any]
) -> Any:
    """Returns a property of each point's instruction."""
    values = np.array([value(dot) for dot in instructions.values()])
    return values[np.searchsorted(list(instructions), knobs["instruction"])]


@dataclass(frozen=True)
class Blocking:
    """Each of its properties has one value for each point."""

    sizes: Sizes
    knobs: Columns
    instructions: Instructions
    lanes: int
    most_threads: int

    def of_instruction(self, value: Callable[[DotInstruction], Any]) -> Any:
        return of_instruction(self.instructions, self.knobs, value)

    @cached_property
    def threads(self) -> Any:
        return np.where(self.knobs["threaded"], self.most_threads, 1)

    @cached_property
    def row_tiles(self) -> Any:
        return ceil_div(self.sizes.rows, self.knobs["tile_pixels"])

    @cached_property
    def column_tiles(self) -> Any:
        return ceil_div(self.sizes.columns, self.knobs["tile_vectors"] * self.lanes)

    @cached_property
    def column_chunks(self) -> Any:
        return np.where(self.knobs["split_filters"], np.minimum(self.threads, self.column_tiles), 1)

    @cached_property
    def row_chunks(self) -> Any:
        sharing = ceil_div(self.threads, self.sizes.groups * self.column_chunks)
        chunks = round_up(ceil_div(self.row_tiles, self.knobs["tile_span"]), sharing)
        return np.minimum(self.row_tiles, chunks)

    @cached_property
    def row_bytes(self) -> Any:
        """Returns the bytes that one row takes in a panel."""
        itemsize = self.of_instruction(lambda dot: dot.broadcast.itemsize)
        return self.sizes.points * self.sizes.depth * itemsize
