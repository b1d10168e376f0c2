"""Replays the samplers on a space that was timed whole on an A100: trials to near its optimum.

It is Kernel Tuner's convolution, and none of our templates. So the cost model has no analytical
estimate here, and sees only the knobs and their products. Failed points cost a trial.
"""

import gzip
import json
import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import numpy as np

from autosched.costmodel.examples import Examples
from autosched.costmodel.features import featurize
from autosched.costmodel.training import Hyperparameters, TrainingGroup, fit_prior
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
from autosched.workloads.conv2d import Conv2d
from experiments.common import arguments, publish
from experiments.corpus import add_corpus_argument
from experiments.replays import on_every_core, recorded_trial, scratch_store

WORKLOAD = Conv2d(batch=1, channels=1, image=(4110, 4110), filters=1, kernel=(15, 15))
GOALS = 1.10, 1.05
# A search starts from the plainest kernel: a square block, and one result for each thread.
START = {
    "block_size_x": 16,
    "block_size_y": 16,
    "tile_size_x": 1,
    "tile_size_y": 1,
    "read_only": 0,
    "use_padding": 0,
    "use_shmem": 1,
}

_HALO = WORKLOAD.kernel[0] - 1
_WARP_THREADS = 32
_SAMPLERS = {"cost model": "costmodel", "cost model, from the A4000": "costmodel", "TPE": "tpe"}


class ForeignSpace(Space):
    """Provides only what a recording needs of the space that it narrows."""

    template = "foreign"
    version = 1

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return False

    def _choices(self) -> Mapping[str, Iterable[int]]:
        return {name: [value] for name, value in START.items()}

    def _valid(self, knobs: Columns) -> np.ndarray:
        return np.array(True)

    def _heuristic(self) -> dict[str, int]:
        return START

    def _cost(self, knobs: Columns) -> NoReturn:
        raise TypeError("a foreign kernel has no cost")

    def program(self, schedule: Schedule) -> Program:
        raise TypeError("a foreign kernel cannot be built")


@featurize.register
def _features(space: ForeignSpace, points: np.ndarray) -> np.ndarray:
    knobs = dict(zip(space.choices, points.T, strict=True))
    width, height = (knobs[f"block_size_{axis}"] * knobs[f"tile_size_{axis}"] for axis in "xy")
    threads = knobs["block_size_x"] * knobs["block_size_y"]
    no_estimate = np.ones(len(points))  # It takes the column of the estimated gain.
    shared = knobs["use_shmem"] * (width + _HALO) * (height + _HALO)
    derived = [
        threads,
        no_estimate,
        width,
        height,
        shared,
        knobs["tile_size_x"] * knobs["tile_size_y"],
        knobs["block_size_x"] % _WARP_THREADS,
    ]
    return np.column_stack([*derived, points]).astype(np.float32)


def read_trials(path: Path) -> list[Trial]:
    with gzip.open(path) as file:
        rows = json.load(file)["cache"].values()
    trials = []
    for row in rows:
        knobs = {name: row[name] for name in START}
        schedule = Schedule.of(ForeignSpace.template, ForeignSpace.version, knobs)
        if isinstance(row["time"], float):
            trials.append(recorded_trial(schedule, row["time"]))
        else:
            trials.append(Trial(schedule, Outcome.RUN_ERROR))
    return trials


def times_of(trials: Iterable[Trial]) -> np.ndarray:
    """Returns each trial's milliseconds, which are infinite for one that failed."""
    return np.array([trial.ratio or np.inf for trial in trials])


class _Reached(Exception):
    pass


def trials_to_goals(
    runner: ReplayRunner, best_ms: float, settings: Settings, sources: TransferSources
) -> list[float]:
    """Returns the trials that each goal takes, or infinity if the budget does not reach it."""

    def stop_at_goal(_: Progress) -> None:
        if (run.new_trials[-1].ratio or np.inf) <= min(GOALS) * best_ms:
            raise _Reached

    with scratch_store() as store, suppress(_Reached):
        run = TuningRun(
            {WORKLOAD: 1},
            runner.machine,
            store,
            settings,
            on_progress=stop_at_goal,
            spaces=runner.spaces,
            sources=sources,
        )
        tune_on(LoneDevice(runner), run)
    times = times_of(run.new_trials)
    return [min(np.flatnonzero(times <= goal * best_ms) + 1.0, default=np.inf) for goal in GOALS]


def replay_samplers(
    a100: list[Trial], a4000: list[Trial], budget: int, seeds: int
) -> dict[str, np.ndarray]:
    """Returns the trials that each sampler needs on the A100, by seed and goal."""
    machine = Machine(CATALOGUE["a100"][1])
    space = ForeignSpace(WORKLOAD, machine)
    runner = ReplayRunner(machine, {WORKLOAD: a100}, whole=lambda *_: [space])
    features = featurize(space, space.points(trial.schedule for trial in a4000))
    group = TrainingGroup(shape="", examples=Examples(features, 1 / times_of(a4000)))
    times = times_of(a100)
    best_ms = times.min()

    def one_seed(seed: int) -> list[list[float]]:
        transfer = TransferSources({"A4000": fit_prior([group], Hyperparameters(), seed)})
        found = []
        for name, sampler in _SAMPLERS.items():
            settings = Settings(budget, early_stop=False, sampler=sampler, seed=seed)
            sources = transfer if "A4000" in name else TransferSources()
            found.append(trials_to_goals(runner, best_ms, settings, sources))
        shuffled = np.random.default_rng(seed).permutation(times)
        at_random = [float(np.argmax(shuffled <= goal * best_ms) + 1) for goal in GOALS]
        return [*found, at_random]

    by_sampler = np.swapaxes(on_every_core(one_seed, seeds), 0, 1)
    return dict(zip([*_SAMPLERS, "random picks"], by_sampler, strict=True))


def main() -> None:
    parser = arguments(__doc__)
    add_corpus_argument(parser)
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--trials", type=int, default=600, help="the most for one search")
    options = parser.parse_args()
    started = time.time()
    logging.getLogger("autosched.search").setLevel(logging.ERROR)  # Failed points are expected.
    a100 = read_trials(options.corpus / "exhaustive" / "A100.json.gz")
    a4000 = read_trials(options.corpus / "exhaustive" / "A4000.json.gz")
    needed = replay_samplers(a100, a4000, options.trials, options.seeds)
    times = times_of(a100)
    goals = [
        {
            "within": goal,
            "points": int((times <= goal * times.min()).sum()),
            # Each seed has a count, or null if its search did not get there within the budget.
            "trials": {
                name: [int(count) if count < np.inf else None for count in counts[:, column]]
                for name, counts in needed.items()
            },
        }
        for column, goal in enumerate(GOALS)
    ]
    metrics = {
        f"{name} to {goal}": min(float(median), len(times))
        for name, counts in needed.items()
        for goal, median in zip(GOALS, np.median(counts, axis=0), strict=True)
    }
    result = {"points": len(times), "budget": options.trials, "goals": goals}
    publish("exhaustive", started, result, metrics)


if __name__ == "__main__":
    main()
