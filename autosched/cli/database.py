"""The commands that say what a kernel DB holds: `status` and `report`."""

import sys
import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from autosched.cli.options import (
    Db,
    Debug,
    Json,
    print_json,
)

_WATCH_S = 2


def status(
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep it current until tuning ends.")
    ] = False,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Show each kernel in the DB: its status, progress and best time."""
    import json

    from autosched.db import runs
    from autosched.db.connection import Connection, db_path
    from autosched.db.store import Store
    from autosched.db.summary import summarize
    from autosched.report.status import job_fields, status_text

    shown = None
    with closing(Connection(db_path(db), create=False)) as connection:
        while True:
            # Asked first, so that the last table shows the end.
            goes_on = watch and runs.open_tasks(connection)
            kernels, jobs = summarize(Store(connection)), runs.jobs(connection)
            jobs = [job for job in jobs if job.alive] or jobs[-1:]
            if as_json:
                report = {"kernels": list(map(vars, kernels)), "jobs": list(map(job_fields, jobs))}
                text = json.dumps(report, indent=None if watch else 2)
            else:
                text = status_text(kernels, jobs)
            if text != shown:
                if watch and not as_json:
                    print("\x1b[H\x1b[J" if sys.stdout.isatty() else "", end="")
                print(shown := text, flush=True)
            if not goes_on:
                return
            time.sleep(_WATCH_S)


def report(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The page.", metavar="PATH")
    ] = Path("report.html"),
    compare: Annotated[
        Path | None,
        typer.Option(
            help="Exit with 1 if any kernel got slower than in this DB.", metavar="OLD.db"
        ),
    ] = None,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Write one HTML page of what the DB holds, and attach it to the last MLflow run."""
    from autosched.db.connection import db_path
    from autosched.report.comparison import comparison_lines
    from autosched.report.page import write_report

    comparison, run_id = write_report(db_path(db), output, compare)
    if as_json:
        print_json(
            {
                "report": str(output),
                "mlflow_run_id": run_id,
                "comparison": comparison and asdict(comparison),
            }
        )
    else:
        print(f"Wrote {output}{', and attached it to the last MLflow run' if run_id else ''}.")
        for line in comparison_lines(comparison) if comparison else ():
            print(line)
    if comparison and comparison.slower:
        raise typer.Exit(1)
