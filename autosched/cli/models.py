"""The commands that take a whole model: `compile` and `extract`."""

import os
import shlex
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from autosched.cli.options import Db, Debug, Json, Shape, Target, Threads, parse_shapes, print_json

Model = Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="An ONNX model.")]
Device = Annotated[
    str | None,
    typer.Option(
        help="Another machine: its name in the DB, a vector unit such as avx512, or a description.",
        metavar="NAME|FILE",
    ),
]


def compile_command(
    model: Model,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The library. Default: MODEL.so", metavar="PATH"),
    ] = None,
    target: Target = "cpu",
    device: Device = None,
    threads: Threads = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail unless every tunable kernel is tuned.")
    ] = False,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Neither check the outputs nor time the model.")
    ] = False,
    shape: Shape = None,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Compile a model with the tuned kernels, check it, and say what was applied."""
    from autosched.api import expect_cpu
    from autosched.compile.coverage import NotTunedError
    from autosched.compile.machine import machine_to_build_for
    from autosched.compile.model import compile_model
    from autosched.db.connection import db_path
    from autosched.measure.timing import TVM_SPIN
    from autosched.report.coverage import compile_summary, print_coverage
    from autosched.report.tables import plain_console
    from autosched.report.tracking import track_compile

    started, path, console = time.time(), db_path(db), plain_console()
    os.environ.update(TVM_SPIN)
    expect_cpu(target)
    machine, is_here = machine_to_build_for(device, threads, path)
    output = output or Path(model.name).with_suffix(".so")
    typer.echo(f"Compiling {model} for {machine}", err=True)
    words = ["autosched", "tune", model, "--threads", machine.threads, "--db", path]
    words += [word for flag in shape or [] for word in ("--shape", flag)]
    try:
        result = compile_model(
            model,
            output,
            machine,
            path,
            parse_shapes(shape or []),
            strict=strict,
            check=is_here and not no_check,
            tune_command=shlex.join(map(str, words)),
        )
    except NotTunedError as error:
        if as_json:
            print_json({"kernels": [asdict(kernel) for kernel in error.kernels]})
        else:
            print_coverage(error.kernels, console)
        raise
    parameters = {"input": model.name, "output": str(output), "db": str(path), "kept": result.kept}
    run_id = track_compile(result, parameters, started) if result.times else None
    if as_json:
        environment = {"TVM_NUM_THREADS": str(result.threads)}
        print_json(asdict(result) | {"environment": environment, "mlflow_run_id": run_id})
        console = plain_console(stderr=True)
    else:
        print_coverage(result.kernels, console)
    for sentence in compile_summary(result):
        console.print(sentence, soft_wrap=True)


def extract(
    model: Model,
    device: Device = None,
    shape: Shape = None,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Print a model's kernel list, with a line for each time that a kernel runs."""
    from autosched.compile.machine import machine_to_build_for
    from autosched.db.connection import db_path
    from autosched.graph.extract import extract_kernels

    machine, _ = machine_to_build_for(device, 1, db_path(db))
    kernels = extract_kernels(model, parse_shapes(shape or []), machine)
    if as_json:
        print_json({"kernels": [{"workload": k.workload.line, "count": k.count} for k in kernels]})
    else:
        print("".join(f"{kernel.workload.line}\n" * kernel.count for kernel in kernels), end="")
