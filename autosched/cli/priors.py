"""Declares the commands around the cost model: `model train`, `model score` and `suggest`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from autosched.cli.options import (
    Db,
    Debug,
    Gpu,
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

model = typer.Typer(
    help="Train a cost model, or score a log with one.", no_args_is_help=True, rich_markup_mode=None
)


@model.command()
def train(
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file.", metavar="FILE")],
    sources: Annotated[
        list[str] | None,
        typer.Option("--from", help="May be repeated. Default: every device.", metavar="DEVICE"),
    ] = None,
    favoured: Annotated[
        str | None,
        typer.Option(
            "--for", help="Weigh devices by their likeness to this one.", metavar="DEVICE"
        ),
    ] = None,
    trials: Annotated[
        int, typer.Option(min=1, help="Sets of hyperparameters that Optuna tries.")
    ] = 16,
    seed: Seed = 0,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Train a prior on the DB's records, for --prior."""
    from autosched.commands.train import train
    from autosched.db.connection import db_path

    card = train(
        output,
        sources=sources or [],
        favoured=favoured,
        trials=trials,
        seed=seed,
        db=db_path(db),
        say=say,
    )
    if as_json:
        print_json(card)
        return
    print(f"Wrote {output}, from {card['records']:,} records of {card['shapes']:,} shapes.")
    if scores := card["scores"]:
        print(
            f"On shapes left out, its top pick has {scores['top_1']:.2f} of the best speed, "
            f"and its top five {scores['top_5']:.2f}."
        )


@model.command()
def score(
    log: Annotated[
        Path, typer.Argument(metavar="LOG", help="An AutoTVM, Ansor or MetaSchedule log.")
    ],
    device: Gpu,
    model_file: Annotated[
        Path | None, typer.Option("--model", help="Default: the shipped prior.", metavar="FILE")
    ] = None,
    task: Tasks = None,
    db: Db = None,
    debug: Debug = False,
) -> None:
    """Print each record's line number and score. Higher is faster, within one workload."""
    from autosched.commands.score import score_records
    from autosched.db.connection import db_path

    scores = score_records(
        log, device=device, model_file=model_file, tasks=task or [], db=db_path(db), say=say
    )
    for number, value in scores:
        print(f"{number}\t{value:.6f}")


def suggest(
    source: Input,
    device: Annotated[
        str,
        typer.Option(help="As in a100: an alias, a name or a description.", metavar="NAME|FILE"),
    ],
    target: Target = None,
    threads: Threads = None,
    prior: Prior = "auto",
    transfer_from: TransferFrom = "auto",
    seed: Seed = 0,
    shape: Shape = None,
    no_winograd: NoWinograd = False,
    tf32: Tf32 = False,
    precision: PrecisionName = "float32",
    nnfusion: NNFusion = False,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Predict schedules for a device that is not here. Nothing is measured."""
    from autosched.commands.suggest import suggest
    from autosched.db.connection import db_path
    from autosched.report.exchange import print_suggestions
    from autosched.report.tables import plain_console
    from autosched.search.settings import Settings

    machine, suggestions = suggest(
        source,
        shapes=parse_shapes(shape),
        flags=machine_flags(
            target=target,
            device=device,
            threads=threads,
            no_winograd=no_winograd,
            tf32=tf32,
            precision=precision,
        ),
        db=db_path(db),
        settings=Settings(seed=seed, nnfusion=nnfusion),
        prior=prior,
        transfer_from=transfer_from,
        say=say,
    )
    if as_json:
        print_json({"device": machine.device.name, "kernels": list(map(asdict, suggestions))})
    else:
        print_suggestions(suggestions, plain_console())
