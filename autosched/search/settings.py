"""Holds what the user may choose about a search."""

import copy
import math
import re
import threading
from dataclasses import dataclass
from typing import Any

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
    sampler: Any = "costmodel"  # One of SAMPLERS, or a sampler of Optuna's.
    seed: int = 0
    nnfusion: bool = False  # Whether to search only the schedules that NNFusion can take.
    retime: bool = False  # Whether to hold the finals again, in place of a search.

    def __post_init__(self) -> None:
        if not isinstance(self.trials, int) or not 0 <= self.trials <= MOST_TRIALS:
            raise InputError(f"trials must be from 0 to {MOST_TRIALS:,}, not {self.trials!r}")
        if self.time_budget_s is not None and not 0 < self.time_budget_s < math.inf:
            raise InputError("the time budget must be more than zero, as in 90s, 10m or 1h30m")
        if self.sampler not in SAMPLERS and not _is_optuna_sampler(self.sampler):
            raise InputError(
                f"unknown sampler {self.sampler!r}; choose {', '.join(SAMPLERS)}, "
                "or in Python an object such as optuna.samplers.QMCSampler()"
            )
        if not isinstance(self.seed, int) or self.seed < 0:
            raise InputError(f"the seed must be a whole number from 0, not {self.seed!r}")

    def as_dict(self) -> dict[str, Any]:
        """Returns them as plain data, with a sampler of Optuna's by the name of its class."""
        name = self.sampler if self.sampler in SAMPLERS else type(self.sampler).__name__
        return vars(self) | {"sampler": name}

    def optuna_samplers(self, count: int) -> list[Any]:
        """Returns the user's sampler and then copies of it, since each serves only one study."""
        if self.sampler in SAMPLERS:
            return [None] * count
        copies = (copy.deepcopy(self.sampler, _new_locks(self.sampler)) for _ in range(count - 1))
        return [self.sampler, *copies]


def _new_locks(sampler: object) -> dict[int, Any]:
    """Returns a stand-in for each lock that a sampler holds, since `deepcopy` cannot make one."""
    locks: dict[int, Any] = {}
    for part in vars(sampler).values():
        if isinstance(part, type(threading.Lock())):
            locks[id(part)] = threading.Lock()
        elif _is_optuna_sampler(part):
            locks |= _new_locks(part)
    return locks


def _is_optuna_sampler(sampler: object) -> bool:
    if isinstance(sampler, str):
        return False
    from optuna.samplers import BaseSampler

    return isinstance(sampler, BaseSampler)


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
