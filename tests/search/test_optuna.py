"""Any of Optuna's samplers drives a search, and a kernel's trials open as a study."""

import optuna
import pytest
from optuna import samplers
from optuna.visualization import matplotlib as plots

import autosched
from autosched.search.leaders import spread
from autosched.spaces.schedule import Schedule
from tests.support import LARGE, SMALL, FakeRunner, run_tuner

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


@pytest.mark.parametrize(
    "sampler",
    [
        lambda: samplers.QMCSampler(seed=0, warn_independent_sampling=False),
        lambda: samplers.TPESampler(seed=0, n_startup_trials=3),
        lambda: samplers.NSGAIISampler(seed=0, population_size=4),
        lambda: samplers.BruteForceSampler(seed=0),
    ],
)
def test_a_sampler_proposes_new_valid_schedules_for_each_kernel(sampler, connection):
    runner = FakeRunner()
    run = run_tuner(connection, {SMALL: 1, LARGE: 1}, runner, trials=12, sampler=sampler())
    assert len(set(runner.measured)) == 24
    for search in run.kernel_ids:
        own = [schedule for workload, schedule in runner.measured if workload == search.workload]
        assert all(any(schedule in space for space in search.spaces) for schedule in own)


def test_a_sampler_decides_the_values_of_knobs(connection):
    fixed = {"template": "cpu.conv2d.direct", "cpu.conv2d.direct:prefetch": 1}
    sampler = samplers.PartialFixedSampler(fixed, samplers.RandomSampler(0))
    run = run_tuner(connection, {LARGE: 1}, FakeRunner(), trials=16, sampler=sampler)
    assert [trial.schedule.knobs.get("prefetch") for trial in run.new_trials[-8:]] == [1] * 8


def test_a_study_has_the_trials_with_their_knobs_and_can_be_plotted(connection):
    run = run_tuner(connection, {SMALL: 1}, FakeRunner(), trials=10)
    study = autosched.load_study(SMALL.name, db=connection.path)
    best = min(run.new_trials, key=lambda trial: trial.ratio)
    assert len(study.trials) == 10 and study.best_value == best.ratio
    assert study.best_params[f"{best.schedule.template}:unroll"] == best.schedule.knobs["unroll"]
    assert plots.plot_optimization_history(study).lines
    assert optuna.importance.get_param_importances(study)


def test_anything_else_is_no_sampler():
    with pytest.raises(autosched.InputError, match="QMCSampler"):
        autosched.tune("kernels.txt", sampler=samplers.QMCSampler)


def test_a_sources_leaders_are_its_best_and_then_unlike_it():
    def point(*values):
        return Schedule.of("any", 1, dict(zip("abcd", values, strict=True)))

    copies = [point(0, 0, 0, n) for n in range(8)]
    assert spread([*copies, point(1, 1, 1, 9)])[:2] == [copies[0], point(1, 1, 1, 9)]
