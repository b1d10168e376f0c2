"""Lists the searches that the replays compare. In two, Optuna drafts what LightGBM then ranks."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import numpy as np
from optuna import Study
from optuna.samplers import BaseSampler, QMCSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from autosched.search import kernel_search
from autosched.search.costmodel_sampler import CostModelSampler
from autosched.search.parameters import new_study
from autosched.search.samplers import sampled_schedule
from autosched.search.settings import Settings
from autosched.spaces.space import Space

_DRAFTERS: dict[str, Callable[[int], BaseSampler]] = {
    "cost model, TPE's drafts": lambda seed: TPESampler(seed=seed, multivariate=True),
    "cost model, QMC's drafts": lambda seed: QMCSampler(seed=seed, scramble=True),
}
_SAMPLERS = {"cost model": "costmodel", **dict.fromkeys(_DRAFTERS, "costmodel"), "TPE": "tpe"}
SEARCHES = list(_SAMPLERS)

_DRAFTS = 32  # For each batch. Even so few take longer than all of the random ones.


@contextmanager
def settings_of(search: str, budget: int, seed: int) -> Iterator[Settings]:
    """Yields the settings of a search, which holds while it is open."""
    with warnings.catch_warnings(action="ignore"):  # Optuna calls QMC experimental.
        drafter = _DRAFTERS[search](seed) if search in _DRAFTERS else None

    class Drafting(CostModelSampler):
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            # Drafts are no trials, so they are asked of a second study that sees the results.
            self._mirror = new_study("drafts", sampler=RandomSampler())
            self._mirror.ask()

        def after_trial(self, _: Study, trial: FrozenTrial, state: TrialState, values: Any) -> None:
            if values:
                told = create_trial(
                    params=trial.params, distributions=trial.distributions, values=values
                )
                self._mirror.add_trial(told)

        def _fresh_drafts(self, space: Space) -> np.ndarray:
            assert drafter
            asking = self._mirror, self._mirror.get_trials(deepcopy=False)[0], self.parameters
            drafts = (sampled_schedule(drafter, *asking) for _ in range(_DRAFTS))
            return space.points(draft for draft in drafts if draft.template == space.template)

    patched = mock.patch.object(kernel_search, "CostModelSampler", Drafting)
    with warnings.catch_warnings(action="ignore"), patched if drafter else nullcontext():
        yield Settings(budget, early_stop=False, sampler=_SAMPLERS.get(search, search), seed=seed)
