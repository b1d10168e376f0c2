"""Serves MLflow's UI over the runs that `tune` logged."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
import webbrowser
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from autosched.db import runs
from autosched.db.connection import Connection, db_path
from autosched.errors import AutoschedError, InputError
from autosched.report.mlflow_experiment import find_experiment, how_to_restore, open_client
from autosched.report.mlflow_store import (
    LOCAL_STORE,
    MLFLOW_ENVIRONMENT,
    client_environment,
    configured_uri,
    find_store,
    sqlite_uri,
    where_it_went,
)
from autosched.system.children import process_group

HOST = "127.0.0.1"
_POLL_S = 0.3
_HEALTH_TIMEOUT_S = 5
_LONGEST_CAUSE = 300
# The server logs an error for each artifact that it shows, though nothing is wrong.
_QUIET = {"MLFLOW_LOGGING_LEVEL": "CRITICAL", "PYTHONWARNINGS": "ignore"}

_log = logging.getLogger(__name__)


def serve_ui(
    db: Path | None, port: int, open_browser: bool, announce: Callable[[str], None]
) -> None:
    """Runs until it is interrupted, unless MLFLOW_TRACKING_URI already names a server."""

    def show(address: str) -> None:
        announce(address)
        # With no desktop, a text browser would take over the terminal.
        if open_browser and (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            webbrowser.open(address)

    store, run_id = choose_store(db)
    uri = sqlite_uri(store) if store else str(configured_uri())
    if uri.startswith(("http://", "https://")):
        show(uri.rstrip("/") + runs_page(store, run_id))
        return
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise InputError(f"cannot use port {port}: {error.strerror}; pass another --port") from None
    page = runs_page(store, run_id)
    command = [
        *(sys.executable, "-P", "-m", "mlflow", "server", "--workers", "1"),
        *("--backend-store-uri", uri),
        *("--host", HOST, "--port", str(port), "--uvicorn-opts", "--log-level warning"),
    ]
    quiet = {name: os.environ.get(name, value) for name, value in _QUIET.items()}
    environment = MLFLOW_ENVIRONMENT | quiet | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with process_group(command, environment) as server:
        _watch(server, port, lambda: show(f"http://{HOST}:{port}{page}"))


def choose_store(db: Path | None) -> tuple[Path | None, str | None]:
    """Returns the store file, or None for the configured one, and the DB's newest run in it."""
    if db is None and configured_uri():
        return None, None
    if db is None and LOCAL_STORE.exists():
        return LOCAL_STORE, None
    path = db_path(db)
    if db is None and not path.exists():
        raise InputError(
            f"there are no runs in {LOCAL_STORE.resolve()}; run `autosched tune` here, or pass --db"
        )
    with closing(Connection(path, create=False)) as connection:
        logged = runs.logged_runs(connection)
    if not logged:
        raise InputError(f"no run of {path} was logged to MLflow; run `autosched tune`")
    stores = {run.id: store for run in logged if (store := find_store(path, run))}
    last = logged[0]
    if last.id not in stores:
        if configured_uri():
            return None, last.id
        problem = f"cannot find the last run of {path}: {where_it_went(last)}"
        if not stores:
            raise InputError(problem)
        _log.warning("%s", problem)
    run_id, store = next(iter(stores.items()))
    for other in sorted(set(stores.values()) - {store}):
        _log.warning("%s has older runs in %s, which are not shown", path, other)
    return store, run_id


def runs_page(store: Path | None, run_id: str | None) -> str:
    """Returns the path of the page that lists the experiment's runs."""
    os.environ.update(client_environment())
    try:
        client = open_client(store)
        _, experiment, deleted = find_experiment(client)
        if run_id:
            own = client.get_experiment(client.get_run(run_id).info.experiment_id)
            if own.lifecycle_stage == "active":
                experiment = own
                deleted = None
            else:
                deleted = own
    except Exception as error:  # Each of MLflow's back ends has errors of its own.
        cause = " ".join(str(error).split())[:_LONGEST_CAUSE]
        if store:
            raise InputError(f"cannot read the MLflow store {store}: {cause}") from error
        _log.warning("cannot ask MLFLOW_TRACKING_URI for its experiments: %s", cause)
        return ""
    if deleted and (run_id or not experiment):
        _log.warning("%s", how_to_restore(deleted, store))
    path = f"/{experiment.experiment_id}/runs" if experiment else ""
    return f"/#/experiments{path}?workflowType=machine_learning"


def _watch(server: "subprocess.Popen[bytes]", port: int, on_ready: Callable[[], None]) -> None:
    """Watches the server, calls `on_ready` once it answers, and returns if the terminal goes.

    A shell that exits sends its background jobs no signal.
    """
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    ends_with_terminal = _has_terminal() and not under_nohup
    is_ready = False
    while server.poll() is None:
        if ends_with_terminal and not _has_terminal():
            return
        if not is_ready and _answers(port):
            is_ready = True
            on_ready()
        time.sleep(_POLL_S)
    raise AutoschedError(f"MLflow's server ended with status {server.returncode}")


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _answers(port: int) -> bool:
    connection = HTTPConnection(HOST, port, timeout=_HEALTH_TIMEOUT_S)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()
