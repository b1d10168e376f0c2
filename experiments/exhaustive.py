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
from experiments.replays import on_every_core, scratch_store

WORKLOAD = Conv2d(1, 1, (4110, 4110), 1, (15, 15))
GOALS = 1.10, 1.05
# The plainest kernel: a square block, and one result for each thread.
START = {
    "block_size_x": 16,
    "block_size_y": 16,
    "tile_size_x": 1,
    "tile_size_y": 1,
    "read_only": 0,
    "use_padding": 0,
    "use_shmem": 1,
}


class ForeignSpace(Space):
    """Only what a recording needs of the space that it narrows."""

    template, version = "foreign", 1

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
        raise TypeError("a foreign kernel has no profile")

    def program(self, schedule: Schedule) -> Program:
        raise TypeError("a foreign kernel cannot be built")


@featurize.register
def _features(space: ForeignSpace, points: np.ndarray) -> np.ndarray:
    k = dict(zip(space.choices, points.T, strict=True))
    width, height = (k[f"block_size_{axis}"] * k[f"tile_size_{axis}"] for axis in "xy")
    threads, no_estimate = k["block_size_x"] * k["block_size_y"], np.ones(len(points))
    shared = k["use_shmem"] * (width + 14) * (height + 14)
    derived = [
        threads,
        no_estimate,
        width,
        height,
        shared,
        k["tile_size_x"] * k["tile_size_y"],
        k["block_size_x"] % 32,
    ]
    return np.column_stack([*derived, points]).astype(np.float32)


def read_trials(path: Path) -> list[Trial]:
    with gzip.open(path) as file:
        rows = json.load(file)["cache"].values()
    trials = []
    for row in rows:
        schedule = Schedule.of(ForeignSpace.template, 1, {name: row[name] for name in START})
        timed = isinstance(row["time"], float)
        trials.append(
            Trial(schedule, Outcome.OK, "", (row["time"],), (1.0,))
            if timed
            else Trial(schedule, Outcome.RUN_ERROR)
        )
    return trials


class _Reached(Exception):
    pass


def trials_to_goals(
    runner: ReplayRunner, best_ms: float, settings: Settings, sources: TransferSources
) -> list[float]:
    """Infinite for a goal that the budget does not reach."""

    def stop_at_goal(_: Progress) -> None:
        if (run.new_trials[-1].ratio or np.inf) <= min(GOALS) * best_ms:
            raise _Reached

    with scratch_store() as store, suppress(_Reached):
        run = TuningRun(
            {WORKLOAD: 1}, runner.machine, store, settings, stop_at_goal, runner.spaces, sources
        )
        tune_on(LoneDevice(runner), run)
    times = np.array([trial.ratio or np.inf for trial in run.new_trials])
    return [min(np.flatnonzero(times <= goal * best_ms) + 1.0, default=np.inf) for goal in GOALS]


def main() -> None:
    parser = arguments(__doc__)
    add_corpus_argument(parser)
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--trials", type=int, default=600, help="the most for one search")
    options, started = parser.parse_args(), time.time()
    logging.getLogger("autosched.search").setLevel(logging.ERROR)  # Failed points are expected.
    a100, a4000 = (
        read_trials(options.corpus / "exhaustive" / f"{name}.json.gz") for name in ("A100", "A4000")
    )
    space = ForeignSpace(WORKLOAD, machine := Machine(CATALOGUE["a100"][1]))
    runner = ReplayRunner(machine, {WORKLOAD: a100}, lambda *_: [space])
    speeds = np.array([1 / (trial.ratio or np.inf) for trial in a4000])
    group = TrainingGroup(
        "", Examples(featurize(space, space.points(t.schedule for t in a4000)), speeds)
    )
    times = np.array([trial.ratio or np.inf for trial in a100])
    methods = {"cost model": "costmodel", "cost model, from the A4000": "costmodel", "TPE": "tpe"}

    def one_seed(seed: int) -> list[list[float]]:
        transfer = TransferSources({"A4000": fit_prior([group], Hyperparameters(), seed)})
        found = [
            trials_to_goals(
                runner,
                times.min(),
                Settings(options.trials, None, False, sampler, seed),
                transfer if "A4000" in name else TransferSources(),
            )
            for name, sampler in methods.items()
        ]
        shuffled = np.random.default_rng(seed).permutation(times)
        return [*found, [float(np.argmax(shuffled <= goal * times.min()) + 1) for goal in GOALS]]

    by_sampler = np.swapaxes(on_every_core(one_seed, options.seeds), 0, 1)
    needed = dict(zip([*methods, "random picks"], by_sampler, strict=True))
    goals = [
        {
            "within": goal,
            "points": int((times <= goal * times.min()).sum()),
            # By seed. A search that did not get there within its budget has null.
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
