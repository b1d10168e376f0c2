"""Holds one kernel's trials. All that the search decides follows from them, so it can resume."""

import bisect
import math
from itertools import chain, islice

from autosched.measure.records import Outcome, Trial
from autosched.spaces.schedule import Schedule

# A smaller step than this is within the noise, and does not count as progress.
_REAL_GAIN = 0.01


class History:
    def __init__(self) -> None:
        self.seen: set[Schedule] = set()
        self.wrong: set[Schedule] = set()
        self.best_ratios: list[float] = []  # One for each trial, infinite until one is right.
        self.since_gain = 0
        self.anchor_ms: float | None = None
        # A busy machine can give any ratio, so its trials rank behind all the quiet ones.
        self._quiet: list[tuple[float, Schedule]] = []
        self._busy: list[tuple[float, Schedule]] = []
        self._ratio_at_gain = math.inf

    def __len__(self) -> int:
        return len(self.best_ratios)

    def add(self, trial: Trial) -> None:
        self.seen.add(trial.schedule)
        if trial.outcome is Outcome.WRONG:
            self.wrong.add(trial.schedule)
        self.since_gain += 1
        if trial.outcome is Outcome.OK and (ratio := trial.ratio):
            self._rank(trial, ratio)
        self.best_ratios.append(self.best_ratio or math.inf)

    @property
    def best_ratio(self) -> float | None:
        ranked = self._quiet or self._busy
        return ranked[0][0] if ranked else None

    @property
    def ratio_to_beat(self) -> float | None:
        """Returns the ratio that a new trial is cut short against.

        With only busy trials it is at least 1, which is the anchor's own ratio on any machine.
        """
        if self._busy and not self._quiet:
            return max(1.0, self._busy[0][0])
        return self.best_ratio

    @property
    def has_quiet_trials(self) -> bool:
        return bool(self._quiet)

    def leaders(self, count: int) -> list[Schedule]:
        ranked = islice(chain(self._quiet, self._busy), count)
        return [schedule for _, schedule in ranked]

    def leaders_within(self, factor: float) -> list[Schedule]:
        """Returns the schedules that take at most so many times as long as the best."""
        ranked = self._quiet or self._busy
        return [schedule for ratio, schedule in ranked if ratio <= factor * ranked[0][0]]

    def busy_leaders(self, count: int) -> list[Schedule]:
        return [schedule for _, schedule in self._busy[:count]]

    def _rank(self, trial: Trial, ratio: float) -> None:
        if not trial.busy and not self._quiet:
            self._ratio_at_gain = math.inf
        bisect.insort(self._busy if trial.busy else self._quiet, (ratio, trial.schedule))
        if trial.busy and self._quiet:
            return
        self.anchor_ms = trial.anchor_ms or self.anchor_ms
        if ratio < self._ratio_at_gain * (1 - _REAL_GAIN):
            self._ratio_at_gain = ratio
            self.since_gain = 0
