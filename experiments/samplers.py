"""Replays the samplers on fully recorded subspaces: trials to get within 3% of the best.

Each search starts from an empty DB and the default schedule, and runs the real tuning loop.
"""

import argparse
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.measure.replay import ReplayRunner
from autosched.results import Progress
from autosched.search.loop import tune_on
from autosched.search.run import TuningRun
from autosched.search.settings import SAMPLERS, Settings
from autosched.workloads.base import Workload
from experiments import recordings

WITHIN = 1.03
MOST_TRIALS = 600


class _Reached(Exception):
    pass


def trials_to_reach(
    goal: float, workload: Workload, runner: ReplayRunner, settings: Settings
) -> int:
    def stop_at_goal(_: Progress) -> None:
        if (tuner.new_trials[-1].ratio or np.inf) <= goal:
            raise _Reached

    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Connection(Path(folder, "replay.db"), create=True)) as connection,
    ):
        connection.query("PRAGMA synchronous = OFF")
        store = Store(connection, runner.origin)
        tuner = TuningRun(
            {workload: 1}, runner.machine, store, settings, stop_at_goal, runner.spaces
        )
        with suppress(_Reached):
            tune_on(runner, tuner)
        return len(tuner.new_trials)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=recordings.DATA)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--samplers", nargs="+", default=SAMPLERS)
    options = parser.parse_args()
    for path in sorted(options.data.glob("*.csv.gz")):
        workload, machine, trials = recordings.load(path)
        runner = ReplayRunner(machine, {workload: trials})
        ratios = np.array([trial.ratio for trial in trials])
        goal = WITHIN * ratios.min()
        start = runner.measure(workload, runner.spaces(workload, machine)[0].default, None)
        print(
            f"{workload.name}, threads={machine.threads} (replayed): {len(trials)} points, "
            f"{(ratios <= goal).sum()} within 3%; the start is {start.ratio / ratios.min():.3f}x"
        )
        for sampler in options.samplers:
            needed = [
                trials_to_reach(
                    goal, workload, runner, Settings(MOST_TRIALS, None, False, sampler, seed)
                )
                for seed in range(options.first_seed, options.first_seed + options.seeds)
            ]
            low, median, high = np.percentile(needed, [25, 50, 75])
            print(f"  {sampler:10} median {median:5.1f} trials, quartiles {low:.0f} and {high:.0f}")


if __name__ == "__main__":
    main()
