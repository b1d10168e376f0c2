"""Failures of files name their true cause. A test double stands in for the disk's state."""

import errno
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from autosched.backends.cuda import nvrtc
from autosched.cli.exchange import batch
from autosched.cli.exits import _explained
from autosched.db import runs, schema
from autosched.db.connection import Connection
from autosched.errors import AutoschedError, InputError
from autosched.system.locks import file_lock
from autosched.system.output import write_whole
from autosched.system.storage import blaming_full_disks, why_unwritable

SOUND = {"f_flag": 0, "f_frsize": 4096, "f_blocks": 10**6, "f_bavail": 10**5, "f_files": 0}
LATIN_1_NAME = os.fsdecode(b"caf\xe9")


@pytest.fixture
def disk(monkeypatch):
    def set_state(**state):
        monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(**SOUND | state))

    return set_state


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"f_flag": os.ST_RDONLY}, "read-only file system"),
        ({"f_bavail": 2}, "is full"),
        ({"f_files": 100, "f_favail": 0}, "is full"),
    ],
)
def test_the_state_of_the_disk_is_named(disk, state, cause):
    disk()
    assert why_unwritable(Path("new/file")) is None
    disk(**state)
    assert cause in why_unwritable(Path("new/file"))


def test_a_file_in_the_place_of_a_folder_is_named():
    Path("taken").touch()
    with pytest.raises(InputError, match="taken is a file, not a folder"):
        write_whole(Path("taken/deep/page.html"), "")


def test_a_librarys_error_is_put_down_to_the_temporary_folder_only_if_it_is_full(disk):
    disk()
    with pytest.raises(ValueError, match="protobuf"), blaming_full_disks():
        raise ValueError("invalid protobuf")
    disk(f_bavail=0)
    with pytest.raises(AutoschedError, match=r"is full.*set TMPDIR"), blaming_full_disks():
        raise ValueError("invalid protobuf")
    assert "set TMPDIR" in str(_explained(OSError(errno.ENOSPC, "No space left on device")))


@pytest.mark.parametrize("replaced", [False, True])
def test_a_db_that_is_deleted_in_use_is_not_called_safe(connection, replaced):
    connection.path.unlink()
    if replaced:
        connection.path.touch()
    with pytest.raises(AutoschedError, match="deleted, moved or replaced") as caught:
        runs.begin_run(connection, {})
    assert "safe" not in str(caught.value)


def test_a_lock_in_a_deleted_folder_says_so():
    with pytest.raises(AutoschedError, match="gone was deleted"), file_lock(Path("gone/a.lock")):
        pass


def test_an_older_db_is_read_where_it_cannot_be_written(disk):
    with closing(sqlite3.connect("old.db", isolation_level=None)) as old:
        for statement in schema.MIGRATIONS[0]:
            old.execute(statement)
        old.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")
        old.execute("PRAGMA user_version = 1")
    shutil.copy("old.db", "before.db")
    disk(f_flag=os.ST_RDONLY)
    with closing(Connection(Path("old.db"), create=False)) as connection:
        assert runs.logged_runs(connection) == []
        with pytest.raises(AutoschedError, match="read-only file system"):
            runs.begin_run(connection, {})
    assert Path("old.db").read_bytes() == Path("before.db").read_bytes()


def test_a_name_that_is_not_utf8_can_be_stored_and_written(connection):
    assert connection.query("SELECT ?", (LATIN_1_NAME,))[0][0] == "caf\ufffd"
    write_whole(page := Path(LATIN_1_NAME, f"page.{LATIN_1_NAME}"), LATIN_1_NAME)
    assert page.read_text() == "caf\ufffd"


def test_a_library_that_refuses_such_a_name_is_explained(monkeypatch):
    monkeypatch.setattr("sys.argv", ["autosched", "extract", f"{LATIN_1_NAME}/m.onnx"])
    explained = _explained(TypeError("incompatible function arguments"))
    assert isinstance(explained, InputError) and "m.onnx is not UTF-8" in str(explained)


def test_batch_asks_for_nvrtc_before_it_reads_or_writes_anything(monkeypatch):
    def missing():
        raise AutoschedError("building CUDA kernels needs NVRTC")

    monkeypatch.setattr(nvrtc, "_nvrtc", missing)
    with pytest.raises(AutoschedError, match="needs NVRTC"):
        batch(Path("unread.txt"), "a100", Path("out"))
    assert not list(Path().iterdir())
