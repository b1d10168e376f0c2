"""Knows where MLflow's runs are kept, and finds them again after a folder has moved."""

import json
import logging
import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote, urlsplit

from autosched.db.runs import LoggedRun
from autosched.errors import InputError
from autosched.system.output import printable

LOCAL_STORE = Path("mlruns", "mlflow.db")
MLFLOW_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}

# MLflow's own defaults retry an unreachable server for minutes.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
_SQLITE = "sqlite:///"

_log = logging.getLogger(__name__)


def client_environment() -> dict[str, str]:
    patience = {name: os.environ.get(name, value) for name, value in _IMPATIENT.items()}
    return MLFLOW_ENVIRONMENT | patience


def configured_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def sqlite_uri(path: Path) -> str:
    escaped = str(path.resolve()).replace("%", "%25").replace("?", "%3F")
    return _SQLITE + escaped


def expect_usable(store: Path) -> None:
    folder = str(store.resolve().parent)
    if printable(folder) != folder:
        raise InputError(
            f"MLflow cannot use {printable(folder)}, whose name is not UTF-8; "
            "rename the folder, or set MLFLOW_TRACKING_URI"
        )


def artifacts_uri(store: Path) -> str:
    return (store.parent / "artifacts").resolve().as_uri()


def describe_store(db: Path) -> str:
    """Returns what the DB records of the store that runs go to now, as JSON.

    A file is named both from the DB's folder and from the root, so that either may move.
    """
    uri = configured_uri() or sqlite_uri(LOCAL_STORE)
    if uri.startswith(_SQLITE):
        store = Path(unquote(uri.removeprefix(_SQLITE).partition("?")[0])).resolve()
        return json.dumps({"paths": [os.path.relpath(store, db.resolve().parent), str(store)]})
    # People share DBs, so a password or a token stays out.
    parts = urlsplit(uri)
    _, _, host = parts.netloc.rpartition("@")
    return json.dumps({"server": f"{parts.scheme}://{host}{parts.path}"})


def find_store(db: Path, run: LoggedRun) -> Path | None:
    """Returns the store file that holds the run. A server that a DB names is never contacted."""
    folder = db.resolve().parent
    recorded = [folder / path for path in run.store.get("paths", ())]
    # The first release recorded nothing, and logged to the folder that it ran in.
    usual = [place / LOCAL_STORE for place in (folder, Path.cwd(), *folder.parents)]
    for store in [*recorded[:1], usual[0], *recorded[1:], *usual[1:]]:
        if _holds(store, run.id):
            return store.resolve()
    return None


def where_it_went(run: LoggedRun) -> str:
    """Returns the remedy for a run that `find_store` did not find."""
    if server := run.store.get("server"):
        return f"it was logged to {server}; set MLFLOW_TRACKING_URI to that"
    was = f" from {run.store['paths'][-1]}" if run.store.get("paths") else ""
    return f"its MLflow store is gone{was}; put the folder mlruns beside the kernel DB"


def follow_move(store: Path) -> None:
    """Points a store at the artifacts beside it. MLflow keeps their paths from the root."""
    try:
        with closing(_connect(store, "rw")) as connection, connection:
            experiments = "SELECT experiment_id, artifact_location FROM experiments"
            for experiment, location in connection.execute(experiments).fetchall():
                if location != artifacts_uri(store):
                    _repoint(connection, store, experiment, location)
    except sqlite3.Error as error:
        _log.warning("cannot update %s, so its artifacts may not be found: %s", store, error)


def _repoint(connection: sqlite3.Connection, store: Path, experiment: int, location: str) -> None:
    statement = "SELECT run_uuid FROM runs WHERE experiment_id = ? AND artifact_uri LIKE 'file:%'"
    runs = [run for (run,) in connection.execute(statement, (experiment,))]
    beside = {run for run in runs if (store.parent / "artifacts" / run).is_dir()}
    is_ours = beside or location.endswith("/mlruns/artifacts")
    if not (location.startswith("file:") and is_ours):
        return
    here = artifacts_uri(store)
    connection.execute(
        "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?", (here, experiment)
    )
    # After a move, the first release went on writing to the old place.
    left_behind = _with_artifacts_at(location, runs) - beside
    connection.executemany(
        "UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?",
        [(f"{here}/{run}/artifacts", run) for run in runs if run not in left_behind],
    )


def _with_artifacts_at(location: str, runs: Sequence[str]) -> set[str]:
    folder = Path(unquote(urlsplit(location).path))
    return {run for run in runs if os.access(folder / run, os.R_OK)}


def _holds(store: Path, run_id: str) -> bool:
    try:
        with closing(_connect(store, "ro")) as connection:
            statement = "SELECT 1 FROM runs WHERE run_uuid = ?"
            return bool(connection.execute(statement, (run_id,)).fetchall())
    except (sqlite3.Error, OSError):
        return False


def _connect(store: Path, mode: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{store.resolve().as_uri()}?mode={mode}", uri=True)
