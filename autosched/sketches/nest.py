"""Works out what a block's loops cover and touch, for many points at once."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autosched.sketches.outline import Block, Outline
from autosched.spaces.space import Columns
from autosched.workloads.expression.evaluate import linear_form, value_of
from autosched.workloads.expression.terms import Index, Load, Stage, Term, indices_in, is_position

_SLOPE_SAMPLES = 64


@dataclass(frozen=True)
class Access:
    """Describes one load or store. Its dimensions are in the order in which they lie."""

    tensor: str
    shape: np.ndarray
    slopes: np.ndarray  # How far each dimension's index moves for a step along each axis.
    itemsize: int

    @cached_property
    def strides(self) -> np.ndarray:
        """Returns the elements that it moves for a step along each axis."""
        sizes_inside = np.cumprod(self.shape[::-1])[::-1] / self.shape
        return np.asarray(sizes_inside @ self.slopes)

    def spans(self, covered: np.ndarray) -> np.ndarray:
        """Returns how much of each dimension it touches, given how much of each axis runs."""
        return np.minimum(self.shape, 1 + (covered - 1) @ self.slopes.T)

    def touched_bytes(self, covered: np.ndarray, line_bytes: int = 1) -> np.ndarray:
        """Returns the bytes that it touches, counted in whole lines."""
        spans = self.spans(covered)
        if not len(self.shape):
            return np.full(covered.shape[:-1], self.itemsize)
        # Whole rows lie end to end, so only a part of one wastes the rest of a line.
        row = spans[..., -1] * self.itemsize
        row = np.where(spans[..., -1] < self.shape[-1], np.ceil(row / line_bytes) * line_bytes, row)
        return np.asarray(spans[..., :-1].prod(axis=-1) * row)

    def occupied_bytes(self, covered: np.ndarray, line_bytes: int, way_bytes: int) -> np.ndarray:
        """Returns how much of a cache it fills. Rows a power of two apart share few of its sets."""
        row_bytes = int(self.shape[-1]) * self.itemsize if len(self.shape) > 1 else line_bytes
        return self.touched_bytes(covered, max(line_bytes, math.gcd(row_bytes, way_bytes)))


def accesses_of(outline: Outline, block: Block) -> list[Access]:
    """Returns the block's store, and then its loads."""
    stage = block.stage
    assert stage
    is_copy = stage not in outline.expression.stages
    store = Load(stage.name, tuple(map(Index, stage.spatial_axes)))
    accesses = []
    for number, load in enumerate([store, *stage.loads]):
        tensor = outline.expression.tensors[load.tensor]
        is_packed = not number or load.tensor not in outline.expression.inputs
        is_packed |= not is_copy and bool(outline.packing and stage is outline.packing.stage)
        order = outline.dimensions(load.tensor) if is_packed else list(range(len(tensor.shape)))
        slopes = [_slopes(load.indices[place], stage, tensor.shape[place]) for place in order]
        accesses.append(
            Access(
                tensor=load.tensor,
                shape=np.array([tensor.shape[place] for place in order], np.float32),
                slopes=np.array(slopes, np.float32).reshape(len(order), len(stage.axes)),
                itemsize=tensor.dtype.itemsize,
            )
        )
    return accesses


def _slopes(index: Term, stage: Stage, size: int) -> list[float]:
    if form := linear_form(index, stage.axes):
        return [abs(form[1].get(axis, 0)) for axis in stage.axes]
    used = indices_in(index)
    if not is_position(index):  # An index that is read from a tensor may jump anywhere.
        return [size * (axis in used) for axis in stage.axes]
    slopes = []
    for axis, extent in stage.axes.items():
        steps = np.arange(min(extent, _SLOPE_SAMPLES))
        places = value_of(index, dict.fromkeys(stage.axes, 0) | {axis: steps})
        slopes.append(float(np.ptp(places)) / max(1, len(steps) - 1))
    return slopes


class Nest:
    """Holds a block's loops at many points. A row is a point, and a column a loop or a depth."""

    def __init__(self, block: Block, accesses: list[Access], knobs: Columns) -> None:
        assert block.stage
        self._knobs = knobs
        self.block = block
        self.stage = block.stage
        self.store, *self.loads = self.accesses = accesses
        self.rows = np.arange(len(knobs["sketch"]))
        # A loop of one step ends the nest, so that a scalar has one too.
        self.extents = np.ones((len(self.rows), len(block.loops) + 1), np.float32)
        for column, loop in enumerate(block.loops):
            self.extents[:, column] = loop.extent(knobs)
        self.reduces = np.array([*(loop.reduces for loop in block.loops), False])
        self.places = np.arange(len(self.reduces))

    def narrowed(self, region: np.ndarray) -> "Nest":
        """Returns the nest of a block with a loop for each axis, run over so much of each."""
        narrow = Nest(self.block, self.accesses, self._knobs)
        for column, loop in enumerate(self.block.loops):
            narrow.extents[:, column] = np.ceil(
                region[:, list(self.stage.axes).index(loop.axes[0])]
            )
        return narrow

    @cached_property
    def steps(self) -> np.ndarray:
        return np.asarray(self.extents.prod(axis=1))

    @cached_property
    def outside(self) -> np.ndarray:
        """Returns how often the loops outside each depth run what is inside it."""
        return np.asarray(np.cumprod(self.extents, axis=1) / self.extents)

    @cached_property
    def covered(self) -> np.ndarray:
        """Returns how much of each axis the loops from each depth inwards run over."""
        return self.covered_by(np.ones(len(self.places), bool))

    def covered_by(self, counted: np.ndarray) -> np.ndarray:
        axes = list(self.stage.axes)
        sizes = list(self.stage.axes.values())
        covered = np.ones((len(self.rows), len(self.places), len(axes)), np.float32)
        for place, loop in reversed(list(enumerate(self.block.loops))):
            covered[:, place] = covered[:, place + 1]
            steps = self.extents[:, place] if counted[place] else 1
            for number in map(axes.index, reversed(loop.axes)):
                before = covered[:, place, number].copy()
                covered[:, place, number] = np.minimum(before * steps, sizes[number])
                steps = np.maximum(1, steps * before / covered[:, place, number])
        return covered

    def product(self, chosen: np.ndarray) -> np.ndarray:
        """Returns the product of the chosen loops' extents."""
        return np.asarray(np.where(chosen, self.extents, 1).prod(axis=1))

    def last_where(self, chosen: np.ndarray) -> np.ndarray:
        """Returns the innermost of the chosen loops that has several steps, or else -1."""
        return np.asarray(np.where(chosen & (self.extents > 1), self.places, -1).max(axis=1))

    def at(self, values: np.ndarray, depths: np.ndarray) -> np.ndarray:
        """Returns each point's value at its own depth."""
        return np.asarray(values[self.rows, depths])

    def strides(self, access: Access) -> np.ndarray:
        """Returns the elements that an access moves for a step along each loop's own axis."""
        axes = list(self.stage.axes)
        along = (access.strides[axes.index(loop.axes[-1])] for loop in self.block.loops)
        return np.array([*along, 0])

    def traffic_bytes(self, footprints: np.ndarray, fits: np.ndarray) -> np.ndarray:
        """Returns the bytes that come into a cache, given those that each depth touches.

        A loop's steps share their data if one step's `fits`.
        """
        fits = fits | (self.places == self.places[-1])
        depths = np.maximum(fits.argmax(axis=1) - 1, 0)
        return self.at(footprints * self.outside, depths)
