"""What `status` prints. It is plain text, since a rich table of many rows takes a second."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from autosched.db.runs import Run
from autosched.db.summary import KernelResult
from autosched.devices.machine import with_threads

_HEADINGS = "op", "name", "status", "best step", "budget", "best ms"
_TEXT_COLUMNS = 3


def status_text(kernels: Sequence[KernelResult], jobs: Sequence[Run]) -> str:
    parts = []
    for (device, threads), group in groupby(kernels, key=lambda k: (k.device, k.threads)):
        rows = [_HEADINGS, *map(_row, group)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        form = "  ".join(
            f"{{:{'<' if n < _TEXT_COLUMNS else '>'}{width}}}" for n, width in enumerate(widths)
        )
        parts.append(
            "\n".join([with_threads(device, threads), *(form.format(*row) for row in rows)])
        )
    for job in jobs:
        state = f"is running, with process id {job.pid}" if job.alive else "has ended"
        parts.append(f"A background job {state}. Its log: {job.settings['log']}")
    return "\n\n".join(parts) or "The kernel DB holds no kernels yet."


def _row(kernel: KernelResult) -> tuple[str, ...]:
    step = f"{kernel.best_trial or '-'}/{kernel.trials}"
    return (
        kernel.op,
        kernel.name,
        kernel.status,
        step,
        str(kernel.budget or "-"),
        milliseconds(kernel.best_ms),
    )


def job_fields(job: Run) -> dict[str, Any]:
    return {"pid": job.pid, "running": job.alive, "log": job.settings["log"]}


def milliseconds(time: float | None) -> str:
    return "-" if time is None else f"{time:.3f}" if time >= 0.1 else f"{time:.4f}"
