"""Holds what the user may choose about a search."""

import math
import re
from dataclasses import dataclass

from autosched.errors import InputError

SAMPLERS = ("costmodel", "tpe", "random")
MOST_TRIALS = 10**9
AUTO, NONE = "auto", "none"

_UNIT_S = {"h": 3600, "m": 60, "s": 1, "": 1}
_PART = r"([0-9]+(?:\.[0-9]+)?) *(?:(h)(?:ours?|rs?)?|(m)(?:inutes?|ins?)?|(s)(?:econds?|ecs?)?) *"


@dataclass(frozen=True)
class Settings:
    trials: int = 1000
    time_budget_s: float | None = None
    early_stop: bool = True
    sampler: str = "costmodel"
    seed: int = 0
    nnfusion: bool = False  # Whether to search only the schedules that NNFusion can take.
    retime: bool = False  # Whether to hold the finals again, in place of a search.

    def __post_init__(self) -> None:
        if not isinstance(self.trials, int) or not 0 <= self.trials <= MOST_TRIALS:
            raise InputError(f"trials must be from 0 to {MOST_TRIALS:,}, not {self.trials!r}")
        if self.time_budget_s is not None and not 0 < self.time_budget_s < math.inf:
            raise InputError("the time budget must be more than zero, as in 90s, 10m or 1h30m")
        if self.sampler not in SAMPLERS:
            raise InputError(f"unknown sampler {self.sampler!r}; choose {', '.join(SAMPLERS)}")
        if not isinstance(self.seed, int) or self.seed < 0:
            raise InputError(f"the seed must be a whole number from 0, not {self.seed!r}")


def parse_duration(duration: str | float) -> float:
    """Returns seconds, from a number of them or from text such as `90s`, `10m` or `1h30m`."""
    text = str(duration).strip().lower()
    if re.fullmatch(f"(?:{_PART})+", text):
        return sum(float(n) * _UNIT_S["".join(unit)] for n, *unit in re.findall(_PART, text))
    try:
        return float(text)
    except ValueError:
        raise InputError(
            f"cannot read the time budget {duration!r}; write it as 90s, 10m or 1h30m"
        ) from None
