"""Checks which timings count: busy or quiet, warm or cold, this TVM's or another's."""

import io
from dataclasses import replace

import pytest
from rich.console import Console

from autosched.db.store import Store
from autosched.db.summary import summarize
from autosched.lookup.choose import Lookup
from autosched.measure.records import BUSY, COLD, WARM, Outcome, Trial
from autosched.measure.runner import OutOfTimeError
from autosched.report.caveats import caveats
from autosched.report.tables import print_results, summary
from autosched.report.totals import totals
from autosched.search.history import History
from autosched.search.loop import tune_on
from autosched.search.run import TuningRun
from autosched.search.settings import Settings
from autosched.search.training_data import training_groups
from autosched.system.versions import installed_tvm
from tests.search.test_parallel import FakePool
from tests.support import LARGE, MACHINE, SMALL, FakeRunner, run_tuner, some_schedules, timed

QUICK = {"trials": 5, "sampler": "random"}


class BusyRunner(FakeRunner):
    """Its first so many finals meet other work, which slows the library."""

    def __init__(self, busy_finals):
        super().__init__()
        self.busy_finals = busy_finals

    def finals(self, workload, finalists, seconds):
        verdict = super().finals(workload, finalists, seconds)
        if len(self.compared) <= self.busy_finals:
            return replace(verdict, library_ms=50.0, busy=True)
        return verdict


class ColdRunner(FakeRunner):
    """With cold weights the order of its schedules is reversed, and every ratio is higher."""

    @staticmethod
    def ratio(schedule):
        return 10 + 1 / FakeRunner.ratio(schedule)


def results(connection):
    return summarize(Store(connection))


def printed(kernels):
    print_results(kernels, Console(file=(text := io.StringIO()), width=200, markup=False))
    return text.getvalue()


def test_finals_in_a_burst_are_held_again_after_the_other_kernels(connection, caplog):
    run_tuner(connection, {LARGE: 1, SMALL: 1}, runner := BusyRunner(1), **QUICK)
    assert runner.compared == [LARGE, SMALL, LARGE]
    assert [(k.busy, k.library_ms) for k in results(connection)] == [(False, 1.2)] * 2
    assert "the machine is busy" in caplog.text
    assert "not final" not in caplog.text


def test_a_pool_of_devices_also_holds_busy_finals_again(connection):
    pool = FakePool(0)
    pool.devices["only"] = runner = BusyRunner(1)
    tune_on(pool, TuningRun({SMALL: 1}, MACHINE, Store(connection), Settings(**QUICK)))
    assert (len(runner.compared), results(connection)[0].busy) == (2, False)


def test_a_busy_verdict_backs_no_claim_and_the_next_tune_settles_it(connection, caplog):
    run_tuner(connection, {LARGE: 1}, BusyRunner(99), **QUICK)
    (kernel,) = results(connection)
    assert "not final" in caplog.text
    assert kernel.busy and Lookup(Store(connection), MACHINE).choose(LARGE).busy
    assert kernel.library_ms > kernel.best_ms
    assert totals([kernel])["speedup_vs_library"] == 1
    assert "busy)" in printed([kernel])
    assert "as fast as" not in printed([kernel])

    run_tuner(connection, {LARGE: 1}, quiet := FakeRunner(), **QUICK)
    (kernel,) = results(connection)
    assert (quiet.measured, kernel.busy, kernel.library_ms) == ([], False, 1.2)


def test_a_machine_that_stays_busy_is_not_tried_again_for_every_kernel(connection):
    counts = {replace(SMALL, filters=8 * n): 1 for n in range(1, 6)}
    run_tuner(connection, counts, runner := BusyRunner(99), trials=1)
    assert len(runner.compared) == 5 + 2
    assert [(k.status, k.busy) for k in results(connection)] == [("completed", True)] * 5


def test_a_busy_trial_neither_leads_nor_teaches(connection):
    lucky, *others = some_schedules(LARGE, 4)
    trials = [replace(timed(lucky, 0.01), detail=BUSY), *(timed(s, 0.9) for s in others)]
    history, store = History(), Store(connection)
    kernel = store.add_kernel(MACHINE, LARGE.line)
    history.add(trials[0])
    assert history.ratio_to_beat == 1
    for trial in trials[1:]:
        history.add(trial)
    for trial in trials:
        store.add_trial(kernel, None, trial)
    assert history.ratio_to_beat == store.best_trial(kernel)[1].ratio == 0.9
    assert history.leaders(4)[-1] == lucky
    assert store.ratios(kernel, 100) == [(schedule, 0.9) for schedule in others]


