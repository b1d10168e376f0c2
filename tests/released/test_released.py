"""Files that a released autosched wrote must open whole in every later one. Never rewrite them.

Commit 0ad8085 wrote the files beside this one. The DB's CPU times are measured or replayed. Its
GPU times, and the times that the two models learned from, came from test doubles.
"""

import gzip
import json
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from autosched.backends.registry import spaces_for
from autosched.costmodel.feature_sets import FeatureSet, feature_set
from autosched.costmodel.features import featurize
from autosched.costmodel.prior import load_prior, shipped_prior_path
from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.lookup.choose import Lookup
from tests.support import LARGE, MACHINE, SMALL, autosched, gpu, listed_kernels, some_schedules

TRIALS = {"measured": 18, "imported": 4, "predicted": 2, "replayed": 6}


def unpacked(name):
    Path(name).write_bytes(gzip.decompress(Path(__file__).with_name(f"{name}.gz").read_bytes()))
    return Path(name)


@pytest.fixture
def released_db():
    return unpacked("kernels-format-4.db")


def tables_of(path):
    with closing(sqlite3.connect(path)) as db:
        db.row_factory = sqlite3.Row
        names = [row[0] for row in db.execute("SELECT name FROM sqlite_master WHERE type='table'")]
        return {name: list(map(dict, db.execute(f"SELECT * FROM {name}"))) for name in names}


def test_opening_the_db_keeps_every_value(released_db):
    before = tables_of(released_db)
    assert all(before.values())
    Connection(released_db, create=False).close()
    after = tables_of(released_db)
    for table, rows in before.items():
        for old, new in zip(rows, after[table], strict=True):
            assert old.items() <= new.items()


def test_the_trials_of_every_origin_are_still_current(released_db):
    found, verdicts = Counter(), 0
    with closing(Connection(released_db, create=False)) as connection:
        for origin in TRIALS:
            store = Store(connection, origin)
            for machine in store.machines():
                for kernel in store.kernels(machine).values():
                    found[origin] += len(store.trials(kernel))
                    verdicts += store.verdict(kernel) is not None
    assert (found, verdicts) == (TRIALS, 3)


def test_its_schedules_still_serve(released_db):
    with closing(Connection(released_db, create=False)) as connection:
        store = Store(connection)
        (cpu,) = (machine for machine in store.machines() if machine.device.arch == "avx512")
        assert Lookup(store, cpu).choose(SMALL).source == "tuned"
        assert Lookup(store, gpu("t4"), predicted=True).choose(SMALL).source == "predicted"
    kernels = listed_kernels(autosched("status", "--db", released_db, "--json"))
    (tuned,) = (kernel for kernel in kernels if kernel["workload"] == SMALL.line)
    assert (tuned["trials"], tuned["best_trial"]) == (12, 5)
    assert (tuned["best_ms"], tuned["library_ms"]) == pytest.approx((0.0064932, 0.0149612), 1e-5)
    for device in ("a100", "v100"):
        export = ["export", "--format", "cuda", "--device", device, "-o", device, "--json"]
        kernels = listed_kernels(autosched(*export, "--include-unverified", "--db", released_db))
        assert kernels and all(kernel["forms"] for kernel in kernels)


def test_it_merges_into_a_new_db(released_db):
    report = json.loads(autosched("import", released_db, "--json").stdout)
    assert report["imported"] == sum(TRIALS.values())
    merged = tables_of("kernels.db")
    assert all(len(merged[table]) == len(rows) for table, rows in tables_of(released_db).items())


@pytest.mark.parametrize(
    ("machine", "scores"),
    [
        (MACHINE, [-0.424097, -0.765885, -0.384637, -0.572992]),
        (gpu("v100"), [-2.101024, -1.58898, -1.397225, -1.774718]),
    ],
    ids=["cpu", "cuda"],
)
def test_a_model_file_gives_the_scores_that_it_gave(machine, scores):
    kind = machine.device.kind
    prior = load_prior(unpacked(f"{kind}-features-1.txt"), kind)
    assert prior.validity is not None and prior.card == {"records": 64, "shapes": 1}
    space = spaces_for(LARGE, machine)[0]
    features = featurize(space, space.points(some_schedules(LARGE, 4, machine)))
    assert prior.scores(features) == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize("name", ["released", "shipped"])
def test_a_model_file_outlives_its_feature_set(name, monkeypatch):
    path = unpacked("cpu-features-1.txt") if name == "released" else shipped_prior_path("cpu")
    space = spaces_for(LARGE, MACHINE)[0]
    rows = featurize(space, space.points(some_schedules(LARGE, 40)))
    scores = load_prior(path, "cpu").scores(rows)
    today = feature_set("cpu")
    later = FeatureSet(today.version + 1, (*today.names, "a_new_column"))
    monkeypatch.setattr("autosched.costmodel.prior.feature_set", lambda _: later)
    wider = np.column_stack([rows, np.arange(len(rows))])
    np.testing.assert_array_equal(load_prior(path, "cpu").scores(wider), scores)
