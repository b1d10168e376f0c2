import time
from collections import Counter
from dataclasses import replace

import pytest

from autosched.backends.cpu.templates.direct.space import DirectConv2d
from autosched.db.store import Store
from autosched.db.summary import summarize
from autosched.devices.precision import Precision
from autosched.errors import InputError
from autosched.lookup.choose import Lookup
from autosched.measure.records import Outcome
from autosched.measure.runner import FinalsError
from autosched.search.settings import Settings, parse_duration
from tests.support import LARGE, MACHINE, POINTWISE, SMALL, FakeRunner, run_tuner

SIMILAR = replace(LARGE, filters=256)


def ratios(runner, workload):
    return [runner.ratio(schedule) for w, schedule in runner.measured if w == workload]


def test_converges_near_the_optimum_though_the_machine_slows_down(connection):
    runner = FakeRunner(drift=True)
    run_tuner(connection, {LARGE: 1}, runner)
    assert summarize(Store(connection))[0].best_ms <= 1.05
    assert len(runner.measured) < 200
    again = FakeRunner()
    run_tuner(connection, {LARGE: 1}, again)
    assert not again.measured
    assert not again.compared


def test_starts_from_a_tuned_neighbour_in_the_db(connection):
    run_tuner(connection, {LARGE: 1}, earlier := FakeRunner())
    runner = FakeRunner()
    run_tuner(connection, {SIMILAR: 1}, runner, trials=2)
    default, second = ratios(runner, SIMILAR)
    assert second == min(ratios(earlier, LARGE)) < default


def test_stale_records_guide_but_use_no_budget(connection, monkeypatch):
    run_tuner(connection, {LARGE: 1}, earlier := FakeRunner())
    monkeypatch.setattr(DirectConv2d, "version", DirectConv2d.version + 1)
    assert summarize(Store(connection))[0].trials == 0
    runner = FakeRunner()
    run_tuner(connection, {LARGE: 1}, runner, trials=2)
    assert ratios(runner, LARGE)[1] == min(ratios(earlier, LARGE)) < ratios(runner, LARGE)[0]


def test_winograd_gets_a_hearing_only_where_it_is_allowed(connection):
    class WinogradWins(FakeRunner):
        @staticmethod
        def ratio(schedule):
            return 0.5 if "output_tile" in schedule.knobs else FakeRunner.ratio(schedule)

    def chosen(machine):
        choice = Lookup(Store(connection), machine).choose(LARGE)
        return choice.source, choice.space.algorithm

    run_tuner(connection, {LARGE: 1}, forbidden := WinogradWins())
    assert {schedule.template for _, schedule in forbidden.measured} == {DirectConv2d.template}
    run_tuner(connection, {LARGE: 1}, allowed := WinogradWins(MACHINE.allowing(Precision())))
    assert {schedule.knobs.get("output_tile") for _, schedule in allowed.measured} >= {2, 4, 6}
    assert (chosen(allowed.machine), chosen(MACHINE)) == (("tuned", "winograd"), ("tuned", None))


def test_another_thread_count_starts_afresh(connection):
    for threads in (1, 2):
        runner = FakeRunner(replace(MACHINE, threads=threads))
        run_tuner(connection, {LARGE: 1}, runner, trials=3)
        assert len(runner.measured) == 3


def test_heavy_kernels_get_the_trials_first(connection):
    runner = FakeRunner()
    run_tuner(connection, {LARGE: 1, SIMILAR: 20}, runner, trials=40)
    assert {workload for workload, _ in runner.measured[:2]} == {LARGE, SIMILAR}
    early = Counter(workload for workload, _ in runner.measured[:40])
    assert early[SIMILAR] > 3 * early[LARGE]


def test_time_budget_ends_the_search_with_finals(connection):
    runner = FakeRunner(fails=lambda *_: time.sleep(0.01))
    counts = {LARGE: 1, SMALL: 1}
    run_tuner(connection, counts, runner, trials=10**6, early_stop=False, time_budget_s=3)
    assert set(runner.compared) == set(counts)
    assert len(runner.measured) < 300


def test_a_kernel_that_cannot_be_tuned_does_not_stop_the_others(connection, caplog):
    class NoFinals(FakeRunner):
        def finals(self, workload, finalists, seconds):
            if workload == POINTWISE:
                raise FinalsError("planted")
            return super().finals(workload, finalists, seconds)

    runner = NoFinals(fails=lambda workload, _: Outcome.CRASH if workload == SMALL else None)
    run_tuner(connection, {SMALL: 1, POINTWISE: 1, LARGE: 1}, runner, trials=30)
    assert [r.status for r in summarize(Store(connection))] == ["failed", "failed", "completed"]
    assert "could not be tuned" in caplog.text


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("10m", 600), ("1h30m", 5400), ("1.5 Min", 90), (2.5, 2.5)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "soon", "10ms", "-5", "0s", "nan", "inf"])
def test_bad_durations(text):
    with pytest.raises(InputError, match="10m"):
        Settings(time_budget_s=parse_duration(text))
