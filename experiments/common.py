"""Holds what the experiments share: their options, runs of the command, and publishing."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from autosched.measure.timing import Timer, interleave, steady_times
from autosched.workloads.base import Workload
from experiments import raw
from experiments.raw import ROOT

RESNET50 = ROOT / "resnet50_const_conv_kernels.txt"
AUTOSCHED = [sys.executable, "-m", "autosched"]
BUSY = "The machine is busy, so nothing was saved. Stop other work, and run this again."

_ATTEMPTS = 3


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--work", type=Path, default=ROOT / "experiments" / "work")
    return parser


def publish(
    name: str, started: float, result: Mapping[str, Any], metrics: Mapping[str, float]
) -> None:
    """Saves a raw result, prints its table, and logs both to MLflow with any chart."""
    from autosched.report.tracking import track_other
    from experiments.figures import charts, tables

    files = [raw.save(name, result)]
    rows = tables.rows_of(name)
    print(tables.markdown(rows), flush=True)
    if name in charts.CHARTS:
        files.append(charts.draw(name))
    named = {re.sub(r"[^\w.]+", "_", key): value for key, value in metrics.items()}
    table = {column: [row[column] for row in rows] for column in rows[0]}
    track_other(f"experiment {name}", started, {"command": " ".join(sys.argv)}, named, table, files)


def quiet_times(timers: Mapping[str, Timer], seconds: float) -> dict[str, float]:
    """Returns each contender's milliseconds, from rounds that no other work disturbed."""
    for _ in range(_ATTEMPTS):
        rounds = interleave(timers, seconds)
        if not rounds.busy:
            return steady_times(rounds)
    sys.exit(BUSY)


@dataclass(frozen=True)
class CommandRun:
    result: dict[str, Any]
    wall_s: float
    peak_bytes: int  # It counts the command and its children together.


def fresh_folder(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def run_command(folder: Path, *words: object) -> CommandRun:
    """Runs `autosched WORDS --json` in a folder, as a user would."""
    start = time.perf_counter()
    peak = 0
    with (folder / "result.json").open("w+") as output:
        command = psutil.Popen([*AUTOSCHED, *map(str, words), "--json"], cwd=folder, stdout=output)
        while command.poll() is None:
            with suppress(psutil.Error):
                family = [command, *command.children(recursive=True)]
                peak = max(peak, sum(process.memory_info().rss for process in family))
            with suppress(psutil.TimeoutExpired):
                command.wait(timeout=0.5)
        if command.returncode:
            raise subprocess.CalledProcessError(command.returncode, command.args)
        output.seek(0)
        return CommandRun(json.load(output), time.perf_counter() - start, peak)


def tune_alone(workload: Workload, folder: Path, *flags: object) -> CommandRun:
    """Tunes one workload from an empty DB, and with no prior, which may know the shape."""
    (fresh_folder(folder) / "list.txt").write_text(workload.line)
    return run_command(folder, "tune", "list.txt", "--prior", "none", *flags)
