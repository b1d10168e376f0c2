"""Opens the SQLite file, refusing any that it cannot be sure to leave whole."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from autosched.db import schema
from autosched.errors import AutoschedError, InputError
from autosched.system.locks import stopped_holder
from autosched.system.output import printable
from autosched.system.storage import temporary_folder_trouble, why_unwritable

_BUSY_TIMEOUT_S = 60
_PRIMARY_CODE = 0xFF  # The low byte of an extended error code is its primary one.
# Checking reads every page. Only a command that will write pays for that on a larger file.
_ALWAYS_CHECKED_BYTES = 64 * 2**20


def db_path(given: str | os.PathLike[str] | None) -> Path:
    return Path(given or os.environ.get("AUTOSCHED_DB") or "kernels.db").expanduser()


class Connection:
    """Keeps SQLite's rollback journal, so that between writes the one file holds everything."""

    def __init__(self, path: Path, *, create: bool) -> None:
        self.path = path
        if path.is_dir():
            raise InputError(
                f"the kernel DB {path} is a folder; name a file, as in --db kernels.db"
            )
        if not create and not path.exists():
            raise InputError(f"there is no kernel DB at {path}; run `autosched tune`, or pass --db")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._sqlite = sqlite3.connect(path.absolute(), _BUSY_TIMEOUT_S, isolation_level=None)
        except (OSError, sqlite3.Error) as error:
            cause = why_unwritable(path) or error
            raise InputError(f"cannot open the kernel DB {path}: {cause}") from error
        self._sqlite.row_factory = sqlite3.Row
        self._opened = path.absolute(), path.stat()
        try:
            self._admit(thorough=create)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._sqlite.close()

    def query(self, statement: str, values: Sequence[Any] = ()) -> list[sqlite3.Row]:
        try:
            return self._sqlite.execute(statement, values).fetchall()
        except UnicodeEncodeError:
            values = [printable(value) if isinstance(value, str) else value for value in values]
            return self.query(printable(statement), values)
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def query_many(self, statement: str, rows: Sequence[Sequence[Any]]) -> int:
        """Runs the statement once for each row, and returns how many rows it changed."""
        try:
            return self._sqlite.executemany(statement, rows).rowcount
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def insert(self, table: str, **columns: Any) -> int:
        marks = ", ".join("?" * len(columns))
        statement = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks}) RETURNING rowid"
        return int(self.query(statement, list(columns.values()))[0][0])

    @contextmanager
    def transaction(self, mode: str = "IMMEDIATE") -> Iterator[None]:
        try:
            self.query(f"BEGIN {mode}")
            yield
            self.query("COMMIT")
        finally:
            if self._sqlite.in_transaction:
                self._sqlite.rollback()

    def damaged(self, cause: object) -> InputError:
        return InputError(
            f"{self.path} is damaged, or is not a kernel DB ({cause}). It was left untouched: "
            "restore it from a backup, or pass another --db"
        )

    def _admit(self, *, thorough: bool) -> None:
        with self.transaction("DEFERRED"):
            version = self._version()
            if thorough or self.path.stat().st_size <= _ALWAYS_CHECKED_BYTES:
                finding = self.query("PRAGMA quick_check(1)")[0][0]
                if finding != "ok":
                    raise self.damaged(finding.splitlines()[-1])
        if version == len(schema.MIGRATIONS):
            return
        if not thorough and why_unwritable(self.path):
            self._upgrade_in_memory()
        else:
            self._upgrade()

    def _upgrade(self) -> None:
        with self.transaction():
            # Read again under the write lock: another process may have been quicker.
            for step in schema.MIGRATIONS[self._version() :]:
                for statement in step:
                    self.query(statement)
            self.query(f"PRAGMA application_id = {schema.APPLICATION_ID}")
            self.query(f"PRAGMA user_version = {len(schema.MIGRATIONS)}")

    def _upgrade_in_memory(self) -> None:
        """Lets an older file be read where it cannot be written."""
        with closing(self._sqlite) as file:
            self._sqlite = sqlite3.connect(":memory:", isolation_level=None)
            file.backup(self._sqlite)
        self._sqlite.row_factory = sqlite3.Row
        self._upgrade()
        self.query("PRAGMA query_only = ON")

    def _version(self) -> int:
        version = int(self.query("PRAGMA user_version")[0][0])
        if self.query("PRAGMA application_id")[0][0] != schema.APPLICATION_ID:
            # SQLite takes a file of one byte for an empty database.
            if (
                version
                or self.query("SELECT 1 FROM sqlite_master")
                or self.path.stat().st_size == 1
            ):
                raise self.damaged("another program wrote it")
        elif version > len(schema.MIGRATIONS):
            raise InputError(
                f"{self.path} has format version {version}, newer than the "
                f"{len(schema.MIGRATIONS)} that this autosched reads. It was left untouched: "
                "upgrade autosched, or pass another --db"
            )
        return version

    def _is_gone(self) -> bool:
        path, opened = self._opened
        try:
            return not os.path.samestat(path.stat(), opened)
        except FileNotFoundError:
            return True

    def _explain(self, error: sqlite3.Error) -> AutoschedError:
        if self._is_gone():
            return AutoschedError(
                f"the kernel DB {self.path} was deleted, moved or replaced while it was in use. "
                "If it was moved, pass its new place with --db to resume"
            )
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & _PRIMARY_CODE
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            return self.damaged(error)
        fix = {
            sqlite3.SQLITE_FULL: "free some disk space",
            sqlite3.SQLITE_IOERR: "check the disk and its free space",
            sqlite3.SQLITE_BUSY: "close the program that keeps it locked",
        }.get(code, "check that it and its folder can be written, and that the disk has space")
        cause = f"{error}; {fix}"
        if code != sqlite3.SQLITE_BUSY:
            # SQLite sorts large results in the temporary folder.
            cause = why_unwritable(self.path) or temporary_folder_trouble() or cause
        elif holder := stopped_holder(self.path):
            cause = f"{error}, and process {holder} is stopped with it open; continue or end that"
        return AutoschedError(
            f"cannot use the kernel DB {self.path}: {cause}. "
            "The trials in it are safe, and the same command resumes"
        )
