"""One kernel's trials so far. All that the search decides follows from it, so it can resume."""

import bisect
import math

from autosched.results import Outcome, Trial
from autosched.spaces.schedule import Schedule

# A smaller step than this is within the noise, and does not count as progress.
_REAL_GAIN = 0.01


class History:
    def __init__(self) -> None:
        self.seen: set[Schedule] = set()
        self.wrong: set[Schedule] = set()
        self.best_ratios: list[float] = []  # After each trial; infinite until one is right.
        self.since_gain = 0
        self.anchor_ms: float | None = None
        self._ranked: list[tuple[float, Schedule]] = []
        self._ratio_at_gain = math.inf

    def __len__(self) -> int:
        return len(self.best_ratios)

    def add(self, trial: Trial) -> None:
        self.seen.add(trial.schedule)
        if trial.outcome is Outcome.WRONG:
            self.wrong.add(trial.schedule)
        self.since_gain += 1
        self.anchor_ms = trial.anchor_ms or self.anchor_ms
        if trial.outcome is Outcome.OK and (ratio := trial.ratio):
            bisect.insort(self._ranked, (ratio, trial.schedule))
            if ratio < self._ratio_at_gain * (1 - _REAL_GAIN):
                self._ratio_at_gain, self.since_gain = ratio, 0
        self.best_ratios.append(self.best_ratio or math.inf)

    @property
    def best_ratio(self) -> float | None:
        return self._ranked[0][0] if self._ranked else None

    def leaders(self, count: int) -> list[Schedule]:
        return [schedule for _, schedule in self._ranked[:count]]
