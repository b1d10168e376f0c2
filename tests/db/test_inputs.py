import os
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest

from autosched.commands.inputs import Input, read_input
from autosched.commands.planning import open_sources
from autosched.db import schema
from autosched.db.connection import Connection
from autosched.db.inputs import InputFile
from autosched.db.merge import merge
from autosched.errors import InputError
from autosched.workloads.kernel_list import ListedKernel
from tests.db.tuned import as_json, command, tune_input, tune_list
from tests.support import LARGE, MACHINE, POINTWISE, SMALL, gpu, write_list


def counts_of(*selection):
    kernels = as_json("status", "--input", *selection)["kernels"]
    return [(kernel["workload"], kernel["count"]) for kernel in kernels]


def names(*options):
    return [stored["name"] for stored in as_json("status", *options)["inputs"]]


def test_each_list_keeps_its_own_counts_and_total(connection):
    tune_list(connection, "a.txt", {SMALL: 3, LARGE: 1})
    tune_list(connection, "b.txt", {POINTWISE: 2, SMALL: 7})
    tune_list(connection, "b.txt", {POINTWISE: 2, SMALL: 7})
    assert counts_of("a.txt") == counts_of(1) == [(SMALL.line, 3), (LARGE.line, 1)]
    assert counts_of(Path("b.txt").absolute()) == [(POINTWISE.line, 2), (SMALL.line, 7)]
    status = as_json("status")
    small, large, pointwise = (kernel["best_ms"] for kernel in status["kernels"])
    totals = [stored["total_ms"] for stored in status["inputs"]]
    assert totals == pytest.approx([3 * small + large, 2 * pointwise + 7 * small])
    with pytest.raises(InputError, match=r"(?s)c\.txt was not tuned.*1  a\.txt.*2  b\.txt"):
        counts_of("c.txt")


def test_status_gives_the_dates_of_times_and_inputs(connection):
    tune_list(connection, "a.txt", {SMALL: 1})
    connection.query("UPDATE verdicts SET created = ?", [datetime(2025, 3, 4, 5, 6).timestamp()])
    connection.query("UPDATE inputs SET last_used = ?", [datetime(2025, 7, 8, 9, 10).timestamp()])
    text = command("status").stdout
    assert "2025-03-04 05:06" in text and "2025-07-08 09:10" in text


def test_an_edited_file_means_its_latest_version(connection):
    tune_list(connection, "a.txt", {SMALL: 3, LARGE: 1})
    tune_list(connection, "a.txt", {SMALL: 2})
    assert counts_of("a.txt") == [(SMALL.line, 2)]
    assert counts_of(1) == [(SMALL.line, 3), (LARGE.line, 1)]
    tune_list(connection, "a.txt", {SMALL: 3, LARGE: 1})
    assert [stored["superseded"] for stored in as_json("status")["inputs"]] == [False, True]


def test_two_files_with_one_name_stay_apart(connection):
    tune_list(connection, "old/list.txt", {SMALL: 1})
    tune_list(connection, "new/list.txt", {SMALL: 1})
    assert names() == ["old/list.txt", "new/list.txt"]
    assert names("--input", "new/list.txt") == ["new/list.txt"]
    with pytest.raises(InputError, match=r"(?s)several inputs.*old/list.*new/list"):
        counts_of("list.txt")
    for folder, shapes in (("old", {}), ("new", {"batch": 1})):
        file = InputFile(Path(folder, "m.onnx"), shapes)
        file.path.touch()
        tune_input(connection, Input(file, [ListedKernel(SMALL, 1, "")]))
    with pytest.raises(InputError, match="several inputs"):
        counts_of("m.onnx")


def test_a_model_is_one_input_for_each_shape(connection):
    for batch, workload in ((1, SMALL), (8, LARGE)):
        file = InputFile(Path("m.onnx"), {"batch": batch, "image": (3, 4)})
        tune_input(connection, Input(file, [ListedKernel(workload, batch, "")]))
    shapes = "--shape", "image=3,4", "--shape", "batch=8"
    assert counts_of("m.onnx", *shapes) == [(LARGE.line, 8)]
    assert counts_of("m.onnx batch=1 image=3x4") == [(SMALL.line, 1)]
    with pytest.raises(InputError, match="several inputs"):
        counts_of("m.onnx")
    with pytest.raises(InputError, match="name it with --input"):
        command("status", *shapes)


