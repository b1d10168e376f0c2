"""Works out where a sketch's blocks can be computed, and how much of them is then repeated."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from autosched.sketches.knobs import AT_ROOT, FIRST_LOOP, INLINED, Location, Tile
from autosched.sketches.nest import Access, Nest, accesses_of
from autosched.sketches.outline import Block, Outline
from autosched.sketches.spacings import spacings_of
from autosched.spaces.space import Columns


class Placed(NamedTuple):
    nest: Nest  # Its loops run over as much as it computes at once.
    location: np.ndarray
    repeats: np.ndarray  # How many times each of its elements is computed.


class Placement:
    """Knows each block's consumers, and its host: the block in whose loops it may be computed."""

    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self.blocks = list(outline.blocks.values())
        self.accesses = {block: accesses_of(outline, block) for block in self.blocks}
        self.spacings = list(spacings_of(outline.expression, outline.expression.heaviest))
        decisions = outline.decisions.values()
        self.locations = {d.block: d.name for d in decisions if isinstance(d, Location)}

    @cached_property
    def consumers(self) -> dict[Block, list[tuple[Block, Access]]]:
        return {
            block: [
                (later, load)
                for later in self.blocks[number + 1 :]
                for load in self.accesses[later][1:]
                if load.tensor == self.accesses[block][0].tensor
            ]
            for number, block in enumerate(self.blocks)
        }

    @cached_property
    def hosts(self) -> dict[Block, Block | None]:
        """Returns each block's host, which is itself if it stays put, and None for several."""
        hosts: dict[Block, Block | None] = {}
        for block in reversed(self.blocks):
            theirs = {hosts[consumer] for consumer, _ in self.consumers[block]}
            if not theirs or not (block.is_inlined or block.name in self.locations):
                hosts[block] = block
            else:
                hosts[block] = theirs.pop() if len(theirs) == 1 else None
        return hosts

    @property
    def choices(self) -> dict[str, Iterable[int]]:
        choices: dict[str, Iterable[int]] = {}
        for name, knob in self.locations.items():
            block = self.outline.blocks.get(name)
            host = self.hosts[block] if block else None
            loops = len(host.loops) if host and host is not block else 0
            # The parts of a factored sum are made at the root, or for one result at a time.
            choices[knob] = range(FIRST_LOOP + loops) if block else (AT_ROOT, FIRST_LOOP)
        return choices

    @property
    def inlined_zeros(self) -> dict[str, int]:
        """Returns the knobs that inline each stage through which the spaced zeros pass."""
        sources = {name for spacing in self.spacings for name in spacing.sources}
        return {knob: INLINED for name, knob in self.locations.items() if name in sources}

    @cached_property
    def _innermost_factors(self) -> dict[str, str]:
        """Returns the knob of the innermost factor of each axis of the heaviest stage."""
        main = self.outline.expression.heaviest
        axes = {f"{main.name}.{axis}": axis for axis in main.axes}
        tiles = (tile for tile in self.outline.decisions.values() if isinstance(tile, Tile))
        return {axes[t.name]: knob for t in tiles if t.name in axes for knob in t.knobs[-1:]}

    @property
    def tile_sides(self) -> list[str]:
        """Returns the knobs that shape the heaviest stage's innermost tile of results."""
        spatial = self.outline.expression.heaviest.spatial_axes
        return [knob for axis, knob in self._innermost_factors.items() if axis in spatial]

    @property
    def whole_periods(self) -> dict[str, int]:
        """Returns the knobs that make the innermost tile as long as each spacing's period."""
        periods = {axis: spacing.period for spacing in self.spacings for axis in spacing.axes}
        factors = self._innermost_factors
        return {knob: periods[axis] for axis, knob in factors.items() if axis in periods}

    def nests(self, knobs: Columns) -> dict[Block, Nest]:
        return {block: Nest(block, self.accesses[block], knobs) for block in self.blocks}

    def location(self, block: Block, knobs: Columns) -> np.ndarray:
        if block.name in self.locations:
            return knobs[self.locations[block.name]]
        return np.full(len(knobs["sketch"]), INLINED if block.is_inlined else AT_ROOT)

    def repaired(self, knobs: Columns) -> dict[str, np.ndarray]:
        """Returns the locations that TVM would move these to, so that no two points are one."""
        nests = self.nests(knobs)
        fitted = {
            knob: np.where(knobs[knob] < FIRST_LOOP, AT_ROOT, FIRST_LOOP)
            for name, knob in self.locations.items()
            if name not in self.outline.blocks
        }
        deepest: dict[Block, np.ndarray] = {}  # The furthest in that its producers can go.
        for block in reversed(self.blocks):
            host, location = self.hosts[block], self.location(block, knobs)
            if host is block:
                deepest[block] = _deepest_loop(nests[block]) + FIRST_LOOP
                if block.name in self.locations:
                    fitted[self.locations[block.name]] = np.full_like(location, AT_ROOT)
                continue
            limit = np.min([deepest[consumer] for consumer, _ in self.consumers[block]], axis=0)
            placed = np.full_like(location, AT_ROOT)
            if host:
                nest = nests[host]
                loop = nest.last_where(
                    nest.places <= np.minimum(location, limit)[:, None] - FIRST_LOOP
                )
                placed = np.where(loop < 0, AT_ROOT, loop + FIRST_LOOP)
            assert block.stage
            is_inlined = (location == INLINED) & (not block.stage.reduced)
            deepest[block] = np.where(is_inlined, limit, placed)
            if block.name in self.locations:
                fitted[self.locations[block.name]] = np.where(is_inlined, INLINED, placed)
        return fitted

    def placed(self, knobs: Columns) -> dict[Block, Placed]:
        """Returns each block as it runs where the knobs put it."""
        nests = self.nests(knobs)
        placed: dict[Block, Placed] = {}
        needed: dict[Block, np.ndarray] = {}  # How much of its axes each depth of its host needs.
        for block in reversed(self.blocks):
            host, nest = self.hosts[block], nests[block]
            location = self.location(block, knobs)
            if host is block or host is None:
                needed[block] = nest.covered
                placed[block] = Placed(nest, location, np.ones(len(location)))
                continue
            needed[block] = self._needed(nest, needed)
            depth = np.where(location < FIRST_LOOP, 0, location - FIRST_LOOP + 1)
            region = nest.at(needed[block], depth)
            in_loops = region.prod(axis=1) * nest.at(nests[host].outside, depth)
            consumers = (placed[consumer] for consumer, _ in self.consumers[block])
            inlined = sum(each.repeats * each.nest.stage.steps for each in consumers)
            steps = np.where(location == INLINED, inlined, in_loops)
            if not block.is_factored:
                nest = nest.narrowed(region)
            placed[block] = Placed(nest, location, steps / nest.stage.steps)
        return dict(reversed(placed.items()))

    def _needed(self, nest: Nest, needed: Mapping[Block, np.ndarray]) -> np.ndarray:
        spans = [load.spans(needed[consumer]) for consumer, load in self.consumers[nest.block]]
        as_declared = np.argsort(self.outline.dimensions(nest.store.tensor))
        region = np.max(spans, axis=0)[..., as_declared]
        reduced = np.broadcast_to(nest.stage.reduced, (*region.shape[:2], len(nest.stage.reduced)))
        return np.concatenate([region, reduced], axis=2)


def _deepest_loop(nest: Nest) -> np.ndarray:
    """Returns the last loop that TVM offers. It stops at a spatial loop inside a reduction."""
    runs = nest.extents > 1
    in_reduction = np.maximum.accumulate(runs & nest.reduces, axis=1)
    is_offered = ~np.maximum.accumulate(in_reduction & runs & ~nest.reduces, axis=1)
    last_spatial = np.flatnonzero(~nest.reduces[:-1]).max(initial=-1)
    return nest.last_where(is_offered & (nest.places <= last_spatial))
