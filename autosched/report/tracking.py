"""Hands a finished run to MLflow.

The run is logged from the DB once the search is over, by a process of its own. A tracker that
is slow, broken or hanging therefore cannot disturb a timing or cost a trial.
"""

import json
import logging
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from autosched.compile.compilation import Compilation
from autosched.db import runs
from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.devices.machine import Machine, short_label
from autosched.errors import AutoschedError
from autosched.measure.records import Trial
from autosched.report.mlflow_store import (
    LOCAL_STORE,
    client_environment,
    configured_uri,
    describe_store,
    find_store,
    where_it_went,
)
from autosched.report.pace import slowdown
from autosched.report.tune_run import MOST_CHILD_RUNS, describe_tune
from autosched.system.children import start_child
from autosched.system.output import printable

_LIMIT_S = 60
_GRACE_S = 2  # The kernels' own runs may be written this long past the time budget.
_NOT_LOGGED = "this run was not logged to MLflow"

# What logging costs on a fast, idle core.
_START_S = 4.0
_NEW_STORE_S = 2.0
_CHILD_RUN_S = 0.04
_KERNEL_S = 0.0005

_log = logging.getLogger(__name__)


def expected_seconds(kernels: int) -> float:
    """Returns what a time budget sets aside for logging."""
    is_new = not (configured_uri() or LOCAL_STORE.exists())
    new_store_s = _NEW_STORE_S if is_new else 0
    child_runs_s = _CHILD_RUN_S * min(kernels, MOST_CHILD_RUNS)
    return (_START_S + new_store_s + child_runs_s + _KERNEL_S * kernels) * slowdown()


def track_run(
    store: Store,
    run_id: int,
    kernels: Sequence[int],
    new_trials: Sequence[Trial],
    machine: Machine,
    parameters: Mapping[str, Any],
    started: float,
    ending: str,
) -> str | None:
    """Logs a tune, and returns the MLflow run's id, or None after a warning."""
    device = machine.device
    parameters = {
        **parameters,
        "device": device.name,
        "arch": device.arch,
        "threads": machine.threads,
    }
    budget_s = parameters.get("time_budget_s")
    deadline = budget_s and started + budget_s + _GRACE_S
    try:
        run = describe_tune(store, kernels, new_trials, parameters, started, ending)
        _warn_of_other_samplers(run["parameters"])
        name = f"{run['name']}, {parameters['input']}, {short_label(device.name, machine.threads)}"
        run |= {"name": name, "deadline": deadline}
        mlflow_run = _send(run, _current_store(), _limit_s(deadline, len(kernels)))
    except (AutoschedError, OSError) as error:
        _log.warning("%s: %s", _NOT_LOGGED, error)
        return None
    with suppress(AutoschedError, OSError):
        mlflow_store = describe_store(store.connection.path)
        runs.set_mlflow_run(store.connection, run_id, mlflow_run, mlflow_store)
    return mlflow_run


def _limit_s(deadline: float | None, kernels: int) -> float:
    """Returns how long the writer may take. A server may hang, while a file is only ever slow."""
    if not deadline:
        return _LIMIT_S + kernels
    if not (configured_uri() or "").startswith("http"):
        return _LIMIT_S
    return min(_LIMIT_S, max(deadline + 1 - time.time(), expected_seconds(kernels)))


def _warn_of_other_samplers(parameters: Mapping[str, Any]) -> None:
    if parameters["sampler"] != parameters["requested_sampler"]:
        _log.warning(
            "these figures come from trials of %s, not of %s alone; "
            "to compare samplers, give each its own --db",
            parameters["sampler"],
            parameters["requested_sampler"],
        )


