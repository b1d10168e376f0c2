"""Writes one run in a process of its own. The run is given as JSON on standard input.

It prints the run's id, as soon as the run itself is whole, and each warning, a line of JSON each.
"""

import gc
import json
import logging
import math
import os
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from autosched.errors import AutoschedError
from autosched.report.mlflow_experiment import (
    how_to_restore,
    next_run_number,
    open_client,
    open_experiment,
)
from autosched.system.children import die_with_parent
from autosched.system.locks import file_lock
from autosched.system.output import printable
from autosched.system.storage import blaming_full_disks

_BATCH = 900  # MLflow takes 1,000 entries at once.
_LEAST_CHILD_RUNS = 24  # Written even after the deadline. They take about a second.
_LONGEST_CAUSE = 300

_log = logging.getLogger("autosched")


def write_run(run: Mapping[str, Any]) -> None:
    """Logs the run to its `store`, or with none to the configured one.

    With an `id`, it only adds files to that run.
    """
    store = Path(run["store"]) if run["store"] else None
    if "id" in run:
        _attach(open_client(store), store, run["id"], run["files"])
        _tell(id=run["id"])
        return
    with ExitStack() as held:
        if store:  # Two writers must neither both create it, nor take the same number.
            store.parent.mkdir(exist_ok=True)
            held.enter_context(file_lock(store.with_suffix(".lock")))
        client = open_client(store)
        experiment = open_experiment(client, store)
        number = next_run_number(client, experiment)
    started_ms = int(run["started"] * 1000)
    name = f"#{number} {run['name']}"
    parent = client.create_run(experiment.experiment_id, started_ms, run.get("tags"), name).info
    _log_figures(client, parent.run_id, run)
    _log_artifacts(client, parent.run_id, run)
    client.set_terminated(parent.run_id, run["ending"])
    _tell(id=parent.run_id)
    _log_children(client, parent, number, run)


def _attach(client: Any, store: Path | None, run_id: str, files: Sequence[str]) -> None:
    run = client.get_run(run_id).info
    experiment = client.get_experiment(run.experiment_id)
    if experiment.lifecycle_stage != "active":
        raise AutoschedError(how_to_restore(experiment, store))
    if run.lifecycle_stage != "active":
        raise AutoschedError(f"{run.run_name!r} was deleted; restore it in `autosched ui`")
    _log_files(client, run_id, files)


def _log_files(client: Any, run_id: str, files: Sequence[str]) -> None:
    for file in map(Path, files):
        # A name that is not UTF-8 would break the run's list of artifacts.
        with tempfile.TemporaryDirectory() as folder:
            link = Path(folder, printable(file.name))
            link.symlink_to(file.absolute())
            client.log_artifact(run_id, str(link))


def _log_artifacts(client: Any, run_id: str, run: Mapping[str, Any]) -> None:
    client.log_table(run_id, run["table"], "results.json")
    _log_files(client, run_id, run.get("files", ()))
    if "kernels" in run:
        from autosched.report.convergence import draw_convergence

        client.log_figure(run_id, draw_convergence(run["kernels"]), "convergence.png")


def _log_children(client: Any, parent: Any, number: int, run: Mapping[str, Any]) -> None:
    children = run.get("children", ())
    tags = {"mlflow.parentRunId": parent.run_id}
    for done, child in enumerate(children):
        if done >= _LEAST_CHILD_RUNS and time.time() > (run["deadline"] or math.inf):
            note = f"the time budget ended after {done} of {len(children)} kernels' own runs"
            client.set_tag(parent.run_id, "autosched.cut_short", note)
            _log.warning("MLflow has the run and its table, but %s", note)
            return
        name = f"#{number}.{done + 1} {child['name']}"
        created = client.create_run(parent.experiment_id, parent.start_time, tags, name)
        _log_figures(client, created.info.run_id, child)
        client.set_terminated(created.info.run_id, child["ending"])


def _log_figures(client: Any, run_id: str, run: Mapping[str, Any]) -> None:
    from mlflow.entities import Metric, Param

    now = int(time.time() * 1000)
    entries = [
        Metric(name, value, now, 0) for name, value in run["metrics"].items() if value is not None
    ]
    for name, curve in run.get("curves", {}).items():
        entries += [Metric(name, value, now, step) for step, value in curve]
    params = [Param(name, str(value)) for name, value in run["parameters"].items()]
    client.log_batch(run_id, entries[:_BATCH], params)
    for first in range(_BATCH, len(entries), _BATCH):
        client.log_batch(run_id, entries[first : first + _BATCH])


def _tell(**message: str) -> None:
    print(json.dumps(message), file=sys.__stdout__, flush=True)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _tell(warning=record.getMessage())


def main() -> None:
    die_with_parent()
    gc.disable()  # Collecting during MLflow's imports takes time, and frees nothing.
    sys.stdout = sys.stderr  # MLflow prints links.
    _log.addHandler(_Warnings(logging.WARNING))
    run = json.load(sys.stdin)
    try:
        stores = [Path(run["store"])] if run["store"] else []
        with blaming_full_disks(*stores):
            write_run(run)
    except AutoschedError as error:
        _tell(error=str(error))
    except Exception as error:
        cause = " ".join(str(error).split())[:_LONGEST_CAUSE]
        _tell(error=f"{type(error).__name__}: {cause}")
    os._exit(0)  # Unloading MLflow takes most of a second.


if __name__ == "__main__":
    main()
