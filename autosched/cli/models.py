"""Declares the commands that take a whole model: `compile`, `profile`, `extract`, `quantize`."""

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
    PrecisionName,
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
    bundle: Annotated[
        Path | None,
        typer.Option(
            "--bundle",
            help="Write a folder with all that a C program needs, the library included.",
            metavar="DIR",
        ),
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
    precision: PrecisionName = "float32",
    shape: Shape = None,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Compile a model with the tuned kernels, check it, and say what was applied."""
    from autosched.commands.compile import compile_model
    from autosched.compile.coverage import NotTunedError
    from autosched.report.coverage import compile_summary, print_coverage
    from autosched.report.tables import plain_console

    console = plain_console()
    try:
        result = compile_model(
            model,
            output,
            db=db,
            target=target,
            device=device,
            threads=threads,
            shapes=parse_shapes(shape),
            strict=strict,
            check=not no_check,
            inputs=inputs,
            bundle=bundle,
            wait=wait,
            include_predicted=include_predicted,
            winograd=not no_winograd,
            tf32=tf32,
            precision=precision,
            progress=True,
        )
    except NotTunedError as error:
        if as_json:
            print_json({"kernels": [asdict(kernel) for kernel in error.kernels], "checked": False})
        else:
            print_coverage(error.kernels, console)
        raise
    if as_json:
        print_json(result.as_dict())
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
    precision: PrecisionName = "float32",
    shape: Shape = None,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Time each kernel inside a model, beside its tuned time and its roofline limit."""
    from autosched.commands.models import profile_model
    from autosched.db.connection import db_path
    from autosched.report.profile import print_profile
    from autosched.report.tables import plain_console

    flags = machine_flags(
        target=target, threads=threads, no_winograd=no_winograd, tf32=tf32, precision=precision
    )
    machine, result = profile_model(
        model, shapes=parse_shapes(shape), flags=flags, db=db_path(db), say=say
    )
    if as_json:
        print_json(asdict(result))
    else:
        print_profile(result, machine, plain_console())


def extract(
    model: Model,
    target: Target = None,
    device: Device = None,
    precision: PrecisionName = "float32",
    shape: Shape = None,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Print a model's kernel list, with a line for each time that a kernel runs."""
    from autosched.commands.models import extract_model
    from autosched.db.connection import db_path

    flags = machine_flags(target=target, device=device, precision=precision)
    kernels = extract_model(model, shapes=parse_shapes(shape), flags=flags, db=db_path(db), say=say)
    if as_json:
        print_json({"kernels": [{"workload": k.workload.line, "count": k.count} for k in kernels]})
    else:
        print("".join(f"{kernel.workload.line}\n" * kernel.count for kernel in kernels), end="")


def quantize(
    model: Model,
    inputs: Annotated[
        Path,
        typer.Option(
            "--inputs",
            help="Typical inputs, by name. The first axis counts samples.",
            metavar="SAMPLES.npz",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Default: MODEL_int8.onnx", metavar="OUT.onnx"),
    ] = None,
    method: Annotated[
        str,
        typer.Option(
            help="Whether the samples fix each range. Default: dynamic for a model with attention.",
            metavar="auto|static|dynamic",
        ),
    ] = "auto",
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Write a float model in INT8, and say how far that moves its outputs."""
    from autosched.commands.quantize import quantize_model
    from autosched.report.text import counted

    result = quantize_model(model, inputs, output, method)
    if as_json:
        print_json(asdict(result))
        return
    agreement = result.top1_agreement
    top1 = "" if agreement is None else f", and its top-1 agreement is {agreement:.1%}"
    print(
        f"Wrote {result.output}, with {result.method} quantization. On "
        f"{counted(result.samples, 'sample')}, its error from the float model is "
        f"{result.error:.1e}{top1}."
    )
