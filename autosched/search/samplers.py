"""Holds Optuna samplers that propose only valid schedules, and never the same one twice.

In the study a trial's parameters are its template and, for each knob, the index of its value.
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial

from autosched.search.history import History
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space

TEMPLATE = "template"

_FIRST_DRAWS = 8


def template_distribution(spaces: Sequence[Space]) -> BaseDistribution:
    return CategoricalDistribution([space.template for space in spaces])


def knob_distributions(space: Space) -> dict[str, BaseDistribution]:
    return {
        f"{space.template}:{knob}": IntDistribution(0, len(values) - 1)
        for knob, values in space.choices.items()
    }


def parameters(space: Space, schedule: Schedule) -> dict[str, Any]:
    indices = {
        f"{space.template}:{knob}": int(np.searchsorted(space.choices[knob], value))
        for knob, value in schedule.settings
    }
    return {TEMPLATE: space.template, **indices}


class ScheduleSampler(BaseSampler):
    """Chooses a whole schedule as each trial begins, since knobs are valid only together."""

    def __init__(self, spaces: Sequence[Space], history: History, seed: int) -> None:
        self.spaces = {space.template: space for space in spaces}
        self.history = history
        self.rng = np.random.default_rng(seed)
        self.chosen: Schedule | None = None  # The newest trial's, or None if nothing is left.
        self._queue: deque[Schedule] = deque()
        self._proposed: set[Schedule] = set()
        self._parameters: dict[str, Any] = {}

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
            self._parameters = parameters(self.spaces[self.chosen.template], self.chosen)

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
        return self._parameters[param_name]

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


class TpeSampler(ScheduleSampler):
    """Asks Optuna's TPE. An invalid or repeated point moves nearby, so it costs no trial."""

    def __init__(self, spaces: Sequence[Space], history: History, seed: int) -> None:
        super().__init__(spaces, history, seed)
        self._tpe = TPESampler(seed=seed, multivariate=True)

    def _choose(self, study: Study, trial: FrozenTrial) -> Schedule | None:
        spaces = list(self.spaces.values())
        space = spaces[0]
        if len(spaces) > 1:
            templates = template_distribution(spaces)
            space = self.spaces[self._tpe.sample_independent(study, trial, TEMPLATE, templates)]
        free = {name: d for name, d in knob_distributions(space).items() if not d.single()}
        indices = self._tpe.sample_relative(study, trial, free)
        if not indices:  # TPE starts with random trials.
            return self._any_new()
        knobs = {
            knob: values[indices.get(f"{space.template}:{knob}", 0)]
            for knob, values in space.choices.items()
        }
        wanted = space.refit(knobs)
        if self._is_new(wanted):
            return wanted
        nearby = self.rng.permutation(space.neighbours(wanted))
        return self._first_new(space, nearby) or self._any_new()
