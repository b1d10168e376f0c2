"""Tests MLflow as a user meets it. The writer runs in this process, which saves its start-up."""

import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

from autosched.commands.ui import choose_store, runs_page
from autosched.db.connection import Connection
from autosched.errors import InputError
from autosched.report import mlflow_writer, tracking, tune_run
from autosched.report.mlflow_experiment import open_client
from autosched.report.mlflow_store import LOCAL_STORE, describe_store, sqlite_uri
from tests.cli.test_commands import all_gone
from tests.support import (
    DISTANCE,
    LARGE,
    MACHINE,
    SMALL,
    FakeRunner,
    FlatRunner,
    run_tuner,
    wait_for,
)


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    open_client(store := tmp_path_factory.mktemp("store") / "mlflow.db")
    return store


@pytest.fixture
def project(empty_store, tmp_path, monkeypatch):
    def send(run, store, limit_s):
        told = {}
        _artifact_repos_cache.clear()  # A new process would have none.
        monkeypatch.setattr(mlflow_writer, "_tell", told.update)
        mlflow_writer.write_run(json.loads(json.dumps(run)) | {"store": str(store)})
        return told["id"]

    monkeypatch.setattr(tracking, "_send", send)
    (folder := tmp_path / "my #1 project").joinpath("mlruns").mkdir(parents=True)
    shutil.copy(empty_store, folder / LOCAL_STORE)
    monkeypatch.chdir(folder)
    return folder


def tune(db="kernels.db", sampler="random", trials=3, **parameters):
    with closing(Connection(Path(db), create=True)) as connection:
        counts = {LARGE: 3, SMALL: 1}
        run = run_tuner(connection, counts, FakeRunner(), trials=trials, sampler=sampler)
        parameters |= {"input": "resnet50_const_conv_kernels.txt", "sampler": sampler}
        what = run.store, run.id, list(run.kernel_ids.values()), run.new_trials, MACHINE
        return tracking.track_run(*what, parameters, time.time() - 60, "FINISHED")


def attach(db):
    Path("page.html").write_text("<p>")
    with closing(Connection(Path(db), create=False)) as connection:
        return tracking.attach(connection, Path("page.html"))


def client(folder=Path()):
    return MlflowClient(sqlite_uri(folder / LOCAL_STORE))


def artifacts(folder, run_id):
    return {artifact.path for artifact in client(folder).list_artifacts(run_id)}


def test_runs_have_distinct_names_and_credit_the_samplers_of_their_trials(project, caplog):
    ids = tune(), tune(sampler="tpe"), tune(sampler="tpe", trials=5)
    first, idle, mixed = map(client().get_run, ids)
    assert [run.info.run_name.split(",")[0] for run in (first, idle, mixed)] == [
        "#1 random",
        "#2 random resumed",
        "#3 random+tpe resumed",
    ]
    assert (idle.data.params["sampler"], idle.data.params["requested_sampler"]) == ("random", "tpe")
    assert (mixed.data.metrics["earlier_trials"], mixed.data.metrics["new_trials"]) == (6, 4)
    assert "6 by random, 4 by tpe" in mixed.data.tags["mlflow.note.content"]
    assert mixed.data.metrics["best_so_far_total_ms"] == mixed.data.metrics["total_tuned_ms"]
    assert "give each its own --db" in caplog.text
    everything = client().search_runs([first.info.experiment_id])
    assert len({run.info.run_name[:20] for run in everything}) == len(everything) == 9


def test_an_expression_gets_a_run_like_any_kernel(project):
    with closing(Connection(Path("kernels.db"), create=True)) as connection:
        run = run_tuner(connection, {DISTANCE: 1}, FlatRunner(), trials=3)
        what = run.store, run.id, list(run.kernel_ids.values()), run.new_trials, MACHINE
        parameters = {"input": "list.txt", "sampler": "costmodel"}
        whole = client().get_run(tracking.track_run(*what, parameters, time.time(), "FINISHED"))
    assert whole.data.metrics["new_trials"] == 3
    names = [run.info.run_name for run in client().search_runs([whole.info.experiment_id])]
    assert any(DISTANCE.label in name for name in names)