def test_an_older_cut_trial_with_a_slow_anchor_does_not_teach_that_it_is_best(connection):
    store, (schedule,) = Store(connection), some_schedules(LARGE, 1)
    kernel = store.add_kernel(MACHINE, LARGE.line)
    store.add_trial(kernel, None, Trial(schedule, Outcome.CUT, "", (1.5, 1.5), (30.0, 1.0)))
    connection.query("UPDATE trials SET ratio = 0.775")  # This is its two pairs' median.
    assert store.ratios(kernel, 100) == [(schedule, 1.5)]


def test_warm_and_cold_trials_are_never_ranked_together(connection):
    def choice(cache_mode):
        return Lookup(Store(connection), MACHINE, cache_mode=cache_mode).choose(LARGE)

    run_tuner(connection, {LARGE: 1}, warm := FakeRunner(), **QUICK)
    warm_winner = choice(WARM).schedule
    assert (choice(COLD).source, choice(COLD).schedule) == ("tuned", warm_winner)

    tuner = run_tuner(connection, {LARGE: 1}, cold := ColdRunner(), cold=True, **QUICK)
    (search,) = tuner.kernel_ids
    assert len(cold.measured) == 5 and (LARGE, warm_winner) in cold.measured
    assert search.history.best_ratio > 10
    assert [(k.cache_mode, k.trials) for k in results(connection)] == [(COLD, 5)]
    assert choice(WARM).schedule == warm_winner != choice(COLD).schedule

    groups = training_groups(Store(connection), MACHINE, LARGE, 1, most=100)
    assert [set(group.examples.speeds < 0.1) for group in groups] == [{False}, {True}]

    run_tuner(connection, {LARGE: 1}, warm, **QUICK)
    assert len(warm.measured) == 5
    assert [(k.cache_mode, k.trials) for k in results(connection)] == [(WARM, 5)]


def test_retime_replaces_the_verdict_of_another_tvm_and_searches_nothing(connection):
    class Upgraded(FakeRunner):
        def finals(self, *arguments):
            verdict = super().finals(*arguments)
            return replace(verdict, tuned_ms=7.0, tvm_version=installed_tvm())

    run_tuner(connection, {LARGE: 1}, FakeRunner(), **QUICK)
    connection.query("UPDATE verdicts SET tvm_version = '0.1'")
    assert Lookup(Store(connection), MACHINE).choose(LARGE).other_tvm == "0.1"
    assert "TVM 0.1 timed 1 of 1 kernels" in printed(results(connection))

    run_tuner(connection, {LARGE: 1}, runner := Upgraded(), retime=True)
    (kernel,) = results(connection)
    assert (runner.measured, kernel.best_ms, kernel.other_tvm) == ([], 7.0, None)
    assert (kernel.trials, kernel.budget, kernel.stop_reason) == (5, 5, "trials")


def test_retime_on_a_busy_machine_keeps_the_quiet_verdict(connection, caplog):
    run_tuner(connection, {LARGE: 1}, FakeRunner(), **QUICK)
    before = results(connection)
    run_tuner(connection, {LARGE: 1, SMALL: 1}, BusyRunner(99), retime=True)
    assert results(connection)[:1] == before
    assert "too busy" in caplog.text
    assert "1 of the 2 kernels have no winner to time again" in caplog.text


def test_one_trial_is_not_reported_like_a_search_that_converged(connection):
    def out_of_time(*_):
        raise OutOfTimeError

    run_tuner(connection, {LARGE: 1}, FakeRunner(), sampler="random")
    run_tuner(connection, {SMALL: 1}, FakeRunner(), trials=1)
    run_tuner(connection, {replace(SMALL, filters=8): 1}, FakeRunner(fails=out_of_time))
    kernels = results(connection)
    assert [(k.converged, k.stop_reason, caveats(k)) for k in kernels] == [
        (True, "converged", []),
        (False, "trials", ["1 trial"]),
        (False, "unreached", ["not reached"]),
    ]
    assert (totals(kernels)["kernels_converged"], totals(kernels)["kernels_not_reached"]) == (1, 1)
    assert "1 of them after only one trial" in printed(kernels)
    assert "60 more (not reached)" in printed([kernels[0], *[kernels[2]] * 60])


@pytest.mark.parametrize(
    ("rest_ms", "opening"),
    [(3.0, "For 10% of the time (1 of 2"), (None, "For 25% of the predicted time (1 of 2")],
)
def test_a_claim_leads_with_the_share_of_time_that_it_covers(connection, rest_ms, opening):
    run_tuner(connection, {LARGE: 1}, FakeRunner(), trials=1)
    compared = replace(results(connection)[0], best_ms=1.0, library_ms=2.0)
    rest = replace(compared, count=3, best_ms=rest_ms, library_ms=None)
    assert summary([compared, rest])[1].startswith(f"{opening} kernels), the tuned kernels are 2.0")
