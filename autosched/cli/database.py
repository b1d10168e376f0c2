"""The commands that look after a kernel DB: `status`, `report`, `show` and `forget`."""

import json
import logging
import sys
import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autosched.cli.options import Db, Debug, Json, parse_shapes, print_json, say
from autosched.errors import InputError

if TYPE_CHECKING:
    from autosched.db.inputs import InputFile

_WATCH_S = 2

_log = logging.getLogger(__name__)

_Input = Annotated[
    Path | None,
    typer.Option(
        "--input",
        help="Only this list or model, with its own counts. `status` lists the inputs.",
        metavar="FILE|NUMBER",
    ),
]
_Shape = Annotated[
    list[str] | None,
    typer.Option(help="The sizes that the --input was tuned with.", metavar="NAME=SIZES"),
]
_Device = Annotated[
    str | None, typer.Option(help="Only on this device. Default: on all.", metavar="NAME")
]
_Threads = Annotated[
    int | None, typer.Option(help="Only with so many threads. Default: with any number.")
]


def _wanted_input(path: Path | None, shape: list[str] | None) -> "InputFile | None":
    from autosched.db.inputs import InputFile

    if shape and not path:
        raise InputError("--shape chooses among the sizes of one model; name it with --input")
    return InputFile(path, parse_shapes(shape or [])) if path else None


def status(
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep it current until tuning ends.")
    ] = False,
    source: _Input = None,
    shape: _Shape = None,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Show each kernel in the DB, with its status, progress and best time, and each input."""
    from autosched.db import runs
    from autosched.db.connection import Connection, db_path
    from autosched.report.status import read_status

    wanted, shown = _wanted_input(source, shape), None
    with closing(Connection(db_path(db), create=False)) as connection:
        while True:
            # Asked first, so that the last table shows the end.
            goes_on = watch and runs.open_tasks(connection)
            found = read_status(connection, wanted)
            if as_json:
                text = json.dumps(found.as_dict(), indent=None if watch else 2)
            else:
                text = found.as_text()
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
    source: _Input = None,
    shape: _Shape = None,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Write one HTML page of what the DB holds, and attach it to the last MLflow run."""
    from autosched.db.connection import db_path
    from autosched.report.comparison_text import comparison_text
    from autosched.report.page import write_report
    from autosched.report.text import escaped

    comparison, run_id = write_report(db_path(db), output, compare, _wanted_input(source, shape))
    if as_json:
        print_json(
            {
                "report": str(output),
                "mlflow_run_id": run_id,
                "comparison": comparison and asdict(comparison),
            }
        )
    else:
        attached = ", and attached it to the last MLflow run" if run_id else ""
        print(f"Wrote {escaped(str(output))}{attached}.")
        if comparison:
            print(f"\n{comparison_text(comparison)}")
    if comparison and comparison.slower:
        raise typer.Exit(1)


def show(
    kernel: Annotated[
        str, typer.Argument(metavar="KERNEL", help="Its name or its line, in quotes.")
    ],
    device: _Device = None,
    threads: _Threads = None,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Show a kernel's schedule, history and code, and the ONNX nodes that it serves."""
    from autosched.db.connection import Connection, db_path
    from autosched.db.store import Store
    from autosched.lookup.kernel_names import find_kernels
    from autosched.report.kernel_details import kernel_details
    from autosched.report.kernel_text import details_text

    with closing(Connection(db_path(db), create=False)) as connection:
        store = Store(connection)
        kernels = find_kernels(store, [kernel], device, threads)
        details = [kernel_details(store, stored) for stored in kernels]
    if as_json:
        print_json({"kernels": list(map(asdict, details))})
    else:
        print("\n\n\n".join(map(details_text, details)))


def forget(
    names: Annotated[
        list[str], typer.Argument(metavar="KERNEL...", help="Each one's name or line, in quotes.")
    ],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    device: _Device = None,
    threads: _Threads = None,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Remove a kernel's records after asking, so that the next tune starts it afresh."""
    from autosched.db.connection import Connection, db_path
    from autosched.db.forget import forget_kernels, records_to_forget
    from autosched.db.store import Store
    from autosched.lookup.kernel_names import find_kernels
    from autosched.report.kernel_text import records_text, variants_warning

    with closing(Connection(db_path(db), create=False)) as connection:
        store = Store(connection)
        kernels = find_kernels(store, names, device, threads)
        if not yes:
            _ask_to_remove(records_text(records_to_forget(store, kernels)))
        removed = forget_kernels(store, kernels)
    if as_json:
        print_json({"forgotten": list(map(asdict, removed))})
    else:
        print(f"Removed:\n{records_text(removed)}")
    if warning := variants_warning(removed):
        _log.warning("%s", warning)


def _ask_to_remove(records: str) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError(
            "there is no terminal to ask in, so nothing was removed. "
            f"Add --yes to remove:\n{records}"
        )
    typer.echo(f"This removes, for good:\n{records}\nGo on? [y/N] ", err=True, nl=False)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        say("Nothing was removed.")
        raise typer.Exit(1)