def test_a_name_selects_the_input_on_every_machine(connection):
    tune_list(connection, "a.txt", {SMALL: 2})
    tune_list(connection, "a.txt", {SMALL: 5}, replace(MACHINE, threads=1))
    tune_list(connection, "b.txt", {SMALL: 9}, replace(MACHINE, threads=4))
    kernels = as_json("status", "--input", "a.txt")["kernels"]
    assert [(kernel["threads"], kernel["count"]) for kernel in kernels] == [(1, 5), (2, 2)]


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_an_input_follows_its_folder(move):
    with closing(Connection(Path("here/kernels.db"), create=True)) as connection:
        tune_list(connection, "here/a.txt", {SMALL: 2})
    move("here", "there")
    db = "--db", "there/kernels.db"
    assert counts_of("there/a.txt", *db) == [(SMALL.line, 2)]
    with closing(Connection(Path("there/kernels.db"), create=True)) as connection:
        tune_list(connection, "there/a.txt", {SMALL: 4})
    assert counts_of("a.txt", *db) == [(SMALL.line, 4)]


def test_a_file_that_moved_without_the_db_is_still_one_input(connection):
    tune_list(connection, "here/a.txt", {SMALL: 2})
    shutil.move("here", "there")
    tune_list(connection, "there/a.txt", {SMALL: 2})
    (stored,) = as_json("status")["inputs"]
    assert stored["path"].endswith("/there/a.txt")


def test_names_that_are_not_utf8_stay_apart_and_print_as_text(connection):
    first, second = os.fsdecode(b"caf\xe9.txt"), os.fsdecode(b"caf\xe8\x1b.txt")
    tune_list(connection, first, {SMALL: 2})
    tune_list(connection, second, {SMALL: 3})
    assert counts_of(first) == [(SMALL.line, 2)]
    assert r"caf\xe8\x1b.txt" in command("status").stdout


def test_an_input_that_was_only_planned_for_has_no_total(connection):
    given = read_input(write_list(SMALL, SMALL), {}, gpu())
    with open_sources(given, gpu(), connection.path, "none", "none", 0, lambda _: None):
        (stored,) = as_json("status")["inputs"]
    assert (stored["counts"], stored["untimed"], stored["total_ms"]) == ({SMALL.line: 2}, 1, None)


def test_merging_adds_their_inputs_once_and_replaces_none_of_ours(connection):
    with closing(Connection(Path("theirs/kernels.db"), create=True)) as theirs:
        tune_list(theirs, "theirs/a.txt", {SMALL: 5})
        tune_list(connection, "a.txt", {SMALL: 2})
        tune_list(connection, "b.txt", {LARGE: 1})
        tune_list(theirs, "b.txt", {LARGE: 1})
        merge(connection, theirs.path)
        merge(connection, theirs.path)
        latest = theirs.query("SELECT max(last_used) FROM inputs")[0][0]
    tune_list(connection, "a.txt", {SMALL: 2})
    inputs = as_json("status")["inputs"]
    assert [list(stored["counts"].values()) for stored in inputs] == [[2], [1], [5]]
    assert inputs[1]["last_used"] == latest and not any(i["superseded"] for i in inputs)


def test_the_runs_of_an_older_db_become_unnamed_inputs(connection):
    tune_list(connection, "a.txt", {SMALL: 3})
    tune_list(connection, "b.txt", {LARGE: 2})
    with closing(sqlite3.connect("old.db")) as old, old:
        old.executescript(";".join(s for step in schema.MIGRATIONS[:4] for s in step))
        old.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")
        old.execute("PRAGMA user_version = 4")
        old.execute("ATTACH 'kernels.db' AS new")
        for table in ("devices", "runs", "kernels", "tasks"):
            columns = ", ".join(row[1] for row in old.execute(f"PRAGMA main.table_info({table})"))
            old.execute(f"INSERT INTO main.{table} SELECT {columns} FROM new.{table}")
    with closing(Connection(Path("old.db"), create=False)) as migrated:
        tune_list(migrated, "c.txt", {SMALL: 9})
        assert counts_of(1, "--db", "old.db") == [(SMALL.line, 3)]
        tune_list(migrated, "b.txt", {LARGE: 2})
    assert names("--db", "old.db") == ["an unnamed input", "c.txt", "b.txt"]
