from dataclasses import replace

import pytest

from autosched.db.store import Store
from autosched.db.summary import summarize
from autosched.measure.records import BUSY
from autosched.report.convergence import draw_convergence
from autosched.report.curves import Point, kernel_curve, total_curve
from autosched.report.totals import totals
from tests.support import LARGE, MACHINE, SMALL, FakeRunner, run_tuner, some_schedules, timed


def test_a_slow_anchor_a_lucky_trial_and_a_busy_one_are_not_drawn(connection):
    run_tuner(connection, {LARGE: 1}, FakeRunner(), trials=1)
    store, schedule = Store(connection), some_schedules(SMALL, 1)[0]
    (result,) = summarize(store)
    kernel = store.add_kernel(MACHINE, SMALL.line)
    trials = [
        timed(schedule, 1.5, anchor_ms=2),  # 3 ms: slower than the default.
        timed(schedule, 0.1, anchor_ms=18),  # 1.8 ms, beside a slow anchor.
        timed(schedule, 0.3, anchor_ms=2),  # 0.6 ms, but it lost the finals.
        replace(timed(schedule, 0.7, anchor_ms=2), detail=BUSY),
        timed(schedule, 0.4, anchor_ms=2),  # The winner, which the finals timed at 1 ms.
        timed(schedule, 0.6, anchor_ms=2),
    ]
    for trial in trials:
        store.add_trial(kernel, None, trial)
    curve = kernel_curve(store, kernel, replace(result, default_ms=2, best_ms=1, best_trial=5))
    assert [(point.step, point.ms) for point in curve] == [(1, 2), (2, 1.8), (5, 1), (6, 1)]


def test_the_total_is_drawn_down_to_the_printed_one(connection):
    tuner = run_tuner(connection, {LARGE: 3, SMALL: 1}, FakeRunner(drift=True), trials=12)
    ids = list(tuner.kernel_ids.values())
    results = summarize(tuner.store, ids)
    kernels = [
        vars(result) | {"curve": kernel_curve(tuner.store, kernel, result)}
        for kernel, result in zip(ids, results, strict=True)
    ]
    steps, times = draw_convergence(kernels).axes[0].lines[0].get_data()
    assert (steps[-1], times[-1]) == (24, totals(results)["total_tuned_ms"])
    assert list(times) == sorted(times, reverse=True) and times[0] > times[-1]


def test_the_total_starts_once_every_kernel_has_a_time():
    first = {"count": 2, "curve": [Point(1, 1, 5.0), Point(2, 2, 4.0), Point(3, 5, 3.0)]}
    second = {"count": 1, "curve": [Point(1, 3, 2.0), Point(2, 4, 1.0)]}
    assert total_curve([first, second]) == [(3, 10), (4, 9), (5, 7)]
    assert total_curve([first, {"count": 1, "curve": []}]) == []


def test_a_long_curve_is_thinned_and_keeps_its_end():
    points = [Point(step, step, 1 / step) for step in range(1, 5001)]
    curve = total_curve([{"count": 1, "curve": points}])
    assert len(curve) == 500 and curve[-1] == (5000, pytest.approx(1 / 5000))
