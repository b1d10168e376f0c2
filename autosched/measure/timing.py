"""Times contenders in turns, so that a drifting machine treats them all alike."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from time import perf_counter, sleep
from typing import Any, TypeVar

import numpy as np

from autosched.measure.records import paired_ratio
from autosched.system.affinity import leave_workers_cores
from autosched.system.contention import CoreWatch, TimedSample, disturbed, stolen_seconds
from autosched.system.spinning import SPIN_S

# Runs a contender for at least the given seconds, and gives each stage's mean milliseconds.
Timer = Callable[[float], np.ndarray]
Name = TypeVar("Name", bound=Hashable)

_WARM_UP_S = 2 * SPIN_S
_SAMPLE_S = 0.002
_NEEDS_NO_WARM_UP_MS = 40  # A run this long has outlived whatever was in the caches.
_MOST_STOLEN_SHARE = 0.2
_STEAL_RESOLUTION_S = 0.01
_BUSY_QUANTILE = 0.25


def timer_of(call: Callable[[], object]) -> Timer:
    def timer(seconds: float) -> np.ndarray:
        start = perf_counter()
        runs = 0
        while not runs or perf_counter() - start < seconds:
            call()
            runs += 1
        return np.array([(perf_counter() - start) * 1e3 / runs])

    return timer


class Rounds(dict[Name, np.ndarray]):
    """Maps each contender to its milliseconds, by round and stage."""

    def __init__(self, rounds: Sequence[Mapping[Name, TimedSample]], *, busy: bool) -> None:
        self.busy = busy  # Other work took the cores for most of the time.
        self._samples = {name: [taken[name] for taken in rounds] for name in rounds[0]}
        for name, samples in self._samples.items():
            self[name] = np.array([s.net_ms if busy else s.stages_ms for s in samples])

    def least_ms(self, name: Name, threads: int) -> float:
        """Returns the fastest sample's time, or its CPU time for each thread if that is less.

        On a busy machine, a contender may have got fewer cores than threads in every sample.
        """
        cpu_ms = [s.stages_ms.sum() * s.cores for s in self._samples[name] if s.cores > 0]
        return float(min(self[name].sum(axis=1).min(), min(cpu_ms, default=np.inf) / threads))


@dataclass
class _Tally:
    """Collects the rounds that were disturbed, or those that were not."""

    rounds: list[dict[Any, TimedSample]] = field(default_factory=list)
    seconds: float = 0.0

    def reaches(self, seconds: float, rounds: int) -> bool:
        return self.seconds >= seconds and len(self.rounds) >= rounds


def interleave(
    timers: Mapping[Name, Timer],
    seconds: float,
    least_rounds: int = 3,
    *,
    on_host: bool = True,
) -> Rounds[Name]:
    """Times the contenders in rounds, each in a new order.

    A round that other work disturbed is taken again. If such rounds are the first to fill
    `seconds` and `least_rounds`, the result is `busy`. So it takes twice as long at most.
    """
    rng = np.random.default_rng(0)
    names = list(timers)
    quiet, spoiled = _Tally(), _Tally()
    latest: dict[Name, TimedSample] = {}
    began = perf_counter()
    stolen_before = stolen_seconds()
    while not any(tally.reaches(seconds, least_rounds) for tally in (quiet, spoiled)):
        start = perf_counter()
        order = [names[number] for number in rng.permutation(len(names))]
        latest = {name: _turn(timers[name], latest.get(name), on_host) for name in order}
        tally = spoiled if disturbed(latest.values()) else quiet
        tally.rounds.append(latest)
        tally.seconds += perf_counter() - start

    stolen_s = (stolen_seconds() - stolen_before).max(initial=0) if on_host else 0
    robbed = stolen_s > _STEAL_RESOLUTION_S + _MOST_STOLEN_SHARE * (perf_counter() - began)
    busy = bool(robbed) or not quiet.reaches(seconds, least_rounds)
    kept = quiet.rounds + spoiled.rounds if busy else quiet.rounds
    return Rounds([{name: taken[name] for name in names} for taken in kept], busy=busy)


def _turn(timer: Timer, previous: TimedSample | None, on_host: bool) -> TimedSample:
    leave_workers_cores()
    with CoreWatch(enabled=on_host) as watch:
        start = perf_counter()
        waited_before_s = watch.caller_wait_s()
        if previous is None or previous.stages_ms.sum() < _NEEDS_NO_WARM_UP_MS:
            timer(_WARM_UP_S)
        elif on_host:
            sleep(_WARM_UP_S)  # The last contender's threads stop spinning.
        # Another process can fall into step with the turns, and take the warm-ups alone.
        waited_s = watch.caller_wait_s() - waited_before_s
        lost_before = (waited_s - SPIN_S) / (perf_counter() - start)
        sample = watch.sample(lambda: timer(_SAMPLE_S))
    return replace(sample, lost=max(sample.lost, lost_before))


def steady_times(samples: Mapping[Name, np.ndarray]) -> dict[Name, float]:
    """Returns each contender's milliseconds, without the pace of the machine in each round."""
    totals = {name: rounds.sum(axis=1).tolist() for name, rounds in samples.items()}
    if isinstance(samples, Rounds) and samples.busy:
        # Other work hits contenders unevenly and only adds time, so the fast samples are truest.
        return {name: float(np.quantile(times, _BUSY_QUANTILE)) for name, times in totals.items()}
    pace = np.exp(np.log(list(totals.values())).mean(axis=0)).tolist()
    return {name: paired_ratio(times, pace) * median(pace) for name, times in totals.items()}
