"""Works out what a tiled schedule's knobs imply, in closed form, for many points or for one."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from autosched.devices.gpu import MOST_BLOCK, MOST_GRID, MOST_THREADS, Gpu
from autosched.spaces.multilevel import SPATIAL_LEVELS, Binding
from autosched.workloads.contraction import Contraction, Dimension
from autosched.workloads.sizes import ceil_div

WIDEST_FETCH = 4  # Elements.
MOST_UNROLLED_FETCHES = 32
_BOOKKEEPING_REGISTERS = 26

Number = Any  # An integer, or an array with one for each point.


class Tiling:
    def __init__(self, problem: Contraction, knobs: Mapping[str, Number]) -> None:
        self.problem = problem
        self.knobs = knobs
        self.extents = {**problem.spatial, **problem.reduced}
        self.tile = {
            axis: math.prod(self.level(axis, level) for level in SPATIAL_LEVELS)
            for axis in self.extents
        }
        # Blocks along a spatial axis, and steps along a reduced one.
        self.count = {axis: ceil_div(size, self.tile[axis]) for axis, size in self.extents.items()}
        self.split_axis = next(iter(problem.reduced))
        self.split = knobs["split"]
        self.count[self.split_axis] = ceil_div(self.count[self.split_axis], self.split)

    def level(self, axis: str, level: str) -> Number:
        return self.knobs.get(f"{axis}_{level}", 1)

    def owned(self, axis: str) -> Number:
        """Returns how many indices of an axis one thread goes through in one step."""
        return self.tile[axis] // self.level(axis, "threads")

    def covered(self, axis: str) -> Number:
        """Returns the extent of an axis, with its tail."""
        return self.count[axis] * self.tile[axis] * (self.split if axis == self.split_axis else 1)

    @cached_property
    def threads(self) -> Number:
        return math.prod(self.level(axis, "threads") for axis in self.problem.spatial)

    @cached_property
    def blocks(self) -> Number:
        return math.prod(self.count[axis] for axis in self.problem.spatial) * self.split

    @cached_property
    def steps(self) -> Number:
        return math.prod(self.count[axis] for axis in self.problem.reduced)

    @cached_property
    def accumulators(self) -> Number:
        return math.prod(map(self.owned, self.problem.spatial))

    @cached_property
    def step_terms(self) -> Number:
        return math.prod(self.tile[axis] for axis in self.problem.reduced)

    @cached_property
    def staged(self) -> dict[str, "Staged"]:
        return {name: Staged(self, name) for name in self.problem.operands}

    @cached_property
    def shared_bytes(self) -> Number:
        return self.problem.dtype.itemsize * sum(
            staged.padded_size for staged in self.staged.values()
        )

    @cached_property
    def registers(self) -> Number:
        """Estimates a thread's registers: its sums, their operands, and the tile on its way."""
        operands = sum(staged.held for staged in self.staged.values())
        ahead = sum(staged.rounds * (staged.width + 1) for staged in self.staged.values())
        return (
            _BOOKKEEPING_REGISTERS + self.accumulators + operands + self.knobs["prefetch"] * ahead
        )

    def launch_axes(self) -> tuple[list[str], list[str], list[str]]:
        """Returns the spatial axes that share x, y and z. It takes one point only."""
        *rest, before, last = self.problem.spatial
        return {
            Binding.FUSED: ([*rest, before, last], [], []),
            Binding.LAST_ON_X: ([last], [before], rest),
            Binding.LAST_ON_Y: ([before], [last], rest),
        }[self.knobs["binding"]]

    def launch(self) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """Returns the grid and the block. It takes one point only."""
        groups = self.launch_axes()
        grid_x, grid_y, grid_z = (math.prod(self.count[axis] for axis in axes) for axes in groups)
        width, height, depth = (
            math.prod(self.level(axis, "threads") for axis in axes) for axes in groups
        )
        return (grid_x * self.split, grid_y, grid_z), (width, height, depth)

    def broken_limit(self, gpu: Gpu) -> str | None:
        """Says why one point cannot be launched. Spilling registers is slow, but is no reason."""
        grid, block = self.launch()
        if self.threads > MOST_THREADS or any(np.greater(block, MOST_BLOCK)):
            return f"a block of {block} threads is too large"
        if any(np.greater(grid, MOST_GRID)):
            return f"a grid of {grid} blocks is too large"
        if self.shared_bytes > gpu.shared_bytes_per_block:
            return f"{self.shared_bytes} bytes of shared memory are too many"
        return None


