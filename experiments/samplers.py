"""Replays the samplers on fully recorded subspaces: trials to get within 3% of the best.

Each search starts from an empty DB and the default schedule, and runs the real tuning loop.
"""

import argparse
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from autosched.measure.pool import LoneDevice
from autosched.search.loop import tune_on
from autosched.search.progress import Progress
from autosched.search.replay import ReplayRunner
from autosched.search.run import TuningRun
from autosched.search.settings import SAMPLERS, Settings
from autosched.workloads.base import Workload
from experiments import recordings
from experiments.common import publish
from experiments.replays import scratch_store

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=recordings.DATA)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--samplers", nargs="+", default=SAMPLERS)
    options = parser.parse_args()
    started = time.time()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    rows, metrics = [], {}
    for path in sorted(options.data.glob("*.csv.gz")):
        workload, machine, trials = recordings.load(path)
        runner = ReplayRunner(machine, {workload: trials})
        goal = WITHIN * min(trial.ratio or np.inf for trial in trials)
        needed = {}
        for sampler in options.samplers:
            searches = [
                Settings(MOST_TRIALS, early_stop=False, sampler=sampler, seed=seed)
                for seed in seeds
            ]
            needed[sampler] = [trials_to_reach(goal, workload, runner, s) for s in searches]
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
