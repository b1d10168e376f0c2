from dataclasses import replace

import numpy as np

from autosched.backends.registry import spaces_for
from autosched.costmodel.features import featurize
from autosched.costmodel.ranker import Ranker
from tests.support import LARGE, MACHINE, FakeRunner, some_schedules


def examples(workload, count, seed=0):
    (space,) = spaces_for(workload, MACHINE)
    schedules = some_schedules(workload, count, seed=seed)
    speeds = np.array([1 / FakeRunner.ratio(schedule) for schedule in schedules])
    return featurize(space, space.points(schedules)), speeds


def agreement(ranker):
    features, speeds = examples(LARGE, 500, seed=1)
    return np.corrcoef(ranker.scores(LARGE, features), np.log(speeds))[0, 1]


def test_learns_from_the_kernel_itself():
    ranker = Ranker(0)
    cold = agreement(ranker)
    ranker.learn(LARGE, *examples(LARGE, 80))
    assert agreement(ranker) > max(0.6, cold + 0.3)


def test_learns_from_other_kernels():
    ranker = Ranker(0)
    for channels in (64, 256, 512):
        other = replace(LARGE, channels=channels)
        ranker.learn(other, *examples(other, 80, seed=channels))
    assert agreement(ranker) > 0.6


def test_survives_a_kernel_that_only_failed():
    ranker, (features, speeds) = Ranker(0), examples(LARGE, 20)
    ranker.learn(LARGE, features, 0 * speeds)
    assert np.isfinite(ranker.scores(LARGE, features)).all()
