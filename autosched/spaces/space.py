"""Holds the base of every template: a grid of knob values, of which some points are valid.

Points are rows of knob values, so that thousands are drawn, checked and featurized at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from autosched.devices.machine import Machine
from autosched.devices.precision import Algorithm, Precision
from autosched.spaces.cost import Cost
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload
from autosched.workloads.tensor import FLOAT16

Columns = Mapping[str, np.ndarray]

_SMALL_GRID = 20_000
_MOST_DRAWS = 8
_REDRAWN_KNOBS = 2.5  # A mutation redraws this many on average, and some come out as they were.
_MOST_REFIT_CHANGES = 2
_WALKING_POINTS = 1024


class Space(ABC):
    algorithm: Algorithm | None = None  # None stands for a plain sum.
    template: str
    # Raise it when the knobs, the default or the generated code change: older records go stale.
    version: int
    needs_measuring = False  # Whether a schedule is used only once it has been checked and timed.
    has_nest_features = False  # Whether the cost model sees its loop nests, as it does a sketch's.
    takes_any_rows = False  # Whether it serves a product that stands in for a range of rows.
    repacks = False  # Whether it is left out where weights must be taken as they are.
    takes_float16 = False
    draft_rounds = 1  # How often the best drafts are mutated, for each batch.

    def __init__(self, workload: Workload, machine: Machine) -> None:
        self.workload = workload
        self.machine = machine
        self.itemsize = workload.dtype.itemsize

    @classmethod
    def is_allowed_by(cls, precision: Precision) -> bool:
        return precision.allows(cls.algorithm) and (precision.repacking or not cls.repacks)

    @classmethod
    @abstractmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool: ...

    @abstractmethod
    def _choices(self) -> Mapping[str, Iterable[int]]: ...

    @abstractmethod
    def _valid(self, knobs: Columns) -> np.ndarray: ...

    @abstractmethod
    def _heuristic(self) -> dict[str, int]:
        """Returns good knob values, found with no measurement. Some valid point must be near."""

    @abstractmethod
    def _cost(self, knobs: Columns) -> Cost: ...

    @abstractmethod
    def program(self, schedule: Schedule) -> Program: ...

    @classmethod
    def serves_range(cls, workload: Workload) -> bool:
        """Tells whether it has a `ranged_program` for a workload with ranged sizes."""
        return False

    def ranged_program(self, schedule: Schedule, workload: Any) -> Program:
        """Returns the schedule's tiles, in loops that a run counts. It stands in for `workload`."""
        raise NotImplementedError

    @cached_property
    def choices(self) -> dict[str, np.ndarray]:
        """Returns the values of each knob, ascending."""
        return {name: np.array(sorted(set(v))) for name, v in sorted(self._choices().items())}

    @cached_property
    def default(self) -> Schedule:
        return self.refit(self._heuristic())

    @cached_property
    def starting_points(self) -> list[Schedule]:
        """Returns what a search with nothing else to go on should try of this template."""
        return [self.default]

    @cached_property
    def rival_starts(self) -> list[Schedule]:
        """Returns the starts that are so unlike its default that every search tries them."""
        return []

    @property
    def precision(self) -> Precision:
        """Returns the strictest precision that allows this template."""
        return Precision.needed_by([self.algorithm])

    @property
    def library_precision(self) -> str:
        """Returns the label of the vendor library's forms that it is compared with."""
        return self.precision.label

    @property
    def withheld(self) -> list[str]:
        """Returns the instructions that its default avoids, since they are not known to work."""
        return []

    def tolerance(self, schedule: Schedule) -> float:
        return self.precision.kernel_tolerance()

    def valid(self, points: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self._valid(self._columns(points)), len(points))

    def cost(self, points: np.ndarray) -> Cost:
        return self._cost(self._columns(points))

    def schedule(self, point: Iterable[int]) -> Schedule:
        return Schedule.of(self.template, self.version, dict(zip(self.choices, point, strict=True)))

    def points(self, schedules: Iterable[Schedule]) -> np.ndarray:
        rows = [[value for _, value in schedule.settings] for schedule in schedules]
        return np.array(rows, dtype=np.int64).reshape(-1, len(self.choices))

    def __contains__(self, schedule: Schedule) -> bool:
        knobs = schedule.knobs
        return (
            (schedule.template, schedule.version) == (self.template, self.version)
            and knobs.keys() == self.choices.keys()
            and all(knobs[name] in values for name, values in self.choices.items())
            and bool(self.valid(self.points([schedule]))[0])
        )

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draws up to `count` distinct valid points, uniformly. A small space comes back whole."""
        sizes = [len(values) for values in self.choices.values()]
        if np.prod(sizes, dtype=float) <= max(_SMALL_GRID, 4 * count):
            return rng.permutation(self._every_point)[:count]
        found = np.empty((0, len(sizes)), dtype=np.int64)
        for _ in range(_MOST_DRAWS):
            columns = [rng.choice(values, 3 * count + 64) for values in self.choices.values()]
            drawn = np.stack(columns, axis=1)
            found = distinct(np.concatenate([found, drawn[self.valid(drawn)]]))
            if len(found) >= count:
                break
        return found[:count]

    def mutate(self, rng: np.random.Generator, parents: np.ndarray, count: int) -> np.ndarray:
        """Returns valid points that differ from one of `parents` in about two knobs."""
        children = parents[rng.integers(len(parents), size=count)]
        for column, values in enumerate(self.choices.values()):
            changed = rng.random(count) < _REDRAWN_KNOBS / len(self.choices)
            children[changed, column] = rng.choice(values, changed.sum())
        return distinct(children[self.valid(children)])

    def neighbours(self, schedule: Schedule) -> np.ndarray:
        """Returns the points one step up and down each knob.

        A second knob is moved where validity needs it.
        """
        (centre,) = self.points([schedule])
        found = []
        for column, values in enumerate(self.choices.values()):
            below = values[values < centre[column]]
            above = values[values > centre[column]]
            for direction in (below[::-1], above):
                for value in direction:
                    moved = centre.copy()
                    moved[column] = value
                    repairs = self._one_change_away(moved[None])
                    repairs = repairs[(repairs[:, column] == value) & self.valid(repairs)]
                    if len(repairs):
                        found.append(repairs[np.argmin(distances(repairs, moved))])
                        break
        return np.array(found, dtype=np.int64).reshape(-1, len(centre))

    def refit(self, knobs: Mapping[str, int]) -> Schedule:
        """Returns the valid schedule most like `knobs`.

        They may come from another shape or version.
        """
        if knobs.keys() != self.choices.keys():
            knobs = self._heuristic() | dict(knobs)
        closest = [
            values[np.argmin(distances(values[:, None], knobs[name]))]
            for name, values in self.choices.items()
        ]
        target = np.array(closest)
        near = target[None]
        for changes in range(_MOST_REFIT_CHANGES + 1):
            if changes:
                near = self._one_change_away(near)
            valid = self.valid(near)
            if valid.any():
                near = near[valid]
                break
        else:
            near = self._walk_towards(target)
        return self.schedule(near[np.argmin(distances(near, target))])

    def retiled(self, schedule: Schedule) -> Schedule:
        """Returns the schedule's algorithm with this shape's own tiles, where tiles refit badly."""
        return schedule

    def executed_work(self, schedule: Schedule) -> tuple[float, float]:
        """Returns the operations and the bytes of weights that the schedule's algorithm has."""
        return self.workload.flops, self.workload.constant_bytes

    def peak_gain(self, schedule: Schedule) -> float:
        """Returns the peak of the schedule's instruction, over the device's peak in float32."""
        return 1.0

    def _walk_towards(self, target: np.ndarray) -> np.ndarray:
        points = self.sample(np.random.default_rng(0), _WALKING_POINTS)
        for column in 2 * list(range(len(target))):
            moved = points.copy()
            moved[:, column] = target[column]
            points = np.where(self.valid(moved)[:, None], moved, points)
        return points

    def _one_change_away(self, points: np.ndarray) -> np.ndarray:
        changed = []
        for column, values in enumerate(self.choices.values()):
            block = np.repeat(points, len(values), axis=0)
            block[:, column] = np.tile(values, len(points))
            changed.append(block)
        return np.concatenate(changed)

    @cached_property
    def _every_point(self) -> np.ndarray:
        return self._points_with({})

    def _points_with(self, fixed: Mapping[str, int]) -> np.ndarray:
        axes = (np.array([fixed[k]]) if k in fixed else v for k, v in self.choices.items())
        grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(self.choices))
        return grid[self.valid(grid)]

    def _columns(self, points: np.ndarray) -> Columns:
        return dict(zip(self.choices, points.T, strict=True))


