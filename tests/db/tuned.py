"""Fills a DB as `tune` does, with the test double as its runner, and runs commands in-process."""

import json
from pathlib import Path

from typer.testing import CliRunner

from autosched.cli.main import app
from autosched.commands.inputs import read_input
from tests.support import MACHINE, FakeRunner, run_tuner


def tune_list(connection, name, counts, machine=MACHINE):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{workload.line}\n" * count for workload, count in counts.items()))
    tune_input(connection, read_input(path, {}, machine), machine)


def tune_input(connection, given, machine=MACHINE):
    given.remember(connection, machine)
    counts = {kernel.workload: kernel.count for kernel in given.listed}
    run_tuner(connection, counts, FakeRunner(machine), trials=2, sampler="random")


def command(*arguments):
    """Runs a command, and raises the errors that `main` would turn into a line and a status."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def as_json(*arguments):
    return json.loads(command(*arguments, "--json").stdout)
