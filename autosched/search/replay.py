"""Drives the tuning loop over recorded timings, to compare searches with no noise and no wait."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from autosched.backends.registry import SpacesFor, spaces_for
from autosched.costmodel.features import featurize
from autosched.devices.machine import Machine
from autosched.errors import AutoschedError
from autosched.measure.records import Trial, Verdict
from autosched.measure.runner import FinalsError
from autosched.spaces.cost import Cost
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns, Space, distances, row_keys
from autosched.workloads.base import Workload

_MUTATED_KNOBS = 3
_NEIGHBOURS = 20


class NeverMeasuredError(AutoschedError):
    """The search left the recording. Making up a time would void the comparison."""


class ReplayRunner:
    origin = "replayed"

    def __init__(
        self,
        machine: Machine,
        recorded: Mapping[Workload, Sequence[Trial]],
        whole: SpacesFor = spaces_for,
    ) -> None:
        self.machine = machine
        self._whole = whole
        self._spaces: dict[Workload, list[Space]] = {}
        self._recorded = {
            workload: {trial.schedule: trial for trial in trials}
            for workload, trials in recorded.items()
        }

    def spaces(self, workload: Workload, machine: Machine) -> list[Space]:
        """Returns the workload's spaces, narrowed to their recorded points."""
        if workload not in self._spaces:
            recorded = self._recorded.get(workload, {})
            self._spaces[workload] = [
                RecordedSpace(space, space.points(schedules))
                for space in self._whole(workload, machine)
                if (schedules := [s for s in recorded if s.template == space.template])
            ]
        if not self._spaces[workload]:
            raise NeverMeasuredError(f"the recording has no trials of {workload.line}")
        return self._spaces[workload]

    def prepare(self, workload: Workload, schedules: Sequence[Schedule]) -> None:
        """Does nothing, since there is nothing to build."""

    def measure(self, workload: Workload, schedule: Schedule, best_ratio: float | None) -> Trial:
        try:
            return self._recorded[workload][schedule]
        except KeyError:
            raise NeverMeasuredError(
                f"{schedule.knobs} was never measured for {workload.line}"
            ) from None

    def finals(self, workload: Workload, finalists: Sequence[Schedule], seconds: float) -> Verdict:
        if not finalists:
            raise FinalsError("no finalist matches the reference")
        trials = (self.measure(workload, schedule, None) for schedule in finalists)
        best = min(trials, key=lambda trial: trial.ratio or np.inf)
        assert best.time_ms is not None
        return Verdict(
            winner=best.schedule,
            tuned_ms=best.time_ms,
            default_ms=best.anchor_ms,
            library="not replayed",
            library_ms=None,
        )

    def limits(self) -> None:
        """Returns None, since a recording does not hold them."""


class RecordedSpace(Space):
    """Holds the recorded points of another space. They are sparse, so changes snap to them."""

    def __init__(self, whole: Space, points: np.ndarray) -> None:
        super().__init__(whole.workload, whole.machine)
        self.template, self.version = whole.template, whole.version
        self.needs_measuring = whole.needs_measuring
        self.has_nest_features = whole.has_nest_features
        self._whole = whole
        self._points = points
        self._rows = {key: row for row, key in enumerate(row_keys(points).tolist())}

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return False

    @cached_property
    def _features(self) -> np.ndarray:
        return featurize(self._whole, self._points)

    def features_of(self, points: np.ndarray) -> np.ndarray:
        return self._features[[self._rows[key] for key in row_keys(points).tolist()]]

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self._points[rng.permutation(len(self._points))[:count]]

    def mutate(self, rng: np.random.Generator, parents: np.ndarray, count: int) -> np.ndarray:
        changed = (self._points[:, None] != parents).sum(axis=2).min(axis=1)
        return rng.permutation(self._points[changed <= _MUTATED_KNOBS])[:count]

    def neighbours(self, schedule: Schedule) -> np.ndarray:
        gaps = distances(self._points, self.points([schedule])[0])
        return self._points[np.argsort(gaps, kind="stable")[1 : 1 + _NEIGHBOURS]]

    def refit(self, knobs: Mapping[str, int]) -> Schedule:
        wanted = np.array([knobs.get(name, values[0]) for name, values in self.choices.items()])
        return self.schedule(self._points[np.argmin(distances(self._points, wanted))])

    def valid(self, points: np.ndarray) -> np.ndarray:
        return np.array([key in self._rows for key in row_keys(points).tolist()], dtype=bool)

    def program(self, schedule: Schedule) -> Program:
        return self._whole.program(schedule)

    def _choices(self) -> Mapping[str, list[int]]:
        return dict(zip(self._whole.choices, self._points.T.tolist(), strict=True))

    def _valid(self, knobs: Columns) -> np.ndarray:
        return self.valid(np.stack(list(knobs.values()), axis=1))

    def _heuristic(self) -> dict[str, int]:
        return self._whole.default.knobs

    def _cost(self, knobs: Columns) -> Cost:
        return self._whole._cost(knobs)


featurize.register(RecordedSpace, RecordedSpace.features_of)
