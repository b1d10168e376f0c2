"""Times contenders in turns, so that a drifting machine treats them all alike."""

from collections.abc import Callable, Hashable, Mapping
from statistics import median
from time import perf_counter
from typing import TypeVar

import numpy as np

from autosched.results import paired_ratio

# Runs a contender for at least the given seconds, and gives each stage's mean milliseconds.
Timer = Callable[[float], np.ndarray]
Name = TypeVar("Name", bound=Hashable)

# Thread pools are told to sleep after this long, so that one cannot spin into another's turn.
SPIN_S = 0.001
# TVM counts yields and not time. Its default is over a tenth of a second.
TVM_SPIN = {"TVM_THREAD_POOL_SPIN_COUNT": "1000"}
_WARM_UP_S = 2 * SPIN_S
_SAMPLE_S = 0.002
_NEEDS_NO_WARM_UP_MS = 40  # A run this long has outlived whatever was in the caches.


def timer_of(call: Callable[[], object]) -> Timer:
    def timer(seconds: float) -> np.ndarray:
        start, runs = perf_counter(), 0
        while not runs or perf_counter() - start < seconds:
            call()
            runs += 1
        return np.array([(perf_counter() - start) * 1e3 / runs])

    return timer


def interleave(
    timers: Mapping[Name, Timer],
    seconds: float,
    least_rounds: int = 3,
) -> dict[Name, np.ndarray]:
    """For each contender, milliseconds by round and stage. Each round has a new order."""
    rng, names = np.random.default_rng(0), list(timers)
    samples: dict[Name, list[np.ndarray]] = {name: [] for name in names}
    end = perf_counter() + seconds
    while len(samples[names[0]]) < least_rounds or perf_counter() < end:
        for number in rng.permutation(len(names)):
            timer, taken = timers[names[number]], samples[names[number]]
            if not taken or taken[-1].sum() < _NEEDS_NO_WARM_UP_MS:
                timer(_WARM_UP_S)
            taken.append(timer(_SAMPLE_S))
    return {name: np.array(rounds) for name, rounds in samples.items()}


def steady_times(samples: Mapping[Name, np.ndarray]) -> dict[Name, float]:
    """Each contender's milliseconds, after taking out the pace of the machine in each round."""
    totals = {name: rounds.sum(axis=1).tolist() for name, rounds in samples.items()}
    pace = np.exp(np.log(list(totals.values())).mean(axis=0)).tolist()
    return {name: paired_ratio(times, pace) * median(pace) for name, times in totals.items()}
