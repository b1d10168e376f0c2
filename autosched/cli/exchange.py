"""Declares the commands that trade files with other tools: `import`, `export` and `batch`."""

import logging
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from autosched.cli.options import (
    Db,
    Debug,
    Gpu,
    IncludePredicted,
    Input,
    Json,
    NNFusion,
    NoWinograd,
    PrecisionName,
    Prior,
    Seed,
    Shape,
    Target,
    Tasks,
    Tf32,
    Threads,
    TransferFrom,
    machine_flags,
    parse_shapes,
    print_json,
    say,
)

_log = logging.getLogger(__name__)


def import_command(
    logs: Annotated[
        list[Path], typer.Argument(metavar="LOG...", help="Files, plain or gzipped, or folders.")
    ],
    device: Annotated[
        str | None,
        typer.Option(
            help="What TVM's logs were measured on, as in v100. For a CPU's, this one by default.",
            metavar="NAME|FILE",
        ),
    ] = None,
    task: Tasks = None,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Import AutoTVM, Ansor and MetaSchedule logs, a batch's results, or another kernel DB."""
    from autosched.commands.import_records import expect_records, import_records
    from autosched.db.connection import db_path
    from autosched.report.exchange import import_summary

    report = import_records(logs, device=device, tasks=task or [], db=db_path(db), say=say)
    fields = vars(report) | {
        "workloads": len(report.workloads),
        "devices": sorted({name for name, _ in report.workloads}),
    }
    if as_json:
        print_json(fields)
    else:
        print("\n".join(import_summary(fields)))
    expect_records(report, logs)


def export(
    format_: Annotated[
        str,
        typer.Option(
            "--format",
            help="nnfusion, nnfusion-osdi20, nnfusion-json, cuda, metaschedule or optuna.",
            metavar="FORMAT",
        ),
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="A file; for cuda and metaschedule, a folder.", metavar="PATH"
        ),
    ],
    device: Annotated[
        str | None,
        typer.Option(
            help="Whose records, as in a100. For metaschedule and optuna, this CPU by default.",
            metavar="NAME|FILE",
        ),
    ] = None,
    target: Target = None,
    threads: Threads = None,
    include_unverified: Annotated[
        bool,
        typer.Option("--include-unverified", help="Also kernels never compared with the library."),
    ] = False,
    only: Annotated[
        Path | None,
        typer.Option(
            "--list",
            help="A kernel list, or MODEL.onnx. Default: all of the device's.",
            metavar="FILE",
        ),
    ] = None,
    add_form: Annotated[
        str, typer.Option(help="What NNFusion's fused Add_Relu kernels add.", metavar="bias|tensor")
    ] = "bias",
    assume_untransposed: Annotated[
        bool,
        typer.Option(
            "--assume-untransposed",
            help="Vouch that the model has no transposed product, and so also export the Dots "
            "that NNFusion would take one for.",
        ),
    ] = False,
    shape: Shape = None,
    include_predicted: IncludePredicted = False,
    no_winograd: NoWinograd = False,
    tf32: Tf32 = False,
    precision: PrecisionName = "float32",
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Export tuned kernels for NNFusion, for stock TVM or as CUDA files, or trials for Optuna."""
    from autosched.commands.export import export_kernels, export_metaschedule, export_studies
    from autosched.db.connection import db_path
    from autosched.formats.exports.settings import METASCHEDULE, OPTUNA, ExportSettings
    from autosched.report.exchange import print_database, print_export
    from autosched.report.tables import plain_console

    flags = machine_flags(
        target=target,
        device=device,
        threads=threads,
        no_winograd=no_winograd,
        tf32=tf32,
        precision=precision,
    )
    chosen: dict[str, Any] = {
        "source": only,
        "shapes": parse_shapes(shape),
        "flags": flags,
        "db": db_path(db),
        "say": say,
    }
    if format_ == OPTUNA:
        studies = export_studies(output, **chosen)
        if as_json:
            print_json({"output": str(output), "studies": studies})
        else:
            storage = shlex.quote(f"sqlite:///{output}")
            print(f"Wrote {len(studies)} studies. To see them, run: optuna-dashboard {storage}")
        return
    if format_ == METASCHEDULE:
        database = export_metaschedule(output, **chosen)
        if as_json:
            print_json(asdict(database))
        else:
            print_database(database, plain_console())
        if not database.entries:
            _log.warning("no kernel was exported, and nothing was written")
        return
    settings = ExportSettings(format_, output, include_unverified, add_form, assume_untransposed)
    result = export_kernels(settings, include_predicted=include_predicted, **chosen)
    if as_json:
        print_json(asdict(result))
        for sentence in result.notes:
            say(sentence)
    else:
        print_export(result, plain_console())
    if not result.entries:
        _log.warning("%s", " ".join(["no kernel was exported.", *result.hints]))


def batch(
    source: Input,
    device: Gpu,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder.", metavar="DIR")],
    target: Target = None,
    trials: Annotated[
        int, typer.Option(min=1, max=10_000, help="New candidates for each kernel.")
    ] = 32,
    prior: Prior = "auto",
    transfer_from: TransferFrom = "auto",
    seed: Seed = 0,
    no_winograd: NoWinograd = False,
    tf32: Tf32 = False,
    precision: PrecisionName = "float32",
    nnfusion: NNFusion = False,
    shape: Shape = None,
    db: Db = None,
    debug: Debug = False,
) -> None:
    """Write built candidates to a folder, to time on a GPU machine that has no TVM."""
    from autosched.commands.batch import write_batch
    from autosched.db.connection import db_path
    from autosched.search.settings import Settings

    written = write_batch(
        source,
        output,
        shapes=parse_shapes(shape),
        flags=machine_flags(
            target=target, device=device, no_winograd=no_winograd, tf32=tf32, precision=precision
        ),
        db=db_path(db),
        settings=Settings(trials, seed=seed, nnfusion=nnfusion),
        prior=prior,
        transfer_from=transfer_from,
        say=say,
    )
    print(
        f"Wrote {written.candidates} candidates. Copy {output} to the GPU machine, and run there:"
    )
    print(f"  {written.command}")
