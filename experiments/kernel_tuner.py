"""Reads Kernel Tuner's cache files, so that the real tuning loop can replay their spaces.

Such a space has no analytical estimate. The cost model sees only its knobs and their products.
"""

import gzip
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from autosched.backends.cuda.templates.sketches.space import CudaSketches
from autosched.costmodel.features import featurize
from autosched.db.store import Store
from autosched.devices.catalogue import CATALOGUE
from autosched.devices.machine import Machine
from autosched.measure.pool import LoneDevice
from autosched.measure.records import Outcome, Trial
from autosched.search.loop import tune_on
from autosched.search.progress import Progress
from autosched.search.replay import ReplayRunner
from autosched.search.run import TuningRun
from autosched.search.settings import Settings
from autosched.search.transfer import TransferSources
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns, Space
from autosched.workloads.base import Workload
from autosched.workloads.lines import parse_line
from experiments.replays import recorded_trial

# The DB files the trials as those of one of TVM's sketches, under a line that stands for any.
WORKLOAD = parse_line("expression|x0+float32_64_64|y0+float32_64|f+y0=sum(x0[i0,k0],k0=64)")

_MOST_MULTIPLIED = 12


class ForeignSpace(Space):
    """Provides only what a recording needs of the space that it narrows."""

    template = CudaSketches.template
    version = CudaSketches.version
    needs_measuring = True
    has_nest_features = True

    def __init__(self, machine: Machine, values: Mapping[str, Sequence[int]]) -> None:
        super().__init__(WORKLOAD, machine)
        self._values = values

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return False

    def _choices(self) -> Mapping[str, Iterable[int]]:
        return self._values

    def _valid(self, knobs: Columns) -> np.ndarray:
        return np.array(True)

    def _heuristic(self) -> dict[str, int]:
        return {name: values[(len(values) - 1) // 2] for name, values in self.choices.items()}

    def _cost(self, knobs: Columns) -> NoReturn:
        raise TypeError("a foreign kernel has no cost")

    def program(self, schedule: Schedule) -> Program:
        raise TypeError("a foreign kernel cannot be built")


@featurize.register
def _features(space: ForeignSpace, points: np.ndarray) -> np.ndarray:
    sizes = [
        column
        for column, values in zip(points.T, space.choices.values(), strict=True)
        if len(values) > 2 and values[0] > 0
    ]
    products = [first * second for first, second in combinations(sizes[:_MOST_MULTIPLIED], 2)]
    no_estimate = np.ones((len(points), 2))  # It takes the columns of the estimated speed and gain.
    return np.column_stack([no_estimate, points, *products]).astype(np.float32)


@dataclass(frozen=True)
class Recording:
    device: str
    runner: ReplayRunner
    trials: list[Trial]

    @property
    def best_ms(self) -> float:
        return float(times_of(self.trials).min())


def read_recordings(paths: Sequence[Path]) -> list[Recording]:
    """Reads caches of one space. A knob that is no whole number from zero is numbered."""
    caches = [_read_cache(path) for path in paths]
    names = sorted(caches[0]["tune_params_keys"])
    for path, cache in zip(paths, caches, strict=True):
        if sorted(cache["tune_params_keys"]) != names:
            sys.exit(f"{path} has other parameters than {paths[0]}; give caches of one space")
    rows = [row for cache in caches for row in cache["cache"].values()]
    codes = {name: _codes([row[name] for row in rows]) for name in names}
    codes = {name: values for name, values in codes.items() if len(values) > 1}
    recordings = []
    for number, cache in enumerate(caches):
        # Only its name matters, and two caches may name one device.
        device = replace(CATALOGUE["a100"][0], name=f"{cache.get('device_name')} ({number})")
        machine = Machine(device)
        space = ForeignSpace(machine, {name: list(own.values()) for name, own in codes.items()})
        trials = [_trial(row, codes) for row in cache["cache"].values()]
        runner = ReplayRunner(machine, {WORKLOAD: trials}, whole=lambda *_, only=space: [only])
        recordings.append(Recording(str(cache.get("device_name")), runner, trials))
    return recordings


def _read_cache(path: Path) -> Any:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            cache = json.load(file)
        _ = cache["tune_params_keys"], cache["cache"].values()
    except (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError) as error:
        sys.exit(f"cannot read {path} as a cache of Kernel Tuner's: {error!r}")
    return cache


def _codes(values: Sequence[Any]) -> dict[str, int]:
    distinct = {str(value): value for value in values}
    if all(isinstance(value, int) and value >= 0 for value in distinct.values()):
        return {text: int(value) for text, value in distinct.items()}
    are_numbers = all(isinstance(value, int | float) for value in distinct.values())
    ordered = sorted(distinct, key=float if are_numbers else str)
    return {text: number for number, text in enumerate(ordered)}


def _trial(row: Mapping[str, Any], codes: Mapping[str, Mapping[str, int]]) -> Trial:
    knobs = {name: own[str(row[name])] for name, own in codes.items()}
    schedule = Schedule.of(ForeignSpace.template, ForeignSpace.version, knobs)
    ms = row.get("time")
    # A failure has the name of its cause for a time, or in an older cache 1e20.
    if isinstance(ms, int | float) and 0 < ms < 1e19:
        return recorded_trial(schedule, float(ms))
    return Trial(schedule, Outcome.RUN_ERROR)


def times_of(trials: Iterable[Trial]) -> np.ndarray:
    """Returns each trial's milliseconds, which are infinite for one that failed."""
    return np.array([trial.ratio or np.inf for trial in trials])


class _Reached(Exception):
    pass


def replay(
    recording: Recording,
    store: Store,
    settings: Settings,
    sources: TransferSources | None = None,
    goal_ms: float = 0,
) -> np.ndarray:
    """Tunes into the store until the goal or the budget, and returns each trial's milliseconds."""

    def stop_at_goal(_: Progress) -> None:
        if (run.new_trials[-1].ratio or np.inf) <= goal_ms:
            raise _Reached

    runner = recording.runner
    run = TuningRun(
        {WORKLOAD: 1},
        runner.machine,
        store,
        settings,
        on_progress=stop_at_goal,
        spaces=runner.spaces,
        sources=sources,
    )
    with suppress(_Reached):
        tune_on(LoneDevice(runner), run)
    run.end()
    return times_of(run.new_trials)
