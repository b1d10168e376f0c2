"""Defines the spaces of convolutions and matrix products in the tiling of TVM's three tuners.

The grid of knobs is far too sparse to draw from. So points are drawn and changed a group at a
time: the levels of one axis together, from a table of its splits, or one other knob.
"""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property, partial

import numpy as np

from autosched.backends.cuda.cost import GpuCost
from autosched.backends.cuda.templates.split_sums import product_program
from autosched.backends.cuda.templates.tiled.code import tiled_kernel
from autosched.backends.cuda.templates.tiled.cost import tiled_cost
from autosched.backends.cuda.templates.tiled.default import default_drafts
from autosched.backends.cuda.templates.tiled.factors import reduced_factors, spatial_factors
from autosched.backends.cuda.templates.tiled.tiling import Tiling
from autosched.devices.gpu import (
    MOST_BLOCK_REGISTERS,
    MOST_GRID,
    MOST_THREAD_REGISTERS,
    MOST_THREADS,
)
from autosched.devices.machine import Machine
from autosched.errors import AutoschedError
from autosched.spaces.multilevel import REDUCED_LEVELS, SPATIAL_LEVELS, Binding, plain_knobs
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns, Space, distances, distinct
from autosched.workloads.base import Workload
from autosched.workloads.contraction import Contraction, contraction_of
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.matmul import BatchMatmul, Dense, Matmul
from autosched.workloads.sizes import round_up
from autosched.workloads.transposed import Transposed, untransposed

_MOST_SUMS = 128
_MOST_FETCHES = 64
# With no launch bound a thread may take every register, which only this many can afford.
_MOST_PORTABLE_THREADS = MOST_BLOCK_REGISTERS // (MOST_THREAD_REGISTERS + 1)
_SPLITS = (2, 3, 4, 6, 8, 12, 16, 32)
_OUTPUTS_THAT_FILL_AN_SM = 4096

_MOST_DRAWS = 8
_FALLBACK_POINTS = 512  # The default is picked from so many if no usual shape is valid.
_WALKING_POINTS = 128
# A mutation changes an axis's levels, or another knob, with these chances.
_AXIS_MUTATION = 0.25
_KNOB_MUTATION = 0.1
_ROWS_PER_OPTION = 24
_NEIGHBOURS_PER_GROUP = 10


