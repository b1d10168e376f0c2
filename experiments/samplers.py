"""Replays the samplers on fully recorded subspaces: trials to get within 3% of the best.

Each search starts from an empty DB and the default schedule, and runs the real tuning loop.
"""

import argparse
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from autosched.measure.pool import LoneDevice
from autosched.search.loop import tune_on
from autosched.search.progress import Progress
from autosched.search.replay import ReplayRunner
from autosched.search.run import TuningRun
from autosched.search.settings import Settings
from autosched.workloads.base import Workload
from experiments import recordings
from experiments.common import publish
from experiments.drafts import SEARCHES, settings_of
from experiments.replays import on_every_core, scratch_store

WITHIN = 1.03
MOST_TRIALS = 600


class _Reached(Exception):
    pass


def trials_to_reach(
    goal: float, workload: Workload, runner: ReplayRunner, settings: Settings
) -> int:
    def stop_at_goal(_: Progress) -> None:
        if (run.new_trials[-1].ratio or np.inf) <= goal:
            raise _Reached

    with scratch_store() as store:
        run = TuningRun(
            {workload: 1},
            runner.machine,
            store,
            settings,
            on_progress=stop_at_goal,
            spaces=runner.spaces,
        )
        with suppress(_Reached):
            tune_on(LoneDevice(runner), run)
        return len(run.new_trials)


def _one_seed(
    goal: float, workload: Workload, runner: ReplayRunner, search: str, first: int, number: int
) -> int:
    with settings_of(search, MOST_TRIALS, first + number) as settings:
        return trials_to_reach(goal, workload, runner, settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=recordings.DATA)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--samplers", nargs="+", default=[*SEARCHES, "random"])
    options = parser.parse_args()
    started = time.time()
    rows, metrics = [], {}
    for path in sorted(options.data.glob("*.csv.gz")):
        workload, machine, trials = recordings.load(path)
        runner = ReplayRunner(machine, {workload: trials})
        goal = WITHIN * min(trial.ratio or np.inf for trial in trials)
        needed = {}
        for sampler in options.samplers:
            one_seed = partial(_one_seed, goal, workload, runner, sampler, options.first_seed)
            needed[sampler] = on_every_core(one_seed, options.seeds)
            metrics[f"{workload.name} {sampler}"] = float(np.median(needed[sampler]))
        rows.append(
            {
                "kernel": workload.name,
                "recorded_on": str(machine),
                "points": len(trials),
                "trials": needed,
            }
        )
    publish("samplers", started, {"budget": MOST_TRIALS, "rows": rows}, metrics)


if __name__ == "__main__":
    main()
