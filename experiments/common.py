"""What the experiments share."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from autosched.measure.process import WORKER_ENVIRONMENT
from autosched.workloads.base import Workload

ROOT = Path(__file__).resolve().parents[1]
RESNET50 = ROOT / "resnet50_const_conv_kernels.txt"
AUTOSCHED = [sys.executable, "-m", "autosched"]

# The contenders share this process, so their idle threads must go to sleep as in the worker.
os.environ.update(WORKER_ENVIRONMENT)


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--work", type=Path, default=ROOT / "experiments" / "work")
    return parser


def publish(
    name: str,
    started: float,
    rows: Sequence[Mapping[str, Any]],
    metrics: Mapping[str, float],
    figure: Any = None,
) -> None:
    """Prints the rows as a table, writes the figure to docs/plots, and logs all three to MLflow."""
    from autosched.report.tracking import track_other

    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    plots = [ROOT / "docs" / "plots" / f"{name}.png"] if figure else []
    for path in plots:
        path.parent.mkdir(exist_ok=True)
        figure.savefig(path, dpi=90)
    named = {re.sub(r"[^\w.]+", "_", key): value for key, value in metrics.items()}
    table = {column: [str(row[column]) for row in rows] for column in rows[0]}
    track_other(f"experiment {name}", started, {"command": " ".join(sys.argv)}, named, table, plots)


@dataclass(frozen=True)
class CommandRun:
    result: dict[str, Any]
    wall_s: float
    peak_bytes: int  # Of the command and its children together.


def fresh_folder(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def run_command(folder: Path, *words: object) -> CommandRun:
    """Runs `autosched WORDS --json` in a folder, as a user would."""
    start, peak = time.perf_counter(), 0
    with (folder / "result.json").open("w+") as output:
        command = psutil.Popen([*AUTOSCHED, *map(str, words), "--json"], cwd=folder, stdout=output)
        while command.poll() is None:
            with suppress(psutil.Error):
                family = [command, *command.children(recursive=True)]
                peak = max(peak, sum(process.memory_info().rss for process in family))
            time.sleep(0.5)
        if command.returncode:
            raise subprocess.CalledProcessError(command.returncode, command.args)
        output.seek(0)
        return CommandRun(json.load(output), time.perf_counter() - start, peak)


def tune_alone(workload: Workload, folder: Path, *flags: object) -> CommandRun:
    """From an empty DB, and with no prior, which may know the shape."""
    (fresh_folder(folder) / "list.txt").write_text(workload.line)
    return run_command(folder, "tune", "list.txt", "--prior", "none", *flags)


def tuned_call(
    workload: Workload, tensors: dict[str, np.ndarray], db: Path, threads: int
) -> Callable[[], np.ndarray]:
    """The kernel as a user gets it, with an output that is allocated once, as the peers' is."""
    from autosched import load_kernel
    from autosched.measure.executable import aligned_copy, output_buffer

    kernel = load_kernel(workload.line, tensors["weights"], db=db, threads=threads)
    data = aligned_copy(tensors["data"].ravel()).reshape(tensors["data"].shape)
    out = output_buffer(workload.output_shape).reshape(workload.output_shape)
    np.testing.assert_allclose(kernel(data, out=out), workload.reference(tensors), atol=1e-3)
    return lambda: kernel(data, out=out)
