"""Searches for one kernel's schedule with an Optuna study, and decides when it is done."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import optuna
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import TrialState, create_trial

from autosched.backends.registry import backend_of
from autosched.costmodel.ranker import Ranker
from autosched.measure.records import WARM, StopReason, Trial
from autosched.search.costmodel_sampler import CostModelSampler
from autosched.search.history import History
from autosched.search.parameters import new_study
from autosched.search.samplers import OptunaSampler, RandomSampler, ScheduleSampler
from autosched.search.settings import MOST_TRIALS, Settings
from autosched.search.warm_start import Hints
from autosched.spaces.constraint import first_admitted
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space

# Trials of descent that must also bring nothing, once the model's picks have stopped gaining.
_DESCENT_TRIALS = 12
# Optuna's samplers learn nothing from a failed trial, so a failure is told as a very slow one.
_FAILURE_RATIO = 100.0
_LEADING_TRIALS = 8  # Another kernel's leaders are tried only so early.
_FINALISTS = 5
_BUSY_FINALISTS = 2
# Batches are small for the first trials, while each measurement still changes the model's mind.
_EARLY_TRIALS = 48
_EARLY_BATCH = 4
_LATER_BATCH = 8


class KernelSearch:
    def __init__(
        self,
        spaces: Sequence[Space],
        count: int,
        patience: int,
        settings: Settings,
        ranker_of: Callable[[Space], Ranker],
        cache_mode: str = WARM,
        sampler: BaseSampler | None = None,
    ) -> None:
        """Takes a user's `sampler` for its own, in the place of the one that the settings name."""
        self.spaces = spaces
        self.count = count
        self.settings = settings
        self.workload = spaces[0].workload
        self.cache_mode = cache_mode
        self.history = History()
        self.has_new_trials = False
        self.postponed = False  # Its finals met a busy machine, and are held again at the end.
        self._stopped: StopReason | None = None
        self._patience = patience
        self._has_prior = settings.sampler == "costmodel" and len(ranker_of(spaces[0]).trust) > 1
        self.negligible = False
        self._exhausted = False
        self._asked: dict[Schedule, optuna.Trial] = {}
        self._predicted: dict[Schedule, float] = {}
        seed = zlib.crc32(f"{settings.seed} {self.workload.line}".encode())
        self._sampler: ScheduleSampler
        if settings.sampler == "tpe":
            sampler = TPESampler(seed=seed, multivariate=True, group=True)
        if sampler:
            self._sampler = OptunaSampler(spaces, self.history, seed, sampler)
        elif settings.sampler == "costmodel":
            self._sampler = CostModelSampler(spaces, self.history, seed, ranker_of)
        else:
            self._sampler = RandomSampler(spaces, self.history, seed)

    @cached_property
    def study(self) -> optuna.Study:
        """Creates the study on first use, since a short run reaches few kernels of a long list."""
        return new_study(self.workload.line, sampler=self._sampler)

    @property
    def weight_ms(self) -> float:
        """Returns the best time so far, summed over all of the kernel's repeats."""
        return self.count * (self.history.anchor_ms or 0) * (self.history.best_ratio or 0)

    @property
    def trials_left(self) -> int:
        """Returns how many trials are still to come if nothing improves any more."""
        if self._stopped or self._exhausted or self.negligible:
            return 0
        left = self.settings.trials - len(self.history)
        if self.settings.early_stop:
            left = min(left, self._trials_to_converge)
        return max(0, left)

    @property
    def _trials_to_converge(self) -> int:
        if not self.history.best_ratio:
            return MOST_TRIALS
        patient = self._patience + _DESCENT_TRIALS - self.history.since_gain
        return max(patient, len(self._untried_starts))

    @property
    def _untried_starts(self) -> list[Schedule]:
        """Returns the untried starts of the default's rivals. They run whatever a model thinks."""
        first, *further = self.spaces
        starts = [*(s for space in further for s in space.starting_points), *first.rival_starts]
        return [schedule for schedule in starts if schedule not in self.history.seen]

    @property
    def expected_trials_left(self) -> int:
        """Estimates the trials that are left, for the ETA."""
        if not (self.settings.early_stop and self.trials_left):
            return self.trials_left
        # Early on, a gain usually renews the patience more than once.
        renewals = max(0, 2 * self._patience - len(self.history)) // 2
        left = min(self.trials_left, self._patience + _DESCENT_TRIALS) + renewals
        return min(left, self.settings.trials - len(self.history))

    @property
    def stop_reason(self) -> StopReason | None:
        if self.trials_left:
            return None
        if self._stopped:
            return self._stopped
        if self._exhausted:
            return StopReason.EXHAUSTED
        if self.negligible:
            return StopReason.NEGLIGIBLE
        return StopReason.TRIALS if self._trials_to_converge else StopReason.CONVERGED

    def stop(self, reason: StopReason) -> None:
        """Leaves only the finals to do."""
        self._stopped = reason

    def propose(self, hints: Hints, size: int | None = None) -> list[Schedule]:
        """Returns the next batch. The first is one schedule alone, which weighs the kernel."""
        done = len(self.history) + len(self._asked)
        size = min(self.trials_left - len(self._asked), size or _batch_size(done))
        ending = self.settings.trials - done <= min(_DESCENT_TRIALS, self.settings.trials // 4)
        descend = ending or self.history.since_gain >= self._patience
        self._sampler.begin_batch(size, self._first_of_batch(hints, done), descend=descend)
        batch: list[Schedule] = []
        for _ in range(size):
            asked = self.study.ask()
            if (schedule := self._sampler.chosen) is None:
                self.study.tell(asked, state=TrialState.PRUNED)
                self._exhausted = not batch
                break
            self._sampler.parameters.suggest(asked, schedule)
            self._asked[schedule] = asked
            batch.append(schedule)
        if batch:
            self._predicted |= self._sampler.predicted_ratios(batch)
        return batch

    def _first_of_batch(self, hints: Hints, done: int) -> list[Schedule]:
        """Returns the schedules that go ahead of the sampler's own picks."""

        def untried(schedules: Sequence[Schedule]) -> list[Schedule]:
            return [s for s in schedules if s not in self.history.seen and s not in self._asked]

        leaders = untried(hints.leaders) if done < _LEADING_TRIALS else []
        first = leaders + untried(hints.neighbours)[:1]
        if done:
            first += self._untried_starts
        elif not (self._has_prior or hints.leaders):
            # Every trial times the default as its anchor, so with a prior no trial is spent on it.
            first.insert(0, self.spaces[0].starting_points[0])
        return first

    def with_prediction(self, trial: Trial) -> Trial:
        return replace(trial, predicted_ratio=self._predicted.pop(trial.schedule, None))

    def finalists(self, *earlier_winners: Schedule | None) -> list[Schedule]:
        """Returns the schedules that enter the finals.

        The default leads them, and so wins a tie. A schedule that was once wrong is out.
        """
        ranked = self.history.leaders(len(self.history))
        portable = first_admitted(backend_of(self.spaces[0].machine).export_constraint, ranked)
        best = ranked[:_FINALISTS] + self.history.busy_leaders(_BUSY_FINALISTS)
        candidates = [self.spaces[0].default, *best, portable, *earlier_winners]
        return [s for s in dict.fromkeys(candidates) if s and s not in self.history.wrong]

    def tell(self, trial: Trial) -> None:
        """Takes in a trial that this search proposed, or one from another run."""
        self.history.add(trial)
        value = math.log(trial.ratio or _FAILURE_RATIO)
        asked = self._asked.pop(trial.schedule, None)
        parameters = self._sampler.parameters
        if trial.schedule not in parameters:
            if asked:
                self.study.tell(asked, state=TrialState.FAIL)
        elif asked:
            self.study.tell(asked, value)
        else:
            told = create_trial(
                params=parameters.values(trial.schedule),
                distributions=parameters.distributions(trial.schedule),
                value=value,
            )
            self.study.add_trial(told)


def _batch_size(done: int) -> int:
    if not done:
        return 1
    return _EARLY_BATCH if done < _EARLY_TRIALS else _LATER_BATCH
