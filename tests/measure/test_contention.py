"""Other work on the cores is noticed, timed around, and never turned into a lead."""

import os
import subprocess
import sys
from itertools import chain, count, repeat
from types import SimpleNamespace

import numpy as np
import pytest

from autosched.devices.host import local_machine
from autosched.devices.precision import STRICTEST
from autosched.measure import timing
from autosched.measure.measurer import Measurer
from autosched.measure.pairs import time_pairs
from autosched.measure.records import LibraryForm, Outcome, Trial
from autosched.measure.timing import Rounds, interleave, steady_times, timer_of
from autosched.system import affinity, contention
from autosched.system.contention import CoreWatch, TimedSample
from tests.support import SMALL, default_of, some_schedules


@pytest.fixture
def rival():
    """Runs another process on the one core that this test may use."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    spin = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    try:
        with subprocess.Popen(spin, stdout=subprocess.PIPE) as process:
            try:
                process.stdout.readline()
                yield
            finally:
                process.kill()
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.fixture
def disturb(monkeypatch):
    """Makes the machine quiet, but for the chosen samples. Those take ten times as long."""
    pattern = [repeat(False)]

    def sample(self, take):
        disturbed = next(pattern[0])
        return TimedSample(take() * (10 if disturbed else 1), lost=0.9 if disturbed else 0)

    def choose(*samples, then=False):
        pattern[0] = chain(samples, repeat(then))

    monkeypatch.setattr(CoreWatch, "sample", sample)
    monkeypatch.setattr(CoreWatch, "caller_wait_s", lambda self: 0.0)
    monkeypatch.setattr(timing, "stolen_seconds", lambda: np.zeros(1))
    return choose


def constant(ms):
    return lambda seconds: np.array([ms])


def test_a_process_on_the_same_core_is_noticed(rival):
    work = timer_of(lambda: sum(range(300_000)))
    assert interleave({"ours": work, "library": work}, 0.1, least_rounds=5).busy
    assert time_pairs(work, work, None).busy


@pytest.mark.parametrize(
    "time_it",
    [lambda timer: time_pairs(timer, timer, None), lambda timer: interleave({"ours": timer}, 0)],
    ids=["trial", "finals"],
)
def test_a_timing_first_leaves_the_cores_of_its_own_workers(monkeypatch, time_it):
    masks = []
    monkeypatch.setattr(affinity, "_pool", SimpleNamespace())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, mask: masks.append(mask))
    affinity.reserve_for_workers([1])
    time_it(constant(1.0))
    assert masks[:2] == [{0, 2}, {0, 1, 2}]


@pytest.mark.parametrize(("own_cpu_s", "disturbed"), [(0.0, True), (1e6, False)])
def test_a_wait_for_our_own_threads_is_not_other_work(monkeypatch, own_cpu_s, disturbed):
    readings = iter([contention._Reading(0, {1: 0}), contention._Reading(own_cpu_s, {1: 1})])
    monkeypatch.setattr(CoreWatch, "_read", lambda self: next(readings))
    assert CoreWatch().sample(lambda: np.ones(1)).disturbed == disturbed


def test_rounds_in_a_burst_are_taken_again(disturb):
    disturb(True, False, False, True)
    rounds = interleave({"ours": constant(1.0), "library": constant(2.0)}, 0)
    assert not rounds.busy
    assert rounds["ours"].tolist() == [[1.0]] * 3
    assert rounds["library"].tolist() == [[2.0]] * 3


def test_a_busy_timing_rests_on_its_least_disturbed_samples(disturb):
    disturb(then=True)
    slowed = iter([1, 1, 3, 3, 3, 3, 1, 1, 3, 3])  # A warm-up comes before each sample.
    timers = {"ours": constant(0.1), "library": lambda _: np.array([0.1 * next(slowed)])}
    rounds = interleave(timers, 0, least_rounds=5)
    assert rounds.busy
    assert steady_times(rounds) == pytest.approx({"ours": 1.0, "library": 1.0})


def test_time_that_a_hypervisor_takes_counts_as_busy(disturb, monkeypatch):
    stolen = count(step=1e6)
    monkeypatch.setattr(timing, "stolen_seconds", lambda: np.array([0, next(stolen)]))
    assert interleave({"ours": constant(1.0)}, 0).busy
    assert not interleave({"ours": constant(1.0)}, 0, on_host=False).busy


def test_a_disturbed_sample_neither_cuts_nor_flatters_a_trial(disturb):
    disturb(False, True, True, False)
    pairs = time_pairs(constant(1.0), constant(2.0), best_ratio=0.5)
    assert (pairs.samples_ms, pairs.anchor_ms) == ([1.0] * 11, [2.0] * 11)
    assert not pairs.busy


@pytest.mark.parametrize("anchor", [(30.0, 1.0), (1.0, 30.0), (1.0, 30.0, 1.0, 1.0)])
def test_one_slow_anchor_sample_does_not_change_the_ratio(anchor):
    trial = Trial(default_of(SMALL), Outcome.CUT, "", (1.5,) * len(anchor), anchor)
    assert trial.ratio == 1.5


class TwoFacedMeasurer(Measurer):
    """Makes up times in which the default is the faster schedule warm, and the slower one cold."""

    on_host = True
    prepare = limits = lambda *_: None

    def _new_harness(self, workload):
        def executable(schedule):
            warm_ms, cold_ms = (1.0, 4.0) if schedule == harness.default else (2.0, 3.0)
            run = SimpleNamespace(cold_weights=True)
            run.program = SimpleNamespace(stages=[SimpleNamespace(name="core")])
            run.time_stages = lambda _: np.array([cold_ms if run.cold_weights else warm_ms])
            return run

        harness = SimpleNamespace(workload=workload, default=default_of(workload))
        harness.executable, harness.fault = executable, lambda *_: None
        harness.space = lambda _: SimpleNamespace(library_precision=STRICTEST.label)
        return harness

    def _library(self, harness):
        return {LibraryForm("Fake library"): constant(5.0)}


@pytest.mark.parametrize("busy", [False, True])
def test_cold_finals_are_decided_cold_and_compared_warm(disturb, busy):
    disturb(then=busy)
    (other,) = some_schedules(SMALL, 1)
    verdict = TwoFacedMeasurer(local_machine(1)).finals(SMALL, [default_of(SMALL), other], 0)
    assert (verdict.winner, verdict.cache_mode, verdict.busy) == (other, "cold", busy)
    assert verdict.library_ms / verdict.tuned_ms == pytest.approx(5 / 2)


def test_busy_finals_give_the_library_its_fastest_sample(disturb):
    disturb(then=True)
    measurer, slowed = TwoFacedMeasurer(local_machine(1)), iter([3, 3, 1, 1, 3, 3])
    measurer._library = lambda _: {LibraryForm("Fake library"): lambda _: np.array([next(slowed)])}
    verdict = measurer.finals(SMALL, [default_of(SMALL)], 0)
    assert verdict.library_ms == verdict.tuned_ms


@pytest.mark.parametrize(("cores", "least_ms"), [(1, 2.0), (2, 4.0), (0, 4.0)])
def test_a_library_that_got_one_of_its_two_cores_is_not_taken_for_slow(cores, least_ms):
    rounds = Rounds([{"library": TimedSample(np.array([4.0]), cores=cores)}], busy=True)
    assert rounds.least_ms("library", threads=2) == least_ms
