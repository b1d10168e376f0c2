"""Merges another kernel DB into this one: all or nothing, and never a record twice."""

import os
import sqlite3
import tempfile
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from autosched.db.connection import Connection
from autosched.errors import AutoschedError, InputError
from autosched.system.storage import blaming_full_disks, cannot_write

_BUSY_TIMEOUT_S = 60
_SQLITE = b"SQLite format 3\0"
# What tells one row from another, whatever its id is in each file.
_IDENTITIES = {
    "devices": ("name", "arch"),
    "runs": ("host", "pid", "started"),
    "kernels": ("device_id", "threads", "workload"),
    "tasks": ("kernel_id",),
    "trials": ("kernel_id", "origin", "created", "template", "knobs", "samples_ms"),
    "verdicts": ("kernel_id", "origin", "created"),
    "decisions": ("device_id", "threads", "key"),
    "limits": ("device_id", "threads"),
    "graphs": ("path", "description"),
    "functions": ("workload", "module"),
    "inputs": ("device_id", "threads", "digest", "path", "shapes", "nnfusion"),
    "input_kernels": ("input_id", "workload"),
}
_REFERENCES = {
    "device_id": "devices",
    "run_id": "runs",
    "kernel_id": "kernels",
    "input_id": "inputs",
}
# A colleague's MLflow run is in their store, and their inputs do not lie beside this DB.
_NOT_CARRIED_OVER = ("mlflow_run", "mlflow_store", "path_from_db")


@dataclass(frozen=True)
class Merged:
    records: int  # The new trials, failures included.
    failures: int
    duplicates: int
    workloads: set[tuple[str, str]]  # Each is a device's name and a workload's line.


def is_sqlite(path: Path) -> bool:
    if not path.is_file():  # A pipe can be read only once.
        return False
    try:
        with path.open("rb") as file:
            return file.read(len(_SQLITE)) == _SQLITE
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def merge(connection: Connection, other: Path) -> Merged:
    """Adds the records of `other`, which it only reads: an older format is migrated in a copy."""
    try:
        folder = tempfile.TemporaryDirectory(prefix=".autosched-", dir=connection.path.parent)
    except OSError as error:
        raise AutoschedError(cannot_write(connection.path, error)) from None
    with folder:
        copy = Path(folder.name, "other.db").absolute()
        with blaming_full_disks(connection.path):
            _copy(other, copy)
        connection.query("ATTACH ? AS other", (os.fsencode(copy),))
        try:
            with connection.transaction():
                return _merge_attached(connection)
        finally:
            connection.query("DETACH other")


def _copy(source: Path, copy: Path) -> None:
    try:
        read_only = f"{source.absolute().as_uri()}?mode=ro"
        with (
            closing(sqlite3.connect(read_only, _BUSY_TIMEOUT_S, uri=True)) as theirs,
            closing(sqlite3.connect(copy)) as ours,
        ):
            theirs.backup(ours)
        Connection(copy, create=True).close()
    except sqlite3.Error as error:
        raise InputError(
            f"cannot read the kernel DB {source}: {error}. Nothing of it was imported"
        ) from None
    except InputError as error:
        cause = str(error).replace(str(copy), str(source)).removesuffix(", or pass another --db")
        raise InputError(cause) from None


def _merge_attached(connection: Connection) -> Merged:
    query = connection.query
    newest = query("SELECT coalesce(max(id), 0) FROM main.trials")[0][0]
    for table, identity in _IDENTITIES.items():
        columns = query(f"PRAGMA main.table_info({table})")
        names = [column["name"] for column in columns if column["name"] != "id"]
        _add_new_rows(connection, table, identity, {name: _translated(name) for name in names})
    _merge_dates_of_inputs(connection)
    records, failures = query(
        "SELECT count(*), total(outcome NOT IN ('ok', 'cut')) FROM main.trials WHERE id > ?",
        (newest,),
    )[0]
    offered = query("SELECT count(*) FROM other.trials")[0][0]
    workloads = query(
        "SELECT name, workload FROM other.kernels JOIN other.devices ON devices.id = device_id"
    )
    for table in _REFERENCES.values():
        query(f"DROP TABLE temp.{table}_ids")
    return Merged(
        records=records,
        failures=int(failures),
        duplicates=offered - records,
        workloads=set(map(tuple, workloads)),
    )


def _merge_dates_of_inputs(connection: Connection) -> None:
    connection.query(
        """UPDATE main.inputs AS here SET
            first_used = min(here.first_used, theirs.first_used),
            last_used = max(here.last_used, theirs.last_used)
        FROM other.inputs AS theirs JOIN temp.inputs_ids AS ids ON ids.id = theirs.id
        WHERE here.id = ids.ours"""
    )


def _translated(column: str) -> str:
    if column in _NOT_CARRIED_OVER:
        return "NULL"
    if column in _REFERENCES:
        return f"(SELECT ours FROM temp.{_REFERENCES[column]}_ids WHERE id = theirs.{column})"
    return f"theirs.{column}"


def _add_new_rows(
    connection: Connection, table: str, identity: tuple[str, ...], values: Mapping[str, str]
) -> None:
    query = connection.query
    same = " AND ".join(f"ours.{name} = {values[name]}" for name in identity)
    query(f"CREATE INDEX main.merging ON {table} ({', '.join(identity[:3])})")
    query(
        f"""INSERT INTO main.{table} ({", ".join(values)})
        SELECT {", ".join(values.values())} FROM other.{table} AS theirs
        WHERE NOT EXISTS (SELECT 1 FROM main.{table} AS ours INDEXED BY merging WHERE {same})
        ORDER BY theirs.rowid ON CONFLICT DO NOTHING"""
    )
    if table in _REFERENCES.values():
        query(f"CREATE TEMP TABLE {table}_ids (id INTEGER PRIMARY KEY, ours INTEGER)")
        query(
            f"""INSERT OR IGNORE INTO temp.{table}_ids SELECT theirs.id, ours.id
            FROM other.{table} AS theirs CROSS JOIN main.{table} AS ours ON {same}"""
        )
    query("DROP INDEX main.merging")
