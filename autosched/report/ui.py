"""Serves MLflow's UI over the runs that `tune` logged."""

import os
import signal
import socket
import subprocess
import sys
import time
import webbrowser
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPConnection

from autosched.errors import AutoschedError, InputError
from autosched.report.tracking import LOCAL_STORE, MLFLOW_ENVIRONMENT, configured_uri, sqlite_uri

HOST = "127.0.0.1"


def serve_ui(port: int, open_browser: bool, announce: Callable[[str], None]) -> None:
    """Runs until it is interrupted, unless MLFLOW_TRACKING_URI already names a server."""

    def show(address: str) -> None:
        announce(address)
        # With no desktop, a text browser would take over the terminal.
        if open_browser and (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            webbrowser.open(address)

    uri = configured_uri()
    if uri and uri.startswith(("http://", "https://")):
        show(uri)
        return
    if not uri and not LOCAL_STORE.exists():
        raise InputError(f"there are no runs in {LOCAL_STORE.resolve()}; run `autosched tune` here")
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise InputError(f"cannot use port {port}: {error.strerror}; pass another --port") from None
    server = subprocess.Popen(
        [
            *(sys.executable, "-P", "-m", "mlflow", "server", "--workers", "1"),
            *("--backend-store-uri", uri or sqlite_uri(LOCAL_STORE)),
            *("--host", HOST, "--port", str(port), "--uvicorn-opts", "--log-level warning"),
        ],
        stdout=subprocess.DEVNULL,
        env={**os.environ, **MLFLOW_ENVIRONMENT, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        process_group=0,
    )
    try:
        while server.poll() is None and not _answers(port):
            time.sleep(0.3)
        if server.poll() is None:
            show(f"http://{HOST}:{port}")
        raise AutoschedError(f"MLflow's server ended with status {server.wait()}")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def _answers(port: int) -> bool:
    connection = HTTPConnection(HOST, port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()
