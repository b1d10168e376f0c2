"""Opens the experiment that runs go to, and numbers its runs to tell them apart."""

import itertools
import logging
import os
import shlex
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from autosched.errors import AutoschedError
from autosched.report.mlflow_store import (
    artifacts_uri,
    configured_uri,
    expect_usable,
    follow_move,
    sqlite_uri,
)

EXPERIMENT = "autosched"

# Without it, the UI takes the experiment for one that holds a language model's traces.
_KIND = {"mlflow.experimentKind": "custom_model_development"}
_LAST_NUMBER = "autosched.last_run_number"

_log = logging.getLogger(__name__)


def open_client(store: Path | None) -> Any:
    """Returns a client of a store file, or with None of MLFLOW_TRACKING_URI."""
    from mlflow import MlflowClient

    if store is None:
        return MlflowClient(configured_uri())
    expect_usable(store)
    if not store.exists():
        # Built aside and moved in whole: MLflow cannot open a store that it half created.
        with tempfile.TemporaryDirectory(dir=store.parent) as folder:
            fresh = Path(folder, store.name)
            MlflowClient(sqlite_uri(fresh)).get_experiment_by_name(EXPERIMENT)
            fresh.rename(store)
    follow_move(store)
    return MlflowClient(sqlite_uri(store))


def find_experiment(client: Any) -> tuple[str, Any, Any]:
    """Returns the name that runs go to, its experiment if any, and a deleted one before it.

    MLflow keeps the name of a deleted experiment taken, so NAME-2 follows NAME.
    """
    wanted = os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
    name = wanted
    deleted = None
    for number in itertools.count(2):
        experiment = client.get_experiment_by_name(name)
        if experiment is None or experiment.lifecycle_stage == "active":
            break
        name = f"{wanted}-{number}"
        deleted = experiment
    return name, experiment, deleted


def open_experiment(client: Any, store: Path | None) -> Any:
    from mlflow.exceptions import MlflowException

    name, experiment, deleted = find_experiment(client)
    if experiment is None:
        with suppress(MlflowException):  # Another process may just have made it.
            client.create_experiment(name, store and artifacts_uri(store), _KIND)
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            raise AutoschedError(f"cannot create the experiment {name!r}")
        if deleted:
            _log.warning("%s. Until then, runs go to %r", how_to_restore(deleted, store), name)
    return experiment


def how_to_restore(experiment: Any, store: Path | None) -> str:
    command = [sys.executable, "-m", "mlflow", "experiments", "restore"]
    command += ["--experiment-id", experiment.experiment_id]
    setting = f"MLFLOW_TRACKING_URI={shlex.quote(sqlite_uri(store))} " if store else ""
    return (
        f"the MLflow experiment {experiment.name!r} was deleted; to bring it and its runs back, "
        f"run `{setting}{shlex.join(command)}`"
    )


def next_run_number(client: Any, experiment: Any) -> int:
    number = int(experiment.tags.get(_LAST_NUMBER, 0)) + 1
    client.set_experiment_tag(experiment.experiment_id, _LAST_NUMBER, number)
    return number