class Staged:
    """Describes the box of one operand that a block copies to shared memory for each step."""

    def __init__(self, tiling: Tiling, name: str) -> None:
        self.tiling = tiling
        self.name = name
        self.dimensions = tiling.problem.operands[name]
        self.gaps = [self._gap(dimension) for dimension in self.dimensions]
        self.box = [
            self.reach(dimension, tiling.tile) // gap + 1
            for dimension, gap in zip(self.dimensions, self.gaps, strict=True)
        ]
        self.size = math.prod(self.box)
        # Threads that read one column of reduced rows would meet in a bank: `pad` staggers them.
        self.row = 1
        for dimension, side in zip(self.dimensions[::-1], self.box[::-1], strict=True):
            if dimension.factors[0][0] not in tiling.problem.reduced:
                break
            self.row = self.row * side
        self.pad = tiling.knobs["pad"] * (self.row > 1)
        self.padded_size = self.size + self.size // self.row * self.pad

    @staticmethod
    def reach(dimension: Dimension, spans: Mapping[str, Number]) -> Number:
        return sum((spans[axis] - 1) * factor for axis, factor in dimension.factors)

    def _gap(self, dimension: Dimension) -> Number:
        """Returns how far apart in the tensor two neighbours in the box lie.

        With one tap a step, a strided window needs only every so many pixels.
        """
        if len(dimension.factors) == 1:
            return 1
        (_, stride), (tap, _) = dimension.factors
        gathers = self.tiling.knobs["gather"] * (self.tiling.tile[tap] == 1)
        return 1 + (stride - 1) * gathers

    @cached_property
    def strides(self) -> dict[str, Number]:
        """Returns the shared elements between two neighbours along each axis."""
        strides: dict[str, Number] = {}
        below = 1
        past_rows = False
        for dimension, side, gap in zip(
            self.dimensions[::-1], self.box[::-1], self.gaps[::-1], strict=True
        ):
            past_rows |= dimension.factors[0][0] in self.tiling.problem.spatial
            padded = below + past_rows * (below // self.row) * self.pad
            strides |= {axis: padded * factor // gap for axis, factor in dimension.factors}
            below = below * side
        return strides

    @cached_property
    def _contiguity(self) -> tuple[Number, Number]:
        """Returns the length of a stretch, and the alignment that a vector can count on."""
        tiling = self.tiling
        stretch: Number = 1
        alignment: Number = 0
        whole_so_far: Number = True
        for dimension, side, gap in zip(
            self.dimensions[::-1], self.box[::-1], self.gaps[::-1], strict=True
        ):
            # The box can begin, end, or leave the tensor only at a multiple of this.
            edges = np.gcd(np.gcd(side, dimension.extent), dimension.offset)
            fixed = (dimension.offset == 0) & (gap == 1)
            for axis, factor in dimension.factors:
                moves = tiling.covered(axis) > tiling.tile[axis]
                edges = np.gcd(edges, moves * tiling.tile[axis] * factor)
                fixed = fixed & (moves == 0)
            alignment = np.where(whole_so_far, stretch * np.where(gap == 1, edges, 1), alignment)
            stretch = np.where(whole_so_far & (gap == 1), stretch * side, stretch)
            whole_so_far = whole_so_far & fixed & (side == dimension.extent)
        return stretch, np.gcd(alignment, np.where(self.pad, self.row, 0))

    @property
    def stretch(self) -> Number:
        """Returns how many elements of the box lie side by side in global memory."""
        return self._contiguity[0]

    @cached_property
    def widest(self) -> Number:
        """Returns the widest vector that is always aligned and never straddles a tensor's edge."""
        return np.gcd(self._contiguity[1], WIDEST_FETCH)

    @cached_property
    def width(self) -> Number:
        return np.gcd(self.widest, self.tiling.knobs[f"fetch_{self.name}"])

    @cached_property
    def rounds(self) -> Number:
        return ceil_div(self.size, self.width * self.tiling.threads)

    @cached_property
    def held(self) -> Number:
        """Returns how many elements one thread needs for one term of all its sums."""
        spatial = (axis for axis in self.strides if axis in self.tiling.problem.spatial)
        return math.prod(map(self.tiling.owned, spatial))
