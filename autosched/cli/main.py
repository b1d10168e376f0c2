"""The `autosched` command."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from autosched.cli import models
from autosched.cli.exits import run_guarded
from autosched.cli.options import Db, Debug, Json, Shape, Target, Threads, parse_shapes, print_json

app = typer.Typer(
    help="Tunes TVM kernels in minutes, and says whether they beat the vendor library.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"autosched {version('autosched')}")
        raise typer.Exit


@app.callback()
def options(
    debug: Debug = False,
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


@app.command()
def tune(
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="A kernel list, or MODEL.onnx.")],
    trials: Annotated[
        int, typer.Option(help="The most measurements for each kernel, earlier runs included.")
    ] = 1000,
    time_budget: Annotated[
        str | None, typer.Option(help="A limit on the whole run, as in 90s or 10m.", metavar="TIME")
    ] = None,
    no_early_stop: Annotated[
        bool, typer.Option("--no-early-stop", help="Go on after a kernel has converged.")
    ] = False,
    target: Target = "cpu",
    threads: Threads = None,
    sampler: Annotated[
        str, typer.Option(help="How schedules are proposed.", metavar="costmodel|tpe|random")
    ] = "costmodel",
    seed: Annotated[int, typer.Option(help="Seeds the search.")] = 0,
    shape: Shape = None,
    db: Db = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Tune the kernels of a list or a model on this machine. The same command resumes."""
    from autosched import api
    from autosched.report.tables import plain_console, print_results
    from autosched.report.totals import totals
    from autosched.results import Status

    result = api.tune(
        source,
        trials,
        db=db,
        time_budget=time_budget,
        early_stop=not no_early_stop,
        target=target,
        threads=threads,
        sampler=sampler,
        seed=seed,
        shapes=parse_shapes(shape or []),
        progress=True,
    )
    if as_json:
        print_json(asdict(result) | {"totals": totals(result.kernels)})
    else:
        print_results(result.kernels, plain_console())
    logged = " `autosched ui` shows the run." if result.mlflow_run_id else ""
    typer.echo(f"{result.new_trials} new trials in {result.search_s:.0f} s.{logged}", err=True)
    if any(kernel.status is Status.FAILED for kernel in result.kernels):
        raise typer.Exit(1)


app.command("compile")(models.compile_command)
app.command()(models.extract)


@app.command()
def status(db: Db = None, as_json: Json = False, debug: Debug = False) -> None:
    """Show each kernel in the DB: its status, progress and best time."""
    from autosched.db.connection import Connection, db_path
    from autosched.db.store import Store
    from autosched.db.summary import summarize
    from autosched.report.tables import plain_console, print_status

    with closing(Connection(db_path(db), create=False)) as connection:
        kernels = summarize(Store(connection))
    if as_json:
        print_json({"kernels": [asdict(kernel) for kernel in kernels]})
    else:
        print_status(kernels, plain_console())


@app.command()
def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port, on 127.0.0.1.")] = 5000,
    no_browser: Annotated[
        bool, typer.Option("--no-browser", help="Only print the address.")
    ] = False,
    debug: Debug = False,
) -> None:
    """Open MLflow's UI, to see and compare runs."""
    from autosched.report.ui import serve_ui

    serve_ui(port, not no_browser, lambda address: typer.echo(f"MLflow is at {address}"))


@app.command()
def doctor(db: Db = None, as_json: Json = False, debug: Debug = False) -> None:
    """Check that this machine can tune, by building and running a kernel."""
    from autosched.db.connection import db_path
    from autosched.doctor import run_checks

    checks = []
    for check in run_checks(db_path(db)):
        checks.append(check)
        if not as_json:
            typer.echo(f"{'ok' if check.ok else 'FAILED':6} {check.name}: {check.detail}")
    if as_json:
        print_json({"checks": [asdict(check) for check in checks]})
    if not all(check.ok for check in checks):
        raise typer.Exit(1)


def main() -> None:
    run_guarded(app)
