"""Drives the tuning loop over recorded timings, to compare searches with no noise and no wait."""

from collections.abc import Mapping, Sequence

import numpy as np

from autosched.devices.cpu import Machine
from autosched.errors import AutoschedError
from autosched.measure.runner import FinalsError
from autosched.results import Trial, Verdict
from autosched.spaces.profile import Profile
from autosched.spaces.program import Program
from autosched.spaces.registry import spaces_for
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns, Space, row_keys
from autosched.workloads.base import Workload


class NeverMeasuredError(AutoschedError):
    """The search left the recording. Making up a time would void the comparison."""


class ReplayRunner:
    origin = "replayed"

    def __init__(self, machine: Machine, recorded: Mapping[Workload, Sequence[Trial]]) -> None:
        self.machine = machine
        self._recorded = {
            workload: {trial.schedule: trial for trial in trials}
            for workload, trials in recorded.items()
        }

    def spaces(self, workload: Workload, machine: Machine) -> list[Space]:
        """The workload's spaces, narrowed to their recorded points."""
        recorded = self._recorded.get(workload, {})
        spaces: list[Space] = []
        for space in spaces_for(workload, machine):
            if schedules := [s for s in recorded if s.template == space.template]:
                spaces.append(_RecordedSpace(space, space.points(schedules)))
        if not spaces:
            raise NeverMeasuredError(f"the recording has no trials of {workload.line}")
        return spaces

    def prepare(self, workload: Workload, schedules: Sequence[Schedule]) -> None:
        """There is nothing to build."""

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
        return Verdict(best.schedule, best.time_ms, best.anchor_ms, "not replayed", None)


class _RecordedSpace(Space):
    def __init__(self, whole: Space, points: np.ndarray) -> None:
        super().__init__(whole.workload, whole.machine)
        self.template, self.version = whole.template, whole.version
        self._whole = whole
        self._points = points
        self._keys = set(row_keys(points).tolist())

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return False

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.permutation(self._points)[:count]

    def program(self, schedule: Schedule) -> Program:
        return self._whole.program(schedule)

    def _choices(self) -> Mapping[str, list[int]]:
        return dict(zip(self._whole.choices, self._points.T.tolist(), strict=True))

    def _valid(self, knobs: Columns) -> np.ndarray:
        keys = row_keys(np.stack(list(knobs.values()), axis=1)).tolist()
        return np.fromiter((key in self._keys for key in keys), dtype=bool)

    def _rule_of_thumb(self) -> dict[str, int]:
        return self._whole.default.knobs

    def _profile(self, knobs: Columns) -> Profile:
        return self._whole._profile(knobs)
