"""Declares the commands that look after a kernel DB: `status`, `report`, `show` and `forget`."""

import json
import logging
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autosched.cli.options import Db, Debug, Json, parse_shapes, print_json, say
from autosched.errors import InputError

if TYPE_CHECKING:
    from autosched.db.inputs import InputFile


_CLEAR_SCREEN = "\x1b[H\x1b[J"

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
    return InputFile(path, parse_shapes(shape)) if path else None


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
    from autosched.commands.status import status
    from autosched.db.connection import db_path

    shown = None
    for found in status(db_path(db), _wanted_input(source, shape), watch=watch):
        if as_json:
            text = json.dumps(found.as_dict(), indent=None if watch else 2)
        else:
            text = found.as_text()
        if text != shown:
            if watch and not as_json and sys.stdout.isatty():
                print(_CLEAR_SCREEN, end="")
            print(text, flush=True)
            shown = text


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
    from autosched.commands.report import write_report
    from autosched.db.connection import db_path
    from autosched.report.comparison_text import comparison_text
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
    from autosched.commands.kernels import show
    from autosched.db.connection import db_path
    from autosched.report.kernel_text import details_text

    details = show(kernel, device=device, threads=threads, db=db_path(db))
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
    from autosched.commands.kernels import forget
    from autosched.db.connection import db_path
    from autosched.report.kernel_text import records_text, variants_warning

    confirm = None if yes else lambda records: _ask_to_remove(records_text(records))
    removed = forget(names, device=device, threads=threads, db=db_path(db), confirm=confirm)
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
