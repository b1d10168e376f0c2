import os
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from autosched.db import schema
from autosched.db.connection import Connection
from autosched.db.decisions import recall_decision, record_decision
from autosched.db.merge import merge
from autosched.db.store import Store
from autosched.db.summary import summarize
from autosched.errors import InputError
from tests.formats.logs import ansor, autotvm
from tests.formats.test_import import imported
from tests.support import CPUS, LARGE, MACHINE, SMALL, FakeRunner, autosched, run_tuner

THEIRS = Path("their #1 100%?.db")
ELSEWHERE = replace(MACHINE, device=replace(CPUS["neon"], name="'); DROP TABLE trials; --"))


def counts(connection):
    return [
        connection.query(f"SELECT count(*) FROM {table}")[0][0]
        for table in ("trials", "verdicts", "runs", "kernels")
    ]


def test_nothing_is_lost_or_doubled_in_either_direction(connection):
    run_tuner(connection, {LARGE: 1}, FakeRunner(), trials=5)
    imported(connection, autotvm())
    with closing(Connection(THEIRS, create=True)) as theirs:
        run_tuner(theirs, {SMALL: 3}, FakeRunner(ELSEWHERE), trials=4)
        run_tuner(theirs, {LARGE: 1}, FakeRunner(), trials=7)
        imported(theirs, autotvm(), ansor())
        record_decision(Store(theirs), ELSEWHERE, "key", True, {})
        before, (small,) = THEIRS.read_bytes(), summarize(Store(theirs), [1])

        first, second = merge(connection, THEIRS), merge(connection, THEIRS)
        assert (first.records, first.duplicates, second.records, second.duplicates) == (
            12,
            1,
            0,
            13,
        )
        assert THEIRS.read_bytes() == before
        assert small in summarize(Store(connection)) and recall_decision(
            Store(connection), ELSEWHERE, "key"
        )
        assert not connection.query("PRAGMA foreign_key_check")
        merge(theirs, connection.path)
        assert counts(theirs) == counts(connection) == [18, 3, 3, 3]


def test_an_older_format_is_merged_and_left_as_it_was(connection):
    with closing(sqlite3.connect(THEIRS)) as old, old:
        for statement in schema.MIGRATIONS[0]:
            old.execute(statement)
        old.execute("INSERT INTO runs VALUES (1, '{}', 'there', 1, 1, 1, 2)")
        old.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")
        old.execute("PRAGMA user_version = 1")
    before = THEIRS.read_bytes()
    assert autosched("import", THEIRS).returncode == 0
    assert counts(connection) == [0, 0, 1, 0] and THEIRS.read_bytes() == before


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("PRAGMA user_version = 99", "format version 99"),
        ("PRAGMA application_id = 0", "another program"),
    ],
)
def test_a_newer_or_foreign_file_is_refused_by_name(connection, statement, words):
    with closing(Connection(THEIRS, create=True)) as theirs:
        theirs.query(statement)
    with pytest.raises(InputError, match=f"^their #1.*{words}"):
        merge(connection, THEIRS)


def test_it_merges_into_a_folder_whose_name_is_not_utf8(connection):
    run_tuner(connection, {SMALL: 1}, FakeRunner(), trials=2, sampler="random")
    with closing(Connection(Path(os.fsdecode(b"caf\xe9"), "kernels.db"), create=True)) as ours:
        assert merge(ours, connection.path).records == 2
