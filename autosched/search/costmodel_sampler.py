"""Holds the default sampler, which drafts thousands of schedules and picks a diverse few."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from optuna import Study
from optuna.trial import FrozenTrial

from autosched.costmodel.features import featurize
from autosched.costmodel.ranker import Ranker
from autosched.search.history import History
from autosched.search.samplers import ScheduleSampler
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space, distinct, families, space_of

_RANDOM_DRAFTS = 1500
_MUTATED_DRAFTS = 2500
_PARENTS = 8
_DRAFTED_PARENTS = 64
_SHORTLIST = 256
_TRUSTING_TRIALS = 12
_STUCK_TRIALS = 48
_FEW_DRAFTS = 64
_CONTENDING = 1.25  # A family gets trials while its best takes at most so many times the best time.
# The log speed given up to avoid a schedule that has every knob in common with another.
_SAMENESS_PENALTY = 0.08


class CostModelSampler(ScheduleSampler):
    """Ranks its drafts with the cost model, so that only the most promising are measured."""

    def __init__(
        self,
        spaces: Sequence[Space],
        history: History,
        seed: int,
        ranker_of: Callable[[Space], Ranker],
    ) -> None:
        super().__init__(spaces, history, seed)
        self._ranker_of = ranker_of
        self._families = families(spaces)

    def _scores(self, drafts: dict[Space, np.ndarray]) -> np.ndarray:
        """Scores the points of one family's spaces."""
        first = next(iter(drafts))
        ranker = self._ranker_of(first)
        # The sources' model may rank what was measured well, and yet hide the best region here.
        if first.needs_measuring and self.history.since_gain >= _TRUSTING_TRIALS:
            ranker = ranker.unaided
        features = np.vstack([featurize(space, points) for space, points in drafts.items()])
        return ranker.scores(first.workload, features)

    @property
    def _next_family(self) -> list[Space]:
        """Returns the family that has had the fewest trials, of those that could still win."""
        if len(self._families) == 1:
            return self._families[0]
        near = self.history.leaders_within(_CONTENDING)
        contending = [family for family in self._families if _count_in(family, near)]
        tried = self.history.seen | self._proposed
        return min(contending or self._families[:1], key=lambda family: _count_in(family, tried))

    def begin_batch(self, size: int, first: Iterable[Schedule], *, descend: bool) -> None:
        super().begin_batch(size, first, descend=descend)
        if descend:
            self._queue.extend(self._around_best())
            if self.history.since_gain >= _STUCK_TRIALS and len(self._queue) < size:
                self._queue.extend(self._elsewhere(size // 2))
        if len(self._queue) < size:
            self._queue.extend(self.diverse(size - len(self._queue)))

    def predicted_ratios(self, schedules: Sequence[Schedule]) -> dict[Schedule, float]:
        """Predicts only within the default's family, since the default is the yardstick."""
        family = self._families[0]
        wanted = [family[0].default, *schedules]
        grouped = {space: [s for s in wanted if s.template == space.template] for space in family}
        scores = self._scores({space: space.points(own) for space, own in grouped.items() if own})
        ordered = [schedule for own in grouped.values() for schedule in own]
        return dict(zip(ordered[1:], np.exp(scores[0] - scores[1:]).tolist(), strict=True))

    def _choose(self, study: Study, trial: FrozenTrial) -> Schedule | None:
        return self._any_new()

    def _around_best(self) -> list[Schedule]:
        """Returns the unmeasured neighbours of the best schedule, the most promising first."""
        for best in self.history.leaders(1):
            space = self.spaces[best.template]
            return [s for _, s in self._ranked({space: distinct(space.neighbours(best))})]
        return []

    def _elsewhere(self, count: int) -> list[Schedule]:
        """Returns the best of a few random drafts each, for when the model's favourites fail."""
        picks: list[Schedule] = []
        family = self._next_family
        for _ in range(count):
            drafts = {space: space.sample(self.rng, _FEW_DRAFTS) for space in family}
            picks += [schedule for _, schedule in self._ranked(drafts, 1)]
        return list(dict.fromkeys(picks))

    def diverse(self, count: int) -> list[Schedule]:
        """Returns the most promising new schedules, kept apart from one another."""
        shortlist = self._ranked(
            {space: self._drafts(space) for space in self._next_family},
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
            sameness = np.maximum(sameness, [s.sameness(schedules[best]) for s in schedules])
        return picks

    def _drafts(self, space: Space) -> np.ndarray:
        leaders = [s for s in self.history.leaders(_PARENTS) if s.template == space.template]
        parents = space.points(leaders or [space.default])
        each_round = _MUTATED_DRAFTS // space.draft_rounds
        drafts = [
            space.points(space.starting_points),
            self._fresh_drafts(space),
            space.mutate(self.rng, parents, each_round),
        ]
        found = distinct(np.concatenate(drafts))
        for _ in range(space.draft_rounds - 1):
            scores = self._scores({space: found})
            found = found[np.argsort(-scores)[:_SHORTLIST]]
            children = space.mutate(self.rng, found[:_DRAFTED_PARENTS], each_round)
            found = distinct(np.concatenate([found, children]))
        return found

    def _fresh_drafts(self, space: Space) -> np.ndarray:
        return space.sample(self.rng, _RANDOM_DRAFTS // space.draft_rounds)

    def _ranked(
        self, drafts: dict[Space, np.ndarray], most: int = _SHORTLIST
    ) -> list[tuple[float, Schedule]]:
        """Returns the best of the drafts that are new, with their scores."""
        rows = [(space, point) for space, points in drafts.items() for point in points]
        if not rows:
            return []
        scores = self._scores(drafts)
        ranked: list[tuple[float, Schedule]] = []
        for row in np.argsort(-scores):
            space, point = rows[row]
            schedule = space.schedule(point)
            if self._is_new(schedule) and schedule not in self._queue:
                ranked.append((scores[row], schedule))
            if len(ranked) == most:
                break
        return ranked


def _count_in(family: Sequence[Space], schedules: Iterable[Schedule]) -> int:
    return sum(space_of(schedule, family) is not None for schedule in schedules)