class Tiled(Space):
    workload: Conv2d | Matmul | Transposed

    @cached_property
    def problem(self) -> Contraction:
        return contraction_of(self.workload)

    def tiling(self, schedule: Schedule) -> Tiling:
        return Tiling(self.problem, schedule.knobs)

    @cached_property
    def plain_knobs(self) -> dict[str, int]:
        return plain_knobs(self.problem)

    @cached_property
    def groups(self) -> dict[tuple[str, ...], np.ndarray]:
        """Returns the rows of values that each group of knobs can take."""
        problem = self.problem
        groups = {}
        for axis, extent in problem.spatial.items():
            if axis not in problem.untiled:
                names = tuple(f"{axis}_{level}" for level in SPATIAL_LEVELS)
                groups[names] = spatial_factors(extent)
        for axis, extent in problem.reduced.items():
            names = tuple(f"{axis}_{level}" for level in REDUCED_LEVELS)
            groups[names] = reduced_factors(extent, tails=axis not in "rs")
        outputs = math.prod(problem.spatial.values())
        small = outputs < _OUTPUTS_THAT_FILL_AN_SM * self.machine.device.sms
        depth = problem.reduced.get("c", problem.reduced.get("k", 1))
        operation = untransposed(self.workload)
        strided = isinstance(operation, Conv2d) and max(operation.stride) > 1
        singles = {
            "binding": [Binding.FUSED.value],
            "fetch_data": [1, 2, 4],
            "fetch_weights": [1, 2, 4],
            "gather": [0, 1] if strided else [0],
            "pad": [0, 1, 4],
            "portable": [0, 1],
            "prefetch": [0, 1],
            "split": [1, *(parts for parts in _SPLITS if small and 4 * parts <= depth)],
            "unroll": [16, 64, 256, 512, 1024],
        }
        return groups | {(name,): np.array(values)[:, None] for name, values in singles.items()}

    def _choices(self) -> Mapping[str, Iterable[int]]:
        return {
            name: column.tolist()
            for names, rows in self.groups.items()
            for name, column in zip(names, rows.T, strict=True)
        }

    def _valid(self, knobs: Columns) -> np.ndarray:
        problem = self.problem
        gpu = self.machine.device
        tiling = Tiling(problem, knobs)
        slots = round_up(tiling.threads, gpu.warp_size)
        tiled_outputs = math.prod(
            extent for axis, extent in problem.spatial.items() if axis not in problem.untiled
        )
        least_threads = min(gpu.warp_size // 2, tiled_outputs // 4)
        covered = tiling.covered(tiling.split_axis)
        valid = (
            (tiling.threads >= least_threads)
            & (tiling.threads <= np.where(knobs["portable"], _MOST_PORTABLE_THREADS, MOST_THREADS))
            & (tiling.accumulators <= _MOST_SUMS)
            & (tiling.registers <= np.minimum(MOST_THREAD_REGISTERS, MOST_BLOCK_REGISTERS // slots))
            & (tiling.shared_bytes <= gpu.shared_bytes_per_block)
            & (tiling.blocks <= MOST_GRID[0])
            # No part of a split is empty, and no knob is set that would change nothing.
            & (covered - covered // tiling.split < tiling.extents[tiling.split_axis])
            & ((knobs["portable"] == 0) | (knobs["split"] == 1))
            & ((knobs["prefetch"] == 0) | (tiling.steps > 1))
            & ((knobs["pad"] == 0) | (sum(s.pad for s in tiling.staged.values()) > 0))
            & ((knobs["gather"] == 0) | (math.prod(tiling.staged["data"].gaps) > 1))
        )
        for axis, extent in tiling.extents.items():
            valid &= tiling.tile[axis] < 2 * extent
        for name, staged in tiling.staged.items():
            valid &= (knobs[f"fetch_{name}"] <= staged.widest) & (staged.rounds <= _MOST_FETCHES)
        return np.asarray(valid)

    def _cost(self, knobs: Columns) -> GpuCost:
        return tiled_cost(Tiling(self.problem, knobs), self.machine.device)

    def _heuristic(self) -> dict[str, int]:
        """Returns the usual shape of tile that fills the GPU and has the lowest estimate."""
        drafts = default_drafts(self.problem, self.groups, self.plain_knobs)
        points = self._repaired(np.stack([drafts[name] for name in self.choices], axis=1))
        points = points[self.valid(points)]
        if not len(points):
            points = self.sample(np.random.default_rng(0), _FALLBACK_POINTS)
        cost = self._cost(self._columns(points))
        blocks = np.broadcast_to(cost.blocks, len(points))
        filling = blocks >= min(self.machine.device.sms, blocks.max())
        best = points[np.argmin(np.where(filling, np.round(cost.cycles), np.inf))]
        return dict(zip(self.choices, best.tolist(), strict=True))

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        found = np.empty((0, len(self.choices)), dtype=np.int64)
        for _ in range(_MOST_DRAWS):
            drawn = np.empty((4 * count + 256, len(self.choices)), dtype=np.int64)
            for columns, rows, odds in self._tables:
                drawn[:, columns] = rows[rng.choice(len(rows), len(drawn), p=odds)]
            drawn = self._repaired(drawn)
            found = distinct(np.concatenate([found, drawn[self.valid(drawn)]]))
            if len(found) >= count:
                break
        return found[:count]

    def mutate(self, rng: np.random.Generator, parents: np.ndarray, count: int) -> np.ndarray:
        children = parents[rng.integers(len(parents), size=count)]
        for columns, rows, _ in self._tables:
            chance = _AXIS_MUTATION if len(columns) > 1 else _KNOB_MUTATION
            (changed,) = np.nonzero(rng.random(count) < chance)
            # It takes the nearest of a few rows, so that most changes are small.
            option_count = 1 + len(rows) // _ROWS_PER_OPTION
            options = rows[rng.integers(len(rows), size=(len(changed), option_count))]
            current = children[changed][:, None, columns]
            gaps = np.abs(np.log1p(options) - np.log1p(current)).sum(axis=2)
            picks = np.where(gaps > 0, gaps, np.inf).argmin(axis=1)
            children[changed[:, None], columns] = options[np.arange(len(changed)), picks]
        children = self._repaired(children)
        return distinct(children[self.valid(children)])

    def neighbours(self, schedule: Schedule) -> np.ndarray:
        """Returns the nearest few changes of each group."""
        (centre,) = self.points([schedule])
        found = []
        for moved in self._regrouped(centre):
            moved = moved[self.valid(moved) & (moved != centre).any(axis=1)]
            nearest_first = np.argsort(distances(moved, centre), kind="stable")
            found.append(moved[nearest_first[:_NEIGHBOURS_PER_GROUP]])
        return distinct(np.concatenate(found))

    def refit(self, knobs: Mapping[str, int]) -> Schedule:
        target = np.array([knobs.get(name, plain) for name, plain in self.plain_knobs.items()])
        same = self.schedule(target)
        if same in self:
            return same
        near = target.copy()
        for columns, rows, _ in self._tables:
            near[columns] = rows[np.argmin(distances(rows, target[columns]))]
        points = np.concatenate(list(self._regrouped(near)))
        valid = self.valid(points)
        if not valid.any():
            points = self._walk_towards(near)
            valid = self.valid(points)
        return self.schedule(points[valid][np.argmin(distances(points[valid], target))])

    def _walk_towards(self, target: np.ndarray) -> np.ndarray:
        drawn = self.sample(np.random.default_rng(0), _WALKING_POINTS)
        points = np.concatenate([self.points([self.default]), drawn])
        for columns, _, _ in self._tables:
            moved = points.copy()
            moved[:, columns] = target[columns]
            moved = self._repaired(moved)
            points = np.where(self.valid(moved)[:, None], moved, points)
        return points

    def _regrouped(self, point: np.ndarray) -> Iterable[np.ndarray]:
        for columns, rows, _ in self._tables:
            moved = np.repeat(point[None], len(rows), axis=0)
            moved[:, columns] = rows
            yield self._repaired(moved)

    def _repaired(self, points: np.ndarray) -> np.ndarray:
        """Turns down the knobs that the tiles leave no room for. It changes `points`."""
        knobs = self._columns(points)
        tiling = Tiling(self.problem, knobs)
        knobs["portable"][:] *= (tiling.split == 1) & (tiling.threads <= _MOST_PORTABLE_THREADS)
        knobs["prefetch"][:] *= tiling.steps > 1
        knobs["gather"][:] *= math.prod(tiling.staged["data"].gaps) > 1
        knobs["pad"][:] *= sum(staged.pad for staged in tiling.staged.values()) > 0
        for name, staged in tiling.staged.items():
            knobs[f"fetch_{name}"][:] = staged.width
        return points

    @cached_property
    def _tables(self) -> list[tuple[list[int], np.ndarray, np.ndarray]]:
        """Returns each group's columns, rows and odds. The odds favour few sums for a thread."""
        tables = []
        names = list(self.choices)
        for group, rows in self.groups.items():
            odds = np.ones(len(rows))
            if len(group) == len(SPATIAL_LEVELS):
                threads = rows[:, 1]
                sums = rows.prod(axis=1) / threads
                odds = sums**-1.5 / np.sqrt(threads)
            elif group == ("split",):
                odds[0] = len(rows)
            tables.append(([names.index(name) for name in group], rows, odds / odds.sum()))
        return tables

    def program(self, schedule: Schedule) -> Program:
        """Returns the program of any schedule that can be launched, an imported one included."""
        workload = self.workload
        tiling = self.tiling(schedule)
        if limit := tiling.broken_limit(self.machine.device):
            raise AutoschedError(f"this schedule of {workload.name} cannot run: {limit}")
        kernel_with = partial(tiled_kernel, tiling, title=f"autosched: {workload.line}")
        return product_program(workload, tiling.split, kernel_with)


class TiledConv2d(Tiled):
    template = "cuda.conv2d.direct"
    version = 1

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        conv = untransposed(workload)
        return isinstance(conv, Conv2d) and conv.is_plain and not conv.depthwise


class TiledDepthwise(Tiled):
    template = "cuda.depthwise"
    version = 1

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        conv = untransposed(workload)
        return isinstance(conv, Conv2d) and conv.is_plain and conv.depthwise


class TiledDense(Tiled):
    template = "cuda.dense"
    version = 1

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return isinstance(untransposed(workload), Dense)


class TiledBatchMatmul(Tiled):
    template = "cuda.matmul"
    version = 1

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return isinstance(untransposed(workload), BatchMatmul)


def template_for(workload: Conv2d | Matmul) -> type[Tiled]:
    if isinstance(workload, Conv2d):
        return TiledDepthwise if workload.depthwise else TiledConv2d
    return TiledDense if isinstance(workload, Dense) else TiledBatchMatmul
