import sqlite3
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from autosched.db import runs, schema
from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.db.turns import turn
from autosched.errors import AutoschedError, InputError
from autosched.measure.records import Outcome, Trial
from tests.support import LARGE, MACHINE, FakeRunner, run_tuner, some_schedules, timed

PATH = Path("kernels.db")


def test_keeps_every_field_and_users_text(connection):
    machine = replace(MACHINE, device=replace(MACHINE.device, name="'); DROP TABLE trials; --"))
    store, run = Store(connection), runs.begin_run(connection, {})
    kernel = store.add_kernel(machine, LARGE.line)
    first, second, third = some_schedules(LARGE, 3)
    stages = {"pack": 0.25, "core": 1.0, "unpack": 0.25}
    trials = [
        Trial(first, Outcome.OK, "", (1.5, 1.6), (2.0, 2.1), stages, 4096, "warm", "0.27"),
        Trial(second, Outcome.CRASH, 'it said "no"'),
        replace(timed(third, 0.1), outcome=Outcome.CUT),
    ]
    for trial in trials:
        store.add_trial(kernel, run, trial)
    assert list(store.trials(kernel).values()) == trials
    assert store.best_schedule(kernel) == first
    assert store.find_kernel(MACHINE, LARGE.line) is None


def execute(statement):
    with closing(sqlite3.connect(PATH, isolation_level=None)) as raw:
        raw.execute(statement)


def overwrite_a_page():
    with PATH.open("r+b") as file:
        file.seek(-4096, 2)
        file.write(b"\xff" * 4096)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda: execute("PRAGMA user_version = 99"), "format version 99"),
        (lambda: execute("PRAGMA application_id = 0"), "another program"),
        (lambda: PATH.write_text("a kernel list, passed as --db\n"), "not a kernel DB"),
        (lambda: PATH.write_text("\n"), "not a kernel DB"),
        (lambda: PATH.write_bytes(PATH.read_bytes()[:20_000]), "damaged"),
        (overwrite_a_page, "damaged"),
    ],
)
@pytest.mark.parametrize("create", [False, True])
def test_newer_or_damaged_file_is_refused_untouched(connection, spoil, cause, create):
    run_tuner(connection, {LARGE: 1}, FakeRunner(), trials=20, sampler="random")
    connection.close()
    spoil()
    before = PATH.read_bytes()
    with pytest.raises(InputError, match=cause):
        Connection(PATH, create=create)
    assert PATH.read_bytes() == before


def test_a_migration_happens_whole_or_not_at_all(connection, monkeypatch):
    run_tuner(connection, {LARGE: 1}, FakeRunner(), trials=5)
    before, step = PATH.read_bytes(), "ALTER TABLE trials ADD COLUMN energy REAL"
    steps = list(schema.MIGRATIONS)
    monkeypatch.setattr(schema, "MIGRATIONS", [*steps, (step, "DROP TABLE absent")])
    with pytest.raises(AutoschedError):
        Connection(PATH, create=True)
    assert PATH.read_bytes() == before
    monkeypatch.setattr(schema, "MIGRATIONS", [*steps, (step,)])
    with closing(Connection(PATH, create=False)) as migrated:
        assert len(migrated.query("SELECT energy FROM trials")) == 5
        assert migrated.query("PRAGMA user_version")[0][0] == len(steps) + 1


def test_a_full_disk_loses_nothing_and_resumes(connection):
    runner, settings = FakeRunner(), {"trials": 80, "early_stop": False, "sampler": "random"}
    connection.query(f"PRAGMA max_page_count = {connection.query('PRAGMA page_count')[0][0] + 3}")
    with pytest.raises(AutoschedError, match="free some disk space"):
        run_tuner(connection, {LARGE: 1}, runner, **settings)
    with closing(Connection(PATH, create=True)) as reopened:
        kept = len(Store(reopened).trials(1))
        assert 0 < kept == len(runner.measured) - 1
        assert len(run_tuner(reopened, {LARGE: 1}, runner, **settings).new_trials) == 80 - kept


def test_two_tuners_share_one_budget():
    runners = [FakeRunner(fails=lambda *_: time.sleep(0.01)) for _ in range(2)]

    def tune(runner):
        with closing(Connection(PATH, create=True)) as connection:
            run_tuner(connection, {LARGE: 1}, runner, trials=60, early_stop=False)

    threads = [threading.Thread(target=tune, args=(runner,)) for runner in runners]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    together = runners[0].measured + runners[1].measured
    assert len(together) == len(set(together)) == 60
    assert all(runner.measured for runner in runners)


def test_waiting_for_a_turn_ends_at_the_deadline():
    with turn(PATH, MACHINE, 0) as first, turn(PATH, MACHINE, time.monotonic() + 0.1) as second:
        assert (first, second) == (True, False)
