"""Holds Optuna samplers that propose only valid schedules, and never the same one twice.

In a study, a trial's parameters are its template and the values of that template's knobs.
"""

import copy
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from autosched.errors import InputError
from autosched.search.history import History
from autosched.search.parameters import TEMPLATE, Parameters
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space

_FIRST_DRAWS = 8


class ScheduleSampler(BaseSampler):
    """Chooses a whole schedule as each trial begins, since knobs are valid only together."""

    def __init__(self, spaces: Sequence[Space], history: History, seed: int) -> None:
        self.spaces = {space.template: space for space in spaces}
        self.parameters = Parameters(spaces)
        self.history = history
        self.rng = np.random.default_rng(seed)
        self.chosen: Schedule | None = None  # The newest trial's, or None if nothing is left.
        self._queue: deque[Schedule] = deque()
        self._proposed: set[Schedule] = set()

    def begin_batch(self, size: int, first: Iterable[Schedule], *, descend: bool) -> None:
        """Announces that the next `size` trials are measured together, and start with `first`."""
        self._queue = deque(dict.fromkeys(filter(self._is_new, first)))

    def predicted_ratios(self, schedules: Sequence[Schedule]) -> dict[Schedule, float]:
        """Returns each schedule's time over the default's, if this sampler has a model."""
        return {}

    @abstractmethod
    def _choose(self, study: Study, trial: FrozenTrial) -> Schedule | None: ...

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        self.chosen = self._queue.popleft() if self._queue else self._choose(study, trial)
        if self.chosen:
            self._proposed.add(self.chosen)

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        assert self.chosen
        return self.parameters.values(self.chosen)[param_name]

    def _is_new(self, schedule: Schedule) -> bool:
        return schedule not in self.history.seen and schedule not in self._proposed

    def _first_new(self, space: Space, points: np.ndarray) -> Schedule | None:
        return next(filter(self._is_new, map(space.schedule, points)), None)

    def _any_new(self) -> Schedule | None:
        spaces = list(self.spaces.values())
        # A few draws usually do. Failing that, it draws more than have ever been used.
        for count in (_FIRST_DRAWS, len(self.history.seen | self._proposed) + 1):
            for number in self.rng.permutation(len(spaces)):
                space = spaces[number]
                if found := self._first_new(space, space.sample(self.rng, count)):
                    return found
        return None


class RandomSampler(ScheduleSampler):
    def _choose(self, study: Study, trial: FrozenTrial) -> Schedule | None:
        return self._any_new()


class OptunaSampler(ScheduleSampler):
    """Asks any of Optuna's samplers. An invalid or repeated point moves nearby, at no cost."""

    def __init__(
        self, spaces: Sequence[Space], history: History, seed: int, sampler: BaseSampler
    ) -> None:
        super().__init__(spaces, history, seed)
        self._sampler = sampler
        self._its_trials: set[int] = set()

    def _choose(self, study: Study, trial: FrozenTrial) -> Schedule | None:
        self._sampler.before_trial(study, trial)
        self._its_trials.add(trial.number)
        # It may have just given the trial attributes, which the study's copy has.
        stored = study.get_trials(deepcopy=False)[trial.number]
        wanted = sampled_schedule(self._sampler, study, stored, self.parameters)
        if self._is_new(wanted):
            return wanted
        space = self.spaces[wanted.template]
        nearby = self.rng.permutation(space.neighbours(wanted))
        return self._first_new(space, nearby) or self._any_new()

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        if trial.number in self._its_trials:
            # A sampler that has run out stops the study, which raises outside `optimize`.
            with suppress(RuntimeError):
                self._sampler.after_trial(study, trial, state, values)


def sampled_schedule(
    sampler: BaseSampler, study: Study, trial: FrozenTrial, parameters: Parameters
) -> Schedule:
    """Asks for a template and then its knobs, as an objective would, and makes them valid."""
    trial = copy.deepcopy(trial)
    together = sampler.sample_relative(
        study, trial, sampler.infer_relative_search_space(study, trial)
    )

    def ask(name: str, distribution: Any) -> Any:
        if distribution.single():
            value = distribution.choices[0] if name == TEMPLATE else distribution.low
        elif name in together:
            value = together[name]
        else:
            try:
                value = sampler.sample_independent(study, trial, name, distribution)
            except ValueError as error:
                raise InputError(
                    f"the sampler cannot draw {name} = {distribution}: {error}"
                ) from None
        trial.params[name], trial.distributions[name] = value, distribution
        return value

    space = parameters.space(ask(TEMPLATE, parameters.templates))
    asked = [ask(*pair) for pair in parameters.knobs(space.template).items()]
    return space.refit(dict(zip(space.choices, map(round, asked), strict=True)))
