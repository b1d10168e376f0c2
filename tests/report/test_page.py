import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

from mlflow import MlflowClient

from autosched.commands.report import write_report
from autosched.db import runs
from autosched.devices.limits import Limits
from autosched.measure.records import Outcome
from autosched.report.mlflow_store import sqlite_uri
from tests.db.tuned import command, tune_list
from tests.formats.logs import ansor, autotvm
from tests.formats.test_import import imported
from tests.report.test_report import track
from tests.support import LARGE, MACHINE, POINTWISE, SMALL, FakeRunner, autosched, run_tuner

NAME = "<script>alert(\"x\")</script> $\\frac & 'y'"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_keeps_names_as_text_and_is_attached(connection):
    machine = replace(MACHINE, device=replace(MACHINE.device, name=NAME))
    runner = FakeRunner(machine, lambda _, s: Outcome.CRASH if len(runner.measured) == 5 else None)
    run = run_tuner(connection, {LARGE: 2, SMALL: 1}, runner, trials=12)
    run.store.add_limits(machine, Limits(100, 10, 30))
    runs.set_mlflow_run(connection, run.id, run_id := track(run))
    imported(connection, autotvm(), ansor(), autotvm(seconds=1e9, error=7))
    assert json.loads(autosched("report", "--json").stdout)["mlflow_run_id"] == run_id
    page = Page("report.html")
    assert "script" not in dict(page.tags)
    assert all(
        words in page.text
        for words in (NAME, LARGE.name, "crash", "planted", "timeout", "imported")
    )
    links = [a[key] for _, a in page.tags for key in ("src", "href") if key in a]
    assert len(links) == 1 + 4 + 2 and all(link.startswith("data:") for link in links)
    artifacts = MlflowClient(sqlite_uri(Path("mlruns/mlflow.db"))).list_artifacts(run_id)
    assert "report.html" in {artifact.path for artifact in artifacts}


def test_an_empty_db_has_a_page(connection):
    write_report(connection.path, Path("a.html"), None)
    assert "no tuned or imported kernels" in Page("a.html").text


def test_each_input_has_its_own_total_and_one_can_be_selected(connection):
    tune_list(connection, "<a>.txt", {SMALL: 3, LARGE: 1})
    tune_list(connection, "b.txt", {POINTWISE: 1})
    tune_list(connection, "b.txt", {SMALL: 7})
    connection.query("UPDATE verdicts SET tuned_ms = 1, busy = kernel_id = 2")
    command("report")
    text = Page("report.html").text
    assert re.findall(r"take ([\d.]+) ms", text) == ["4.000", "7.000"]
    assert "<a>.txt" in text and "busy during the finals of 1 of 2" in text
    assert POINTWISE.name in text.partition("Other kernels")[2]
    command("forget", LARGE.name, "--yes")
    command("report", "--input", "<a>.txt")
    text = Page("report.html").text
    assert "Only 1 of its 2 distinct kernels have a time" in text and "b.txt" not in text