def spaces_among(
    templates: Iterable[type[Space]], workload: Workload, machine: Machine
) -> list[Space]:
    """Returns the space of each template that serves the workload in the machine's precision."""
    has_float16 = not workload.is_float32 and FLOAT16 in workload.types
    return [
        template(workload, machine)
        for template in templates
        if template.is_allowed_by(machine.precision)
        and (template.takes_any_rows or not workload.any_rows)
        and (template.takes_float16 or not has_float16)
        and template.serves(workload, machine)
    ]


def families(spaces: Iterable[Space]) -> list[list[Space]]:
    """Groups the spaces that have the same features. A model ranks only within one such family."""
    grouped: dict[bool, list[Space]] = {}
    for space in spaces:
        grouped.setdefault(space.has_nest_features, []).append(space)
    return list(grouped.values())


def space_of(schedule: Schedule, spaces: Iterable[Space]) -> Space | None:
    return next((space for space in spaces if space.template == schedule.template), None)


def columns_of(schedule: Schedule) -> Columns:
    """Returns one schedule's knobs, for formulas that are written for many points."""
    return {name: np.array(value) for name, value in schedule.settings}


def distinct(points: np.ndarray) -> np.ndarray:
    """Returns the first copy of each row, in order."""
    _, firsts = np.unique(row_keys(points), return_index=True)
    return points[np.sort(firsts)]


def row_keys(points: np.ndarray) -> np.ndarray:
    """Returns one sortable value for each row."""
    rows = np.ascontiguousarray(points, dtype=np.int64)
    return rows.view(f"V{rows.itemsize * rows.shape[1]}").ravel()


def distances(points: np.ndarray, target: np.ndarray | int) -> np.ndarray:
    return np.abs(np.log1p(points) - np.log1p(target)).sum(axis=1)
