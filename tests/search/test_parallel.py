import time
from dataclasses import replace

import pytest

from autosched.db.store import Store
from autosched.db.summary import summarize
from autosched.errors import AutoschedError
from autosched.measure.records import Outcome
from autosched.search.loop import tune_on
from autosched.search.run import TuningRun
from autosched.search.settings import SAMPLERS, Settings
from tests.support import LARGE, MACHINE, SMALL, FakeRunner


class FakePool:
    is_alone, patience_s = False, 0

    def __init__(self, count, fails=lambda *_: time.sleep(0.01)):
        self.devices = {f"device {n}": FakeRunner(fails=fails) for n in range(count)}

    def runners(self):
        return self.devices

    def prepare(self, workload, schedules):
        pass


def tune(connection, pool, workloads, deadline_s=60, **settings):
    run = TuningRun(dict.fromkeys(workloads, 1), MACHINE, Store(connection), Settings(**settings))
    tune_on(pool, run, time.monotonic() + deadline_s)
    return run


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_spends_each_budget_once_across_the_devices(connection, sampler):
    pool, workloads = FakePool(5), [LARGE, replace(LARGE, filters=256)]
    tune(connection, pool, workloads, trials=23, sampler=sampler, early_stop=False)
    measured = [pair for runner in pool.devices.values() for pair in runner.measured]
    assert len(measured) == len(set(measured)) == 46
    assert sum(bool(runner.measured) for runner in pool.devices.values()) == 5
    assert sum(len(runner.compared) for runner in pool.devices.values()) == 2
    assert [(k.status, k.trials) for k in summarize(Store(connection))] == [("completed", 23)] * 2


def test_a_lost_device_costs_no_budget_and_teaches_nothing(connection, caplog):
    def leave(*_):
        pool.devices["late"] = FakeRunner()
        raise AutoschedError("it left")

    pool = FakePool(2, leave)
    run = tune(connection, pool, [LARGE], trials=10)
    assert [trial.outcome for trial in run.new_trials] == ["ok"] * 10
    assert "device 1 is no longer used" in caplog.text


def test_losing_every_device_is_an_error(connection):
    def leave(*_):
        raise AutoschedError("it left")

    with pytest.raises(AutoschedError, match=r"it left.*resumes"):
        tune(connection, FakePool(2, leave), [LARGE])


def test_a_failing_kernel_and_the_time_budget_both_end_cleanly(connection):
    pool = FakePool(4, lambda workload, _: Outcome.CRASH if workload == SMALL else time.sleep(0.01))
    # On a busy machine, one fit of the cost model could outlast the time kept for the finals.
    settings = {"trials": 10**6, "early_stop": False, "time_budget_s": 4, "sampler": "random"}
    tune(connection, pool, [SMALL, LARGE], 4, **settings)
    failed, tuned = summarize(Store(connection))
    assert (failed.status, tuned.status, tuned.library) == ("failed", "completed", "Fake library")
