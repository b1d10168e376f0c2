import socket
import time
from dataclasses import replace
from pathlib import Path

import pytest
from mlflow import MlflowClient

from autosched.db.store import Store
from autosched.db.summary import summarize
from autosched.report import tracking
from autosched.report.mlflow_store import sqlite_uri
from autosched.report.tables import summary
from autosched.report.totals import totals
from tests.support import LARGE, MACHINE, SMALL, FakeRunner, run_tuner


@pytest.fixture
def tuner(connection):
    return run_tuner(connection, {LARGE: 3, SMALL: 1}, FakeRunner(), trials=12)


def track(tuner):
    kernels, parameters = list(tuner.kernel_ids.values()), {"input": "a.txt", "sampler": "tpe"}
    return tracking.track_run(
        tuner.store,
        tuner.id,
        kernels,
        tuner.new_trials,
        MACHINE,
        parameters,
        time.time(),
        "FINISHED",
    )


def test_summary_says_where_the_library_is_faster(tuner, connection):
    large, small = summarize(Store(connection))
    kernels = [replace(large, best_ms=1.5), replace(small, best_ms=1.0)]
    assert totals(kernels)["speedup_vs_library"] == pytest.approx(4.8 / 5.5)
    assert summary(kernels)[1:] == [
        "In total, Fake library is faster, by 1.15x.",
        f"Fake library is faster on 1 of 2: {LARGE.name} (by 25.0%).",
    ]
    uncompared = [kernels[0], replace(small, library_ms=None)]
    assert "speedup_vs_library" not in totals(uncompared)
    assert summary(uncompared)[-1] == "1 of 2 kernels were not compared with the library."


def test_logs_a_parent_run_and_a_child_for_each_kernel(tuner, monkeypatch, tmp_path):
    folder = tmp_path / "odd name #1 100%?"
    folder.mkdir()
    monkeypatch.chdir(folder)
    run_id = track(tuner)
    client = MlflowClient(sqlite_uri(Path("mlruns/mlflow.db")))
    parent = client.get_run(run_id)
    assert (parent.info.status, parent.data.params["device"]) == ("FINISHED", MACHINE.device.name)
    assert parent.data.metrics["total_library_ms"] == pytest.approx(4.8)
    assert parent.data.metrics.keys() >= {"total_tuned_ms", "speedup_vs_library", "total_trials"}
    assert {a.path for a in client.list_artifacts(run_id)} == {"convergence.png", "results.json"}
    children = client.search_runs(
        [parent.info.experiment_id], f"tags.mlflow.parentRunId='{run_id}'"
    )
    assert {child.data.params["workload"] for child in children} == {LARGE.line, SMALL.line}
    curve = client.get_metric_history(children[0].info.run_id, "best_so_far_ms")
    times = [point.value for point in sorted(curve, key=lambda point: point.step)]
    assert times == sorted(times, reverse=True)
    assert max(point.step for point in curve) == 12


def test_a_broken_store_only_warns(tuner, caplog):
    Path("mlruns").write_text("in the way")
    assert track(tuner) is None
    assert "not logged to MLflow" in caplog.text


def test_a_hanging_server_only_warns(tuner, caplog, monkeypatch):
    monkeypatch.setattr(tracking, "_LIMIT_S", 3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert track(tuner) is None
    assert "did not answer" in caplog.text
