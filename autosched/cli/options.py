"""The options that several commands share."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from autosched.cli.exits import show_tracebacks
from autosched.errors import InputError

Db = Annotated[
    Path | None,
    typer.Option(help="The kernel DB. Default: $AUTOSCHED_DB, else ./kernels.db.", metavar="PATH"),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]
Debug = Annotated[
    bool, typer.Option("--debug", help="Show tracebacks.", callback=show_tracebacks, is_eager=True)
]
Target = Annotated[str, typer.Option(help="The kind of device.", metavar="cpu")]
Threads = Annotated[
    int | None, typer.Option(help="Threads for each kernel. Default: one for each core.")
]
Shape = Annotated[
    list[str] | None,
    typer.Option(
        help="Fixes a model's dynamic sizes: batch=1, or input=1x3x224x224. May be repeated.",
        metavar="NAME=SIZES",
    ),
]


def parse_shapes(flags: Sequence[str]) -> dict[str, int | tuple[int, ...]]:
    """From `--shape batch=1` and `--shape input=1x3x224x224`."""
    shapes: dict[str, int | tuple[int, ...]] = {}
    for flag in flags:
        name, _, text = flag.rpartition("=")
        sizes = re.split(r"\s*[x,]\s*", text.strip("[]() ").lower())
        if not name or not all(re.fullmatch(r"[1-9][0-9]{0,11}", size) for size in sizes):
            raise InputError(
                f"cannot read --shape {flag!r}; write DIMENSION=SIZE, as in batch=1, "
                "or INPUT=SIZES, as in input=1x3x224x224"
            )
        shapes[name.strip()] = tuple(map(int, sizes)) if len(sizes) > 1 else int(sizes[0])
    return shapes


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