@pytest.mark.parametrize(("transfer", "released"), [(shutil.move, True), (shutil.copytree, False)])
def test_runs_and_artifacts_follow_their_folder(project, transfer, released, monkeypatch):
    run_id = tune("db/kernels.db")
    if released:
        with closing(Connection(Path("db/kernels.db"), create=False)) as connection:
            connection.query("UPDATE runs SET mlflow_store = NULL")
    monkeypatch.chdir(project.parent)
    transfer(project, moved := project.with_name("moved 100%"))
    store, newest = choose_store(moved / "db/kernels.db")
    assert (store, newest) == (moved / LOCAL_STORE, run_id)
    assert runs_page(store, newest) == "/#/experiments/1/runs?workflowType=machine_learning"
    assert attach(moved / "db/kernels.db") == run_id
    assert artifacts(moved, run_id) == {"convergence.png", "results.json", "page.html"}
    assert not list(project.rglob("page.html")) and not Path("mlruns").exists()


def test_a_db_that_moved_alone_finds_its_runs_until_the_store_is_gone(project, monkeypatch, caplog):
    run_id = tune()
    monkeypatch.chdir(project.parent)
    db = (project / "kernels.db").rename("alone.db")
    assert attach(db) == run_id
    shutil.rmtree(project)
    assert attach(db) is None and "its MLflow store is gone" in caplog.text
    with pytest.raises(InputError, match="put the folder mlruns beside"):
        choose_store(db)


def test_a_deleted_experiment_gets_a_remedy_and_costs_no_run(project, caplog):
    remedy = "-m mlflow experiments restore --experiment-id 1"
    tune()
    client().delete_experiment("1")
    assert attach("kernels.db") is None and remedy in caplog.text
    caplog.clear()
    runs_page(LOCAL_STORE, None)
    assert remedy in caplog.text
    caplog.clear()
    experiment = client().get_run(tune()).info.experiment_id
    assert client().get_experiment(experiment).name == "autosched-2" and remedy in caplog.text
    assert f"/experiments/{experiment}/runs" in runs_page(LOCAL_STORE, None)


def test_a_time_budget_logs_a_long_lists_heaviest_kernels_and_says_so(project, monkeypatch):
    monkeypatch.setattr(tune_run, "MOST_CHILD_RUNS", 1)
    parent = client().get_run(run_id := tune(time_budget_s=10**9))
    (child,) = client().search_runs(["1"], f"tags.mlflow.parentRunId='{run_id}'")
    assert child.data.params["workload"] == LARGE.line
    assert "results.json lists all 2" in parent.data.tags["mlflow.note.content"]
    (table,) = Path("mlruns").rglob("results.json")
    assert len(json.loads(table.read_text())["data"]) == 2


def test_the_kernels_own_runs_end_with_the_time_budget(project, monkeypatch, caplog):
    monkeypatch.setattr(mlflow_writer, "_LEAST_CHILD_RUNS", 1)
    parent = client().get_run(tune(time_budget_s=40))
    assert parent.info.status == "FINISHED" and len(client().search_runs(["1"])) == 2
    assert "after 1 of 2" in parent.data.tags["autosched.cut_short"] in caplog.text


def test_a_folder_whose_name_is_not_utf8_is_named_as_the_cause():
    with pytest.raises(InputError, match="whose name is not UTF-8"):
        open_client(Path("caf\udce9") / LOCAL_STORE)


def test_a_db_records_no_password(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://me:secret@127.0.0.1/runs?token=secret")
    assert json.loads(describe_store(Path("k.db"))) == {"server": "postgresql://127.0.0.1/runs"}


_SERVER = """
import time
from autosched.system.children import process_group
with process_group(["sh", "-c", "sleep 100 & wait"], {}):
    time.sleep(100)
"""


@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGKILL])
def test_a_server_and_its_children_end_with_the_command(ending):
    with subprocess.Popen([sys.executable, "-c", _SERVER]) as command:
        process = psutil.Process(command.pid)
        wait_for(lambda: len(process.children(recursive=True)) == 3)
        servers = process.children(recursive=True)
        command.send_signal(ending)
    wait_for(lambda: all_gone(servers), seconds=20)
