"""Gathers and writes what `status` prints."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from autosched.db import runs
from autosched.db.connection import Connection
from autosched.db.inputs import InputFile
from autosched.db.store import Store
from autosched.db.summary import KernelResult
from autosched.devices.machine import with_threads
from autosched.report.by_input import InputResults, results_by_input, select_input
from autosched.report.caveats import caveat_sentences, caveats
from autosched.report.text import date, escaped, milliseconds, table

_KERNEL_COLUMNS = "op", "name", "status", ">best step", ">budget", ">best ms", "timed", "cache"
INPUT_COLUMNS = ">input", "name", "machine", ">kernels", ">total ms", "first used", "last used"


@dataclass(frozen=True)
class DbStatus:
    kernels: list[KernelResult]
    inputs: list[InputResults]
    jobs: list[runs.Run]
    of_one_input: bool

    def as_dict(self) -> dict[str, Any]:
        return {
            "kernels": list(map(vars, self.kernels)),
            "jobs": list(map(job_fields, self.jobs)),
            "inputs": list(map(_input_fields, self.inputs)),
        }

    def as_text(self) -> str:
        return status_text(self.kernels, self.jobs, self.inputs, counts=self.of_one_input)


def read_status(connection: Connection, wanted: InputFile | None = None) -> DbStatus:
    """Returns where every kernel stands, or those of one input."""
    selected = select_input(connection, wanted) if wanted else []
    machines = results_by_input(Store(connection), selected)
    jobs = runs.jobs(connection)
    return DbStatus(
        kernels=[kernel for results in machines for kernel in results.kernels],
        inputs=[found for results in machines for found in results.inputs],
        jobs=[job for job in jobs if job.alive] or jobs[-1:],
        of_one_input=bool(selected),
    )


def status_text(
    kernels: Sequence[KernelResult],
    jobs: Sequence[runs.Run],
    inputs: Sequence[InputResults] = (),
    *,
    counts: bool = False,
) -> str:
    parts = []
    for machine, group in groupby(kernels, key=lambda k: with_threads(k.device, k.threads)):
        parts.append(f"{escaped(machine)}\n{_kernel_table(list(group), counts)}")
    if not kernels:
        parts.append(f"The kernel DB holds no kernels{' of this input' if counts else ''} yet.")
    if inputs:
        parts.append(table(INPUT_COLUMNS, [input_cells(found) for found in inputs]))
    for job in jobs:
        state = f"is running, with process id {job.pid}" if job.alive else "has ended"
        parts.append(f"A background job {state}. Its log: {escaped(job.settings['log'])}")
    return "\n\n".join(parts)


def _kernel_table(kernels: Sequence[KernelResult], counts: bool) -> str:
    """Returns the table. It has counts only for one input, since each input has its own."""
    columns = [*_KERNEL_COLUMNS, *([">count"] if counts else []), "notes"]
    rows = [
        [
            kernel.op,
            kernel.name,
            kernel.status,
            f"{kernel.best_trial or '-'}/{kernel.trials}",
            str(kernel.budget or "-"),
            milliseconds(kernel.best_ms),
            date(kernel.timed),
            kernel.cache_mode or "-",
            *([str(kernel.count)] if counts else []),
            ", ".join(caveats(kernel)),
        ]
        for kernel in kernels
    ]
    return "\n".join([table(columns, rows), *map(escaped, caveat_sentences(kernels))])


def input_cells(found: InputResults) -> list[str]:
    """Returns the input's row, under INPUT_COLUMNS."""
    stored = found.input
    return [
        str(stored.id),
        stored.title,
        str(stored.machine),
        str(len(stored.counts)),
        f"{found.untimed} untimed" if found.untimed else milliseconds(found.total_ms),
        date(stored.first_used),
        date(stored.last_used),
    ]


def _input_fields(found: InputResults) -> dict[str, Any]:
    stored = found.input
    return {
        "id": stored.id,
        "name": stored.name,
        "path": stored.path or None,
        "shapes": stored.shapes,
        "device": stored.machine.device.name,
        "threads": stored.machine.threads,
        "superseded": stored.superseded,
        "first_used": stored.first_used,
        "last_used": stored.last_used,
        "total_ms": found.total_ms,
        "untimed": found.untimed,
        "counts": stored.counts,
    }


def job_fields(job: runs.Run) -> dict[str, Any]:
    return {"pid": job.pid, "running": job.alive, "log": job.settings["log"]}
