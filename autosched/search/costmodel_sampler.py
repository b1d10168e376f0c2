"""Holds the default sampler, which drafts thousands of schedules and picks a diverse few."""

from collections.abc import Iterable, Sequence

import numpy as np
from optuna import Study
from optuna.trial import FrozenTrial

from autosched.costmodel.features import featurize
from autosched.costmodel.ranker import Ranker
from autosched.search.history import History
from autosched.search.samplers import ScheduleSampler
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space, distinct

_RANDOM_DRAFTS = 1500
_MUTATED_DRAFTS = 2500
_PARENTS = 8
_SHORTLIST = 256
# The log speed given up to avoid a schedule that has every knob in common with another.
_SAMENESS_PENALTY = 0.08


class CostModelSampler(ScheduleSampler):
    """Ranks its drafts with the cost model, so that only the most promising are measured."""

    def __init__(
        self, spaces: Sequence[Space], history: History, seed: int, ranker: Ranker
    ) -> None:
        super().__init__(spaces, history, seed)
        self._ranker = ranker

    def begin_batch(self, size: int, first: Iterable[Schedule], *, descend: bool) -> None:
        super().begin_batch(size, first, descend=descend)
        if descend:
            self._queue.extend(self._around_best())
        if len(self._queue) < size:
            self._queue.extend(self.diverse(size - len(self._queue)))

    def predicted_ratios(self, schedules: Sequence[Schedule]) -> dict[Schedule, float]:
        first = next(iter(self.spaces.values()))
        grouped = [
            (space, [s for s in schedules if s.template == template])
            for template, space in self.spaces.items()
        ]
        # The default is scored first, as the yardstick for the others.
        _, first_schedules = grouped[0]
        first_schedules.insert(0, first.default)
        features = np.vstack([featurize(space, space.points(own)) for space, own in grouped if own])
        scores = self._ranker.scores(first.workload, features)
        ordered = [schedule for _, own in grouped for schedule in own]
        return dict(zip(ordered[1:], np.exp(scores[0] - scores[1:]).tolist(), strict=True))

    def _choose(self, study: Study, trial: FrozenTrial) -> Schedule | None:
        return self._any_new()

    def _around_best(self) -> list[Schedule]:
        """Returns the unmeasured neighbours of the best schedule, the most promising first."""
        for best in self.history.leaders(1):
            space = self.spaces[best.template]
            return [s for _, s in self._ranked({space: distinct(space.neighbours(best))})]
        return []

    def diverse(self, count: int) -> list[Schedule]:
        """Returns the most promising new schedules, kept apart from one another."""
        shortlist = self._ranked(
            {space: self._drafts(space) for space in self.spaces.values()},
            max(_SHORTLIST, 4 * count),
        )
        scores = np.array([score for score, _ in shortlist])
        schedules = [schedule for _, schedule in shortlist]
        sameness = np.zeros(len(shortlist))
        picks: list[Schedule] = []
        for _ in range(min(count, len(shortlist))):
            best = int(np.argmax(scores - _SAMENESS_PENALTY * sameness))
            picks.append(schedules[best])
            scores[best] = -np.inf
            sameness = np.maximum(sameness, _sameness(schedules, schedules[best]))
        return picks

    def _drafts(self, space: Space) -> np.ndarray:
        leaders = [s for s in self.history.leaders(_PARENTS) if s.template == space.template]
        parents = space.points(leaders or [space.default])
        drafts = [
            space.points(space.starting_points),
            space.sample(self.rng, _RANDOM_DRAFTS),
            space.mutate(self.rng, parents, _MUTATED_DRAFTS),
        ]
        return distinct(np.concatenate(drafts))

    def _ranked(
        self, drafts: dict[Space, np.ndarray], most: int = _SHORTLIST
    ) -> list[tuple[float, Schedule]]:
        """Returns the best of the drafts that are new, with their scores."""
        rows = [(space, point) for space, points in drafts.items() for point in points]
        if not rows:
            return []
        features = np.vstack([featurize(space, points) for space, points in drafts.items()])
        workload = next(iter(drafts)).workload
        scores = self._ranker.scores(workload, features)
        ranked: list[tuple[float, Schedule]] = []
        for row in np.argsort(-scores):
            space, point = rows[row]
            schedule = space.schedule(point)
            if self._is_new(schedule) and schedule not in self._queue:
                ranked.append((scores[row], schedule))
            if len(ranked) == most:
                break
        return ranked


def _sameness(schedules: Sequence[Schedule], other: Schedule) -> np.ndarray:
    """Returns the share of the other's knob settings that each schedule has too."""
    settings = set(other.settings)
    shared = [
        len(settings.intersection(s.settings)) if s.template == other.template else 0
        for s in schedules
    ]
    return np.array(shared) / len(settings)
