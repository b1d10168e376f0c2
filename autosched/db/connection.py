"""Opens the SQLite file, refusing any that it cannot be sure to leave whole."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autosched.db import schema
from autosched.errors import AutoschedError, InputError

_BUSY_TIMEOUT_S = 60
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
            raise InputError(f"cannot open the kernel DB {path}: {error}") from error
        self._sqlite.row_factory = sqlite3.Row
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
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def query_many(self, statement: str, rows: Sequence[Sequence[Any]]) -> int:
        """How many rows it changed."""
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
        if version < len(schema.MIGRATIONS):
            with self.transaction():
                # Read again under the write lock: another process may have been quicker.
                for step in schema.MIGRATIONS[self._version() :]:
                    for statement in step:
                        self.query(statement)
                self.query(f"PRAGMA application_id = {schema.APPLICATION_ID}")
                self.query(f"PRAGMA user_version = {len(schema.MIGRATIONS)}")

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

    def _explain(self, error: sqlite3.Error) -> AutoschedError:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            return self.damaged(error)
        fix = {
            sqlite3.SQLITE_FULL: "free some disk space",
            sqlite3.SQLITE_IOERR: "check the disk and its free space",
            sqlite3.SQLITE_BUSY: "close the program that keeps it locked",
        }.get(code, "check that it and its folder can be written, and that the disk has space")
        return AutoschedError(
            f"cannot use the kernel DB {self.path}: {error}. The trials in it are safe: "
            f"{fix}, then run the same command to resume"
        )
