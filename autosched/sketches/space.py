"""Holds the two spaces of an expression: TVM's sketches, and the one schedule that a rule gives."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from autosched.devices.machine import Machine
from autosched.errors import BuildError, InputError
from autosched.sketches.climb import Climb
from autosched.sketches.knobs import Location
from autosched.sketches.outline import UNROLL
from autosched.sketches.packing import Packing
from autosched.sketches.placement import Placement
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns, Space, distinct
from autosched.workloads.base import Workload
from autosched.workloads.expression.workload import Expression

if TYPE_CHECKING:
    from autosched.sketches.generator import DesignSpace, Rules

SKETCH = "sketch"

_KEPT_SPACES = 128
_FIRST_UNROLL = 16  # A climb starts with it, since a large tile pays only if it is unrolled.
_MOST_DRAWS = 8
_MOST_REPLAYS = 64
_SWAPPED_SHARE = 0.5


@dataclass(frozen=True)
class NestCost:
    """Holds the estimate and the other features of many points, by name."""

    cycles: np.ndarray
    features: Mapping[str, Any]


class ExpressionSpace(Space):
    has_nest_features = True

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return isinstance(workload, Expression)

    @cached_property
    def expression(self) -> Expression:
        assert isinstance(self.workload, Expression)
        return self.workload

    @abstractmethod
    def _cost(self, knobs: Columns) -> NestCost: ...

    @abstractmethod
    def scheduled(self, schedule: Schedule) -> Any:
        """Returns the scheduled PrimFunc, which takes the inputs and then the outputs."""

    def cost(self, points: np.ndarray) -> NestCost:
        return self._cost(self._columns(points))


class RuleSpace(ExpressionSpace):
    """Holds the schedule that an untuned model gets, so that a tuned one has to beat it."""

    def _choices(self) -> Mapping[str, Iterable[int]]:
        return {"rule": [0]}

    def _valid(self, knobs: Columns) -> np.ndarray:
        return np.array(True)

    def _heuristic(self) -> dict[str, int]:
        return {"rule": 0}


class SketchSpace(ExpressionSpace):
    """Holds TVM's sketches. The knob `sketch` picks one, and its decisions are the other knobs.

    A knob that the sketch lacks stays at its least value. Changes are repaired, and not refused.
    """

    needs_measuring = True
    draft_rounds = 3
    data_alignment = 0  # The bytes that its callers align tensors to. Zero stands for TVM's own.
    # The space that first made an expression's sketches and starts for a machine keeps them.
    _first: ClassVar[Any] = staticmethod(lru_cache(_KEPT_SPACES)(lambda kind, *key: kind(*key)))

    @abstractmethod
    def rules(self) -> "Rules": ...

    @abstractmethod
    def _sketch_cost(self, placement: Placement, knobs: Columns) -> NestCost: ...

    def _fits(self, placement: Placement, knobs: Columns) -> np.ndarray:
        """Tells which points of one sketch are within the device's limits."""
        return np.array(True)

    @cached_property
    def _shared(self) -> "SketchSpace":
        machine = Machine(self.machine.device, self.machine.threads)
        return self._first(type(self), self.workload, machine)

    @cached_property
    def design_space(self) -> "DesignSpace":
        if self._shared is not self:
            return self._shared.design_space
        from autosched.sketches.function import prim_func
        from autosched.sketches.generator import DesignSpace

        function = prim_func(self.expression, data_alignment=self.data_alignment)
        return DesignSpace(function, self.rules())

    @cached_property
    def _placements(self) -> list[Placement]:
        if self._shared is not self:
            return self._shared._placements
        return [Placement(sketch.outline) for sketch in self.design_space.sketches]

    @cached_property
    def starting_points(self) -> list[Schedule]:
        """Returns the best point of each sketch by the estimate. The first is known to apply."""
        if self._shared is not self:
            return self._shared.starting_points
        tops = np.stack([self._climbed(number) for number in range(len(self._placements))])
        ranked = self._fastest_first(tops)
        valid = [schedule for schedule in ranked if schedule in self]
        return list(dict.fromkeys([self._first_that_applies(ranked), *valid]))

    @cached_property
    def rival_starts(self) -> list[Schedule]:
        """Returns the best start of each other layout, since no small change leads there."""
        best: dict[Packing | None, Schedule] = {}
        for start in self.starting_points:
            best.setdefault(self._placements[start.knobs[SKETCH]].outline.packing, start)
        return list(best.values())[1:]

    def _fastest_first(self, points: np.ndarray) -> list[Schedule]:
        return list(map(self.schedule, points[np.argsort(self._judged(points), kind="stable")]))

    def _first_that_applies(self, ranked: list[Schedule]) -> Schedule:
        """Returns the first that TVM takes, or else the nearest to the best."""

        def nearby() -> Iterator[Schedule]:
            near = distinct(self._usable(self._one_change_away(self.points(ranked[:1]))))
            yield from self._fastest_first(near)[:_MOST_REPLAYS]

        for schedule in chain(ranked, nearby()):
            try:
                self.scheduled(schedule)
            except BuildError as error:
                cause = error
            else:
                return schedule
        raise InputError(f"no sketch of {self.workload.name} can be built: {cause}")

    @cached_property
    def default(self) -> Schedule:
        return self.starting_points[0]

    def scheduled(self, schedule: Schedule) -> Any:
        return self.design_space.replay(schedule.knobs).mod["main"]

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        found = np.empty((0, len(self.choices)), dtype=np.int64)
        for _ in range(_MOST_DRAWS):
            drawn = np.stack([rng.choice(v, count + 16) for v in self.choices.values()], axis=1)
            found = distinct(np.concatenate([found, self._usable(drawn)]))
            if len(found) >= count:
                break
        return found[:count]

    def mutate(self, rng: np.random.Generator, parents: np.ndarray, count: int) -> np.ndarray:
        """Redraws a knob or two. Half of the time, a neighbouring knob takes up the difference."""
        children = parents[rng.integers(len(parents), size=count)]
        rows = np.arange(count)
        sizes = np.array([len(values) for values in self.choices.values()])
        table = np.array([np.resize(values, sizes.max()) for values in self.choices.values()])
        for share in (1, 0.5, 0.25):
            columns = rng.choice(
                len(sizes), count, p=np.log(sizes + 0.01) / np.log(sizes + 0.01).sum()
            )
            drawn = table[columns, rng.integers(sizes[columns])]
            before = children[rows, columns]
            after = np.where(rng.random(count) < share, drawn, before)
            children[rows, columns] = after
            partners = self._partners[columns]
            swaps = (partners >= 0) & (rng.random(count) < _SWAPPED_SHARE)
            moved = children[rows, partners] * before // np.maximum(after, 1)
            children[rows[swaps], partners[swaps]] = np.maximum(moved[swaps], 1)
        return distinct(self._usable(children))

    @cached_property
    def _partners(self) -> np.ndarray:
        """Returns the column of each tile factor's outer neighbour, and -1 for any other knob."""
        names = list(self.choices)
        outer = (f"{name[:-1]}{int(name[-1]) - 1}" if name[-1].isdigit() else "" for name in names)
        return np.array([names.index(name) if name in names else -1 for name in outer])

    def neighbours(self, schedule: Schedule) -> np.ndarray:
        (centre,) = self.points([schedule])
        moved = []
        for column, values in enumerate(self.choices.values()):
            place = int(np.searchsorted(values, centre[column]))
            for value in values[max(0, place - 1) : place + 2]:
                moved.append(np.where(np.arange(len(centre)) == column, value, centre))
        found = distinct(self._usable(np.array(moved)))
        return found[(found != centre).any(axis=1)]

    def refit(self, knobs: Mapping[str, int]) -> Schedule:
        return next(map(self.schedule, self._usable(self._point_of(knobs))), None) or self.default

    def _point_of(self, knobs: Mapping[str, int]) -> np.ndarray:
        """Returns one row, in which any knob that is not given has its least value."""
        return np.array([[knobs.get(name, values[0]) for name, values in self.choices.items()]])

    def _choices(self) -> Mapping[str, Iterable[int]]:
        choices: dict[str, set[int]] = {SKETCH: set(range(len(self._placements))), UNROLL: {0}}
        for placement in self._placements:
            own = dict(placement.choices)
            for decision in placement.outline.decisions.values():
                if not isinstance(decision, Location):
                    own |= decision.choices
            for name, values in own.items():
                choices.setdefault(name, set()).update(values)
        return choices

    def _heuristic(self) -> dict[str, int]:
        return self.default.knobs

    def _valid(self, knobs: Columns) -> np.ndarray:
        points = np.stack(list(knobs.values()), axis=1)
        return (self._repaired(points) == points).all(axis=1) & self._within_limits(points)

    def _cost(self, knobs: Columns) -> NestCost:
        points = np.stack(list(knobs.values()), axis=1)
        cycles = np.empty(len(points))
        features: dict[str, np.ndarray] = {}
        for placement, rows, own in self._by_sketch(points):
            cost = self._sketch_cost(placement, own)
            cycles[rows] = cost.cycles
            for name, values in cost.features.items():
                features.setdefault(name, np.zeros(len(points)))[rows] = values
        return NestCost(cycles, features)

    def _by_sketch(self, points: np.ndarray) -> Sequence[tuple[Placement, np.ndarray, Columns]]:
        numbers = np.minimum(self._columns(points)[SKETCH], len(self._placements) - 1)
        return [
            (self._placements[number], rows, self._columns(points[rows]))
            for number in np.unique(numbers)
            for rows in [np.flatnonzero(numbers == number)]
        ]

    def _repaired(self, points: np.ndarray) -> np.ndarray:
        repaired = np.empty_like(points)
        for placement, rows, wanted in self._by_sketch(points):
            knobs = {SKETCH: np.full(len(rows), self._placements.index(placement))}
            for decision in placement.outline.decisions.values():
                if not isinstance(decision, Location):
                    knobs |= decision.repaired(wanted)
            if placement.locations:
                knobs |= placement.repaired({**wanted, **knobs})
            for column, (name, values) in enumerate(self.choices.items()):
                repaired[rows, column] = knobs.get(name, values[0])
        return repaired

    def _within_limits(self, points: np.ndarray) -> np.ndarray:
        fits = np.empty(len(points), bool)
        for placement, rows, knobs in self._by_sketch(points):
            fits[rows] = self._fits(placement, knobs)
        return fits

    def _usable(self, points: np.ndarray) -> np.ndarray:
        repaired = self._repaired(points)
        return repaired[self._within_limits(repaired)]

    def _judged(self, points: np.ndarray) -> np.ndarray:
        """Returns log cycles, rounded so that every machine breaks ties alike."""
        beyond_limits = 100 * ~self._within_limits(points)
        return np.log(self.cost(points).cycles).round(3) + beyond_limits

    def _climbed(self, sketch: int) -> np.ndarray:
        """Returns the point of one sketch that the estimate leads to."""
        placement = self._placements[sketch]
        climb = Climb(self.choices, self._repaired, self._judged)

        def top(start: Mapping[str, int], kept: Mapping[str, int]) -> np.ndarray:
            (point,) = self._point_of({**start, **kept})
            free = [knob for knob in self.choices if knob not in kept]
            return climb.top(point, free=free, paired=placement.tile_sides)

        tops = [top({UNROLL: _FIRST_UNROLL}, kept={SKETCH: sketch})]
        if placement.spacings:  # Zeros are dropped only after several changes at once.
            kept = {SKETCH: sketch, UNROLL: self.choices[UNROLL][-1], **placement.inlined_zeros}
            tops.append(top(placement.whole_periods, kept))
        return tops[self._judged(np.stack(tops)).argmin()]
