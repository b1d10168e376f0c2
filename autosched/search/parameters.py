"""Describes a kernel's schedules as Optuna's parameters: a template, and its knobs' values."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from autosched.errors import InputError
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space

TEMPLATE = "template"

_LOG_RANGE = 8  # A knob whose values span this factor is sampled and plotted on a log scale.


class Parameters:
    def __init__(self, spaces: Sequence[Space]) -> None:
        self._all = spaces

    @cached_property
    def _spaces(self) -> dict[str, Space]:
        """Returns those with something to decide. Any other would only hide their parameters."""
        free = [s for s in self._all if any(len(values) > 1 for values in s.choices.values())]
        return {space.template: space for space in free or self._all}

    def __contains__(self, schedule: Schedule) -> bool:
        return schedule.template in self._spaces

    @cached_property
    def templates(self) -> BaseDistribution:
        return CategoricalDistribution(list(self._spaces))

    def space(self, template: str) -> Space:
        if template not in self._spaces:
            raise InputError(f"the sampler chose {template!r}; choose {', '.join(self._spaces)}")
        return self._spaces[template]

    def knobs(self, template: str) -> dict[str, IntDistribution]:
        return {
            f"{template}:{knob}": IntDistribution(low, high, log=0 < _LOG_RANGE * low <= high)
            for knob, values in self._spaces[template].choices.items()
            for low, high in [(int(values[0]), int(values[-1]))]
        }

    def distributions(self, schedule: Schedule) -> dict[str, BaseDistribution]:
        return {TEMPLATE: self.templates, **self.knobs(schedule.template)}

    def suggest(self, trial: optuna.Trial, schedule: Schedule) -> None:
        """Has the trial ask its sampler for each parameter that the schedule has."""
        if schedule in self:
            trial.suggest_categorical(TEMPLATE, list(self._spaces))
            for name, knob in self.knobs(schedule.template).items():
                trial.suggest_int(name, knob.low, knob.high, log=knob.log)

    def values(self, schedule: Schedule) -> dict[str, Any]:
        knobs = {f"{schedule.template}:{knob}": value for knob, value in schedule.settings}
        return {TEMPLATE: schedule.template, **knobs}


def new_study(name: str, **options: Any) -> optuna.Study:
    """Creates a study, without the line that Optuna logs for each."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(study_name=name, **options)
    finally:
        optuna.logging.set_verbosity(verbosity)
