"""The commands that take a whole model: `compile`, `profile` and `extract`."""

import os
import shlex
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from autosched.cli.options import (
    Db,
    Debug,
    Device,
    IncludePredicted,
    Json,
    NoWinograd,
    Shape,
    Target,
    Tf32,
    Threads,
    machine_flags,
    parse_shapes,
    print_json,
    say,
)

Model = Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="An ONNX model.")]


def compile_command(
    model: Model,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The library. Default: MODEL.so", metavar="PATH"),
    ] = None,
    target: Target = None,
    device: Device = None,
    threads: Threads = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail unless every tunable kernel is tuned.")
    ] = False,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Neither check the outputs nor time the model.")
    ] = False,
    inputs: Annotated[
        Path | None,
        typer.Option(
            "--inputs",
            help="Real inputs for the check, by name. The first axis counts samples.",
            metavar="SAMPLES.npz",
        ),
    ] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="First wait for any tune that is running.")
    ] = False,
    include_predicted: IncludePredicted = False,
    no_winograd: NoWinograd = False,
    tf32: Tf32 = False,
    shape: Shape = None,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Compile a model with the tuned kernels, check it, and say what was applied."""
    from autosched.compile.coverage import NotTunedError
    from autosched.compile.model import compile_onnx
    from autosched.compile.running_tune import wait_for_tunes
    from autosched.db.connection import db_path
    from autosched.lookup.machines import resolve_target
    from autosched.report.coverage import compile_summary, print_coverage
    from autosched.report.tables import plain_console
    from autosched.report.tracking import track_compile
    from autosched.system.spinning import TVM_SPIN

    started, path, console = time.time(), db_path(db), plain_console()
    os.environ.update(TVM_SPIN)
    flags = machine_flags(
        target=target, device=device, threads=threads, no_winograd=no_winograd, tf32=tf32
    )
    resolved = resolve_target(flags, path, say)
    machine = resolved.machine
    if wait:
        wait_for_tunes(path, machine, say)
    output = output or Path(model.name).with_suffix(".so")
    typer.echo(f"Compiling {model} for {machine}", err=True)
    place = resolved.flags
    words = [
        "autosched",
        "tune",
        model,
        *place,
        "--db",
        path,
        *machine.precision.flags,
    ]
    words += [word for flag in shape or [] for word in ("--shape", flag)]
    try:
        result = compile_onnx(
            model,
            output,
            resolved,
            path,
            parse_shapes(shape or []),
            strict=strict,
            check=not no_check,
            inputs=inputs,
            predicted=include_predicted,
            tune_command=shlex.join(map(str, words)),
        )
    except NotTunedError as error:
        if as_json:
            print_json({"kernels": [asdict(kernel) for kernel in error.kernels], "checked": False})
        else:
            print_coverage(error.kernels, console)
        raise
    parameters = {"input": model.name, "output": str(output), "db": str(path), "kept": result.kept}
    run_id = track_compile(result, parameters, started) if result.times else None
    if as_json:
        derived = {
            "checked": result.checked,
            "generic_ms": result.generic_ms,
            "generic_share": result.generic_share,
            "mlflow_run_id": run_id,
        }
        print_json(asdict(result) | derived)
        console = plain_console(stderr=True)
    else:
        print_coverage(result.kernels, console)
    for sentence in compile_summary(result):
        console.print(sentence, soft_wrap=True)


def profile(
    model: Model,
    target: Target = None,
    threads: Threads = None,
    no_winograd: NoWinograd = False,
    tf32: Tf32 = False,
    shape: Shape = None,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Time each kernel inside a model, beside its tuned time and its roofline limit."""
    from autosched.compile.profile import profile_onnx
    from autosched.db.connection import db_path
    from autosched.lookup.machines import resolve_target
    from autosched.report.profile import print_profile
    from autosched.report.tables import plain_console

    flags = machine_flags(target=target, threads=threads, no_winograd=no_winograd, tf32=tf32)
    resolved = resolve_target(flags, db_path(db), say)
    say(f"Profiling {model} on {resolved.machine}")
    result = profile_onnx(model, resolved, db_path(db), parse_shapes(shape or []))
    if as_json:
        print_json(asdict(result))
    else:
        print_profile(result, plain_console())


def extract(
    model: Model,
    target: Target = None,
    device: Device = None,
    shape: Shape = None,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Print a model's kernel list, with a line for each time that a kernel runs."""
    from autosched.db.connection import db_path
    from autosched.graph.extract import extract_kernels
    from autosched.lookup.machines import resolve_target

    machine = resolve_target(machine_flags(target=target, device=device), db_path(db), say).machine
    kernels = extract_kernels(model, parse_shapes(shape or []), machine)
    if as_json:
        print_json({"kernels": [{"workload": k.workload.line, "count": k.count} for k in kernels]})
    else:
        print("".join(f"{kernel.workload.line}\n" * kernel.count for kernel in kernels), end="")
