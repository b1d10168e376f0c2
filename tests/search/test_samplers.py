"""Holds every sampler to one contract."""

from itertools import accumulate

import numpy as np
import pytest

from autosched.backends.cpu.templates.direct.space import DirectConv2d
from autosched.backends.registry import CPU, spaces_for
from autosched.db.store import Store
from autosched.db.summary import summarize
from autosched.measure.records import Outcome
from autosched.search.replay import NeverMeasuredError, ReplayRunner
from autosched.search.settings import SAMPLERS
from experiments import recordings
from tests.support import LARGE, MACHINE, FakeRunner, default_of, run_tuner, some_schedules, timed

every_sampler = pytest.mark.parametrize("sampler", SAMPLERS)


@every_sampler
@pytest.mark.parametrize("trials", [0, 1, 2, 37])
def test_spends_the_budget_on_distinct_valid_schedules(connection, sampler, trials):
    runner = FakeRunner()
    run_tuner(connection, {LARGE: 1}, runner, trials=trials, sampler=sampler, early_stop=False)
    schedules = [schedule for _, schedule in runner.measured]
    (space,) = spaces_for(LARGE, MACHINE)
    assert len(schedules) == len(set(schedules)) == trials
    assert all(schedule in space for schedule in schedules)
    assert schedules[:1] == [space.default][:trials]
    (result,) = summarize(Store(connection))
    assert (result.status, result.trials) == ("completed", trials)
    assert result.schedule


@every_sampler
def test_resumes_and_repeats_nothing(connection, sampler):
    runner = FakeRunner()
    for trials in (15, 15, 30):
        tuner = run_tuner(connection, {LARGE: 1}, runner, trials=trials, sampler=sampler)
    assert len(runner.measured) == len(set(runner.measured)) == 30
    assert len(runner.compared) == 2
    (search,) = tuner.kernel_ids
    ratios = [runner.ratio(schedule) for _, schedule in runner.measured]
    assert search.history.best_ratios == pytest.approx(list(accumulate(ratios, min)))
    if sampler == "tpe":  # No other sampler learns from the study.
        assert [trial.value for trial in search.study.trials] == pytest.approx(np.log(ratios))


@every_sampler
def test_a_seed_fixes_the_search(connection, sampler):
    def proposals(origin, seed):
        runner = FakeRunner()
        runner.origin = origin
        run_tuner(connection, {LARGE: 1}, runner, trials=24, sampler=sampler, seed=seed)
        return runner.measured

    assert proposals("a", 1) == proposals("b", 1) != proposals("c", 2)


@every_sampler
def test_failures_never_win(connection, sampler):
    runner = FakeRunner(fails=lambda _, s: Outcome.WRONG if s.knobs["unroll"] == 4 else None)
    run_tuner(connection, {LARGE: 1}, runner, trials=40, sampler=sampler, early_stop=False)
    (result,) = summarize(Store(connection))
    assert result.trials == 40
    assert result.schedule["knobs"]["unroll"] != 4


@every_sampler
@pytest.mark.parametrize("size", [1, 25])
def test_ends_when_a_replayed_space_is_exhausted(connection, sampler, size):
    recorded = [timed(s, FakeRunner.ratio(s)) for s in some_schedules(LARGE, size)]
    runner = ReplayRunner(MACHINE, {LARGE: recorded})
    tuner = run_tuner(
        connection, {LARGE: 1}, runner, runner.spaces, sampler=sampler, early_stop=False
    )
    assert sorted(t.schedule for t in tuner.new_trials) == sorted(t.schedule for t in recorded)
    assert summarize(Store(connection, "replayed"))[0].best_ms == min(t.ratio for t in recorded)
    assert summarize(Store(connection))[0].best_ms is None


def test_the_cost_model_beats_random_picks_on_recorded_timings(connection):
    workload, machine, recorded = recordings.load(recordings.DATA / "3x3-128-at-28.csv.gz")
    runner = ReplayRunner(machine, {workload: recorded})
    tuner = run_tuner(connection, {workload: 1}, runner, runner.spaces, trials=40)
    ratios = [trial.ratio for trial in tuner.new_trials]
    assert np.median(ratios) < np.quantile([trial.ratio for trial in recorded], 0.2)


def test_replay_refuses_what_was_never_measured():
    runner = ReplayRunner(MACHINE, {LARGE: [timed(some_schedules(LARGE, 1)[0], 1.0)]})
    with pytest.raises(NeverMeasuredError):
        runner.measure(LARGE, default_of(LARGE), None)


@every_sampler
def test_a_registered_template_joins_the_search(connection, sampler, monkeypatch):
    class Rival(DirectConv2d):
        template = "rival"

    monkeypatch.setattr(CPU, "templates", [DirectConv2d, Rival])
    runner = FakeRunner()
    run_tuner(connection, {LARGE: 1}, runner, trials=30, sampler=sampler)
    assert {schedule.template for _, schedule in runner.measured} == {
        DirectConv2d.template,
        "rival",
    }