def track_compile(result: Compilation, parameters: Mapping[str, Any], started: float) -> str | None:
    assert result.times
    times = {name: x for name, x in asdict(result.times).items() if isinstance(x, float | int)}
    speedup = result.times.library_ms / result.times.compiled_ms
    is_in_doubt = result.busy or result.uncompared
    place = {"device": result.device, "threads": result.threads, "busy": result.busy}
    columns = ("name", "count", "source", "share", "time_ms", "workload", "precision")
    accuracy = asdict(result.check.accuracy) if result.check.accuracy else {}
    reference = {"accuracy_reference": accuracy.pop("reference")} if accuracy else {}
    run = {
        "name": f"compile {parameters['input']}, {short_label(result.device, result.threads)}",
        "started": started,
        "ending": "FINISHED",
        "parameters": {**parameters, **place, "precision": result.precision, **reference},
        "metrics": {
            **{f"model_{name}": value for name, value in times.items()},
            "model_speedup_vs_library": min(1.0, speedup) if is_in_doubt else speedup,
            **{f"model_{name}": value for name, value in accuracy.items() if value is not None},
            "float_fallback_share": sum(k.share or 0 for k in result.float_fallbacks),
            "tuned_share": sum(k.share or 0 for k in result.kernels if k.source == "tuned"),
            "compile_s": time.time() - started,
        },
        "table": {name: [getattr(kernel, name) for kernel in result.kernels] for name in columns},
    }
    return _send_or_warn(run, _current_store(), _NOT_LOGGED)


def track_other(
    name: str,
    started: float,
    parameters: Mapping[str, Any],
    metrics: Mapping[str, float],
    table: Mapping[str, Sequence[Any]],
    files: Sequence[Path] = (),
) -> str | None:
    """Logs a run that has no kernels, such as a training."""
    run = {
        "name": name,
        "started": started,
        "ending": "FINISHED",
        "parameters": parameters,
        "metrics": metrics,
        "table": table,
        "files": list(map(str, files)),
    }
    return _send_or_warn(run, _current_store(), _NOT_LOGGED)


def attach(connection: Connection, path: Path) -> str | None:
    """Adds a file to the DB's newest MLflow run, and returns that run's id."""
    logged = runs.logged_runs(connection)
    if not logged:
        return None
    newest = logged[0]
    failure = f"{path} was not attached to the MLflow run"
    store = find_store(connection.path, newest)
    if not (store or configured_uri()):
        _log.warning("%s: %s", failure, where_it_went(newest))
        return None
    return _send_or_warn({"id": newest.id, "files": [str(path)]}, store, failure)


def _current_store() -> Path | None:
    return None if configured_uri() else LOCAL_STORE


def _send_or_warn(run: Mapping[str, Any], store: Path | None, failure: str) -> str | None:
    try:
        return _send(run, store, _LIMIT_S)
    except (AutoschedError, OSError) as error:
        _log.warning("%s: %s", failure, error)
        return None


def _send(run: Mapping[str, Any], store: Path | None, limit_s: float) -> str:
    """Has the writer log to a store file, or with None to the configured one."""
    # MLflow takes only UTF-8 for text, while a path has to stay as it is.
    request = json.loads(printable(json.dumps(run, ensure_ascii=False)))
    request |= {"store": store and str(store), "files": run.get("files", ())}
    failure = None
    with start_child("autosched.report.mlflow_writer", client_environment()) as child:
        try:
            output, errors = child.communicate(json.dumps(request).encode(), timeout=limit_s)
        except subprocess.TimeoutExpired as late:
            output, errors = late.stdout or b"", b""
            failure = f"the tracker did not answer within {limit_s:.0f} s"
        finally:
            child.kill()
    if child.returncode and not failure:
        last_words = errors.decode(errors="replace").splitlines()[-1:]
        failure = last_words[0] if last_words else f"exit status {child.returncode}"
    return _read_reply(output, failure)


def _read_reply(output: bytes, failure: str | None) -> str:
    """Passes the writer's warnings on, and returns the run's id."""
    run_id = None
    for message in map(json.loads, output.splitlines()):
        run_id = message.get("id", run_id)
        failure = message.get("error", failure)
        if "warning" in message:
            _log.warning("%s", message["warning"])
    if run_id is None:
        raise AutoschedError(failure)
    if failure:
        _log.warning("MLflow has the run and its table, but not each kernel's own: %s", failure)
    return str(run_id)
