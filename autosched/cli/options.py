"""Declares the options that several commands share."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from autosched.cli.exits import show_tracebacks
from autosched.devices.precision import Precision, Products
from autosched.workloads.given_shapes import Shapes, read_flag

if TYPE_CHECKING:
    from autosched.lookup.machines import MachineFlags

Db = Annotated[
    Path | None,
    typer.Option(help="The kernel DB. Default: $AUTOSCHED_DB, else ./kernels.db.", metavar="PATH"),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]
Debug = Annotated[
    bool, typer.Option("--debug", help="Show tracebacks.", callback=show_tracebacks, is_eager=True)
]
Input = Annotated[Path, typer.Argument(metavar="INPUT", help="A kernel list, or MODEL.onnx.")]
Target = Annotated[str | None, typer.Option(help="The kind of device.", metavar="cpu|cuda|cuda:N")]
Gpu = Annotated[
    str,
    typer.Option(
        "--device",
        help="A GPU: an alias such as a100, its name, or a description.",
        metavar="NAME|FILE",
    ),
]
Seed = Annotated[int, typer.Option(help="Seeds the search.")]
Threads = Annotated[
    int | None, typer.Option(help="Threads for each kernel. Default: one for each core.")
]
Shape = Annotated[
    list[str] | None,
    typer.Option(
        help="Gives a model's dynamic sizes: batch=1, a range such as length=1..512, or "
        "input=1x3x224x224. May be repeated.",
        metavar="NAME=SIZES",
    ),
]
Device = Annotated[
    str | None,
    typer.Option(
        help="Another machine: a100, avx512, its name in the DB, or a description.",
        metavar="NAME|FILE",
    ),
]
NoWinograd = Annotated[
    bool,
    typer.Option(
        "--no-winograd", help="Forbid Winograd's and Strassen's algorithms, which round more."
    ),
]
Tf32 = Annotated[
    bool, typer.Option("--tf32", help="Allow TF32 tensor cores, which keep 10 bits of each factor.")
]
PrecisionName = Annotated[
    str,
    typer.Option(
        "--precision",
        help="The format of a float32 model's products, where the device is faster in it.",
        metavar="float32|bf16|fp16",
    ),
]
NNFusion = Annotated[
    bool, typer.Option("--nnfusion", help="Search only the schedules that NNFusion can take.")
]
Prior = Annotated[
    str, typer.Option(help="The model that the search starts from.", metavar="auto|none|FILE")
]
TransferFrom = Annotated[
    str, typer.Option(help="Whose records in the DB to learn from.", metavar="auto|none|DEVICE")
]
IncludePredicted = Annotated[
    bool, typer.Option("--include-predicted", help="Also use the schedules from `suggest`.")
]
Tasks = Annotated[
    list[str] | None,
    typer.Option(
        "--task",
        help="What a custom task and its arguments are, as in 'mm_*=dense(M,K,N)'. "
        "May be repeated.",
        metavar="NAME=OP(ARGS)",
    ),
]
Cluster = Annotated[
    str | None, typer.Option(help="Measure on this Dask scheduler's workers.", metavar="ADDRESS")
]
TlsCaFile = Annotated[
    Path | None, typer.Option(help="The cluster's CA certificate.", metavar="FILE")
]
TlsCert = Annotated[Path | None, typer.Option(help="This side's certificate.", metavar="FILE")]
TlsKey = Annotated[Path | None, typer.Option(help="Its private key.", metavar="FILE")]


def parse_shapes(flags: Sequence[str] | None) -> Shapes:
    """Reads flags such as `--shape length=1..512` and `--shape input=1x3x224x224`."""
    return dict(map(read_flag, flags or ()))


def machine_flags(
    *,
    target: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    no_winograd: bool = False,
    tf32: bool = False,
    precision: str = Products.FLOAT32,
) -> "MachineFlags":
    from autosched.lookup.machines import MachineFlags

    allowed = Precision(winograd=not no_winograd, tf32=tf32, products=Products.named(precision))
    return MachineFlags(target=target, device=device, threads=threads, precision=allowed)


def say(message: str) -> None:
    typer.echo(message, err=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
