"""Hands a finished run to MLflow.

The run is logged from the DB once the search is over, by a process of its own. A tracker that
is slow, broken or hanging therefore cannot disturb a timing or cost a trial.
"""

import json
import logging
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from autosched.children import start_child
from autosched.compilation import Compilation
from autosched.db import runs
from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.db.summary import KernelResult, summarize
from autosched.devices.machine import Machine
from autosched.errors import AutoschedError
from autosched.report.totals import totals
from autosched.results import Outcome, Status, Trial

EXPERIMENT = "autosched"
LOCAL_STORE = Path("mlruns", "mlflow.db")
MLFLOW_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}

# MLflow's own defaults retry an unreachable server for minutes.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
_LIMIT_S = 60

_log = logging.getLogger(__name__)


def configured_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def sqlite_uri(path: Path) -> str:
    escaped = str(path.resolve()).replace("%", "%25").replace("?", "%3F")
    return f"sqlite:///{escaped}"


def expected_seconds(kernels: int) -> float:
    """What a time budget sets aside for logging. A new store takes longer."""
    return (6 if configured_uri() or LOCAL_STORE.exists() else 9) + 0.1 * kernels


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
    """The MLflow run's id, or None after a warning."""
    try:
        results = summarize(store, kernels)
        search_s = time.time() - started
        metrics = totals(results) | {
            "search_s": search_s,
            "new_trials": len(new_trials),
            "failed_trials": sum(trial.ratio is None for trial in new_trials),
        }
        if new_trials:
            metrics["seconds_per_trial"] = search_s / len(new_trials)
        if ending == "FINISHED" and any(result.status is Status.FAILED for result in results):
            ending = "FAILED"
        place = _place(machine.device.name, machine.threads)
        device = {"device": machine.device.name, "arch": machine.device.arch}
        run = {
            "name": f"{parameters['input']}, {parameters['sampler']}, {place}",
            "started": started,
            "ending": ending,
            "parameters": {**parameters, **device, "threads": machine.threads},
            "metrics": metrics,
            "kernels": [
                asdict(result) | {"curve": kernel_curve(store.trials(kernel), result)}
                for kernel, result in zip(kernels, results, strict=True)
            ],
        }
        mlflow_run = _send(run, _LIMIT_S + len(kernels))
        with suppress(AutoschedError):
            runs.set_mlflow_run(store.connection, run_id, mlflow_run)
        return mlflow_run
    except (AutoschedError, OSError) as error:
        _log.warning(
            "this run was not logged to MLflow: %s. Every trial is in the kernel DB", error
        )
        return None


def track_compile(result: Compilation, parameters: Mapping[str, Any], started: float) -> str | None:
    assert result.times
    times = {name: value for name, value in asdict(result.times).items() if name != "library"}
    columns = ("name", "count", "source", "share", "time_ms", "workload")
    run = {
        "name": f"compile {parameters['input']}, {_place(result.device, result.threads)}",
        "started": started,
        "ending": "FINISHED",
        "parameters": {**parameters, "device": result.device, "threads": result.threads},
        "metrics": {f"model_{name}": value for name, value in times.items()}
        | {
            "model_speedup_vs_library": result.times.library_ms / result.times.compiled_ms,
            "tuned_share": sum(k.share or 0 for k in result.kernels if k.source == "tuned"),
            "compile_s": time.time() - started,
        },
        "kernels": [],
        "table": {name: [getattr(kernel, name) for kernel in result.kernels] for name in columns},
    }
    return _send_or_warn(run, "this run was not logged to MLflow")


def track_other(
    name: str,
    started: float,
    parameters: Mapping[str, Any],
    metrics: Mapping[str, float],
    table: Mapping[str, Sequence[Any]],
    files: Sequence[Path] = (),
) -> str | None:
    """A run with no kernels, such as a training."""
    run = {
        "name": name,
        "started": started,
        "ending": "FINISHED",
        "parameters": parameters,
        "metrics": metrics,
    }
    run |= {"kernels": [], "table": table, "files": list(map(str, files))}
    return _send_or_warn(run, "this run was not logged to MLflow")


def attach(connection: Connection, path: Path) -> str | None:
    """Adds a file to the DB's newest MLflow run, and returns that run's id."""
    run_id = runs.newest_mlflow_run(connection)
    return run_id and _send_or_warn(
        {"id": run_id, "files": [str(path)]}, f"{path} was not attached to the MLflow run"
    )


def _send_or_warn(run: Mapping[str, Any], failure: str) -> str | None:
    try:
        return _send(run, _LIMIT_S)
    except (AutoschedError, OSError) as error:
        _log.warning("%s: %s", failure, error)
        return None


def _place(device: str, threads: int) -> str:
    return f"threads={threads}" if threads else device


def kernel_curve(trials: Mapping[int, Trial], result: KernelResult) -> list[tuple[int, int, float]]:
    """(Trial of the kernel, trial of the DB, best ms) at each gain and at the end.

    Times are ratios to the anchor on the scale of its final timing, so drift does not show.
    """
    points: list[tuple[int, int, float]] = []
    best = float("inf")
    for step, (trial_id, trial) in enumerate(trials.items(), start=1):
        earlier = best
        if trial.outcome is Outcome.OK and trial.ratio and trial.anchor_ms:
            best = min(best, trial.ratio * (result.default_ms or trial.anchor_ms))
        if best < earlier or (step == len(trials) and points):
            points.append((step, trial_id, best))
    return points


def _send(run: Mapping[str, Any], limit_s: float) -> str:
    patience = {name: os.environ.get(name, value) for name, value in _IMPATIENT.items()}
    with start_child("autosched.report.mlflow_writer", MLFLOW_ENVIRONMENT | patience) as child:
        try:
            output, errors = child.communicate(json.dumps(run).encode(), timeout=limit_s)
        except subprocess.TimeoutExpired:
            raise AutoschedError(f"the tracker did not answer within {limit_s:.0f} s") from None
        finally:
            child.kill()
    if child.returncode:
        lines = errors.decode(errors="replace").splitlines()
        raise AutoschedError(lines[-1] if lines else f"exit status {child.returncode}")
    return output.decode().split()[-1]
