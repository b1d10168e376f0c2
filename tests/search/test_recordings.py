"""Replays the real search on measured timings, which are rough where a test double's are smooth."""

import numpy as np
import pytest

from autosched.search.replay import ReplayRunner
from autosched.search.settings import Settings
from experiments import recordings
from experiments.samplers import WITHIN, trials_to_reach

BUDGET, SEEDS = 150, range(8)


@pytest.mark.parametrize("path", sorted(recordings.DATA.glob("*.csv.gz")), ids=lambda p: p.name)
def test_the_cost_model_beats_random_picks(path):
    workload, machine, trials = recordings.load(path)
    runner = ReplayRunner(machine, {workload: trials})
    goal = WITHIN * min(trial.ratio for trial in trials)

    def mean_trials(sampler):
        searches = [Settings(BUDGET, None, False, sampler, seed) for seed in SEEDS]
        return np.mean([trials_to_reach(goal, workload, runner, search) for search in searches])

    assert mean_trials("costmodel") < mean_trials("random") / 2
