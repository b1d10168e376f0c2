"""The commands that trade files with other tools and machines: `import`, `export` and `batch`."""

import logging
from contextlib import closing
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
    Prior,
    Seed,
    Shape,
    Tasks,
    Tf32,
    TransferFrom,
    machine_flags,
    parse_shapes,
    print_json,
    say,
)
from autosched.errors import AutoschedError, InputError

if TYPE_CHECKING:
    from autosched.devices.machine import Machine

_log = logging.getLogger(__name__)


def import_command(
    logs: Annotated[
        list[Path], typer.Argument(metavar="LOG...", help="Files, plain or gzipped, or folders.")
    ],
    device: Annotated[
        str | None,
        typer.Option(
            help="The GPU that TVM's logs were measured on, as in v100.", metavar="NAME|FILE"
        ),
    ] = None,
    task: Tasks = None,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Import AutoTVM, Ansor and MetaSchedule logs, a batch's results, or another kernel DB."""
    from autosched.backends.registry import CUDA
    from autosched.db.connection import Connection, db_path
    from autosched.formats.logs.custom_tasks import parse_custom_task
    from autosched.formats.logs.files import find_logs
    from autosched.formats.logs.importer import Importer
    from autosched.lookup.machines import resolve_target
    from autosched.report.exchange import import_summary

    path, custom = db_path(db), tuple(map(parse_custom_task, task or []))

    @cache
    def logged_on() -> "Machine":
        if device is None:
            raise InputError("TVM's logs rarely name their GPU; pass it, as in --device v100")
        return resolve_target(machine_flags(device=device), path, say, only=CUDA).machine

    files, others = find_logs(logs)
    if others:
        _log.warning(
            "left out %d files that do not look like logs, such as %s", len(others), others[0]
        )
    if device:
        logged_on()
    with (
        closing(Connection(path, create=True)) as connection,
        closing(Importer(connection, logged_on, custom)) as importer,
    ):
        for file in logs:
            if file.samefile(path):
                raise InputError(f"{file} is the DB that is imported into; name another with --db")
        importer.read(*(file for file in files if not file.samefile(path)))
    found = importer.report
    report = vars(found) | {
        "workloads": len(found.workloads),
        "devices": sorted({name for name, _ in found.workloads}),
    }
    if as_json:
        print_json(report)
    else:
        print("\n".join(import_summary(report)))
    if not found.imported + found.duplicates + found.merged_files:
        fix = "; ".join(found.fixes) or "give GPU logs of convolutions or matrix products"
        raise InputError(f"{', '.join(map(str, logs))}: no record could be imported; {fix}")
    for fix in found.fixes:
        _log.warning("some records were skipped; %s", fix)


def export(
    format_: Annotated[
        str,
        typer.Option(
            "--format", help="What to write.", metavar="nnfusion|nnfusion-osdi20|nnfusion-json|cuda"
        ),
    ],
    device: Gpu,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A file; for cuda, a folder.", metavar="PATH")
    ],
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
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Export the kernels that beat the library, for NNFusion or as CUDA files."""
    from autosched.backends.registry import CUDA
    from autosched.commands.inputs import read_export_input
    from autosched.db.connection import Connection, db_path
    from autosched.db.store import Store
    from autosched.formats.exports.export import export
    from autosched.formats.exports.settings import ExportSettings
    from autosched.lookup.choose import Lookup
    from autosched.lookup.machines import resolve_target
    from autosched.report.exchange import print_export
    from autosched.report.tables import plain_console

    settings = ExportSettings(format_, output, include_unverified, add_form, assume_untransposed)
    path = db_path(db)
    with closing(Connection(path, create=False)) as connection:
        machine = resolve_target(
            machine_flags(device=device, no_winograd=no_winograd, tf32=tf32), path, say, only=CUDA
        ).machine
        lookup = Lookup(Store(connection), machine, predicted=include_predicted)
        if not lookup.records:
            raise AutoschedError(
                f"{path} has no records of {lookup.machine}; tune on it, or import its logs. "
                "`autosched status` lists the devices"
            )
        if only:
            given = read_export_input(
                only, parse_shapes(shape or []), machine, nnfusion=format_ != "cuda"
            )
            counts = {kernel.workload: kernel.count for kernel in given.listed}
            result = export(lookup, counts, settings, given.graph)
        else:
            result = export(lookup, lookup.counts(), settings)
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
    trials: Annotated[
        int, typer.Option(min=1, max=10_000, help="New candidates for each kernel.")
    ] = 32,
    prior: Prior = "auto",
    transfer_from: TransferFrom = "auto",
    seed: Seed = 0,
    no_winograd: NoWinograd = False,
    tf32: Tf32 = False,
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
        shapes=parse_shapes(shape or []),
        flags=machine_flags(device=device, no_winograd=no_winograd, tf32=tf32),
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
