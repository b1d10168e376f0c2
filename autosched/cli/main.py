"""Assembles the `autosched` command."""

from dataclasses import asdict
from typing import Annotated

import typer

from autosched.cli import database, exchange, models, priors, servers, tuning
from autosched.cli.exits import run_guarded
from autosched.cli.options import (
    Db,
    Debug,
    Json,
    Target,
    print_json,
)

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


app.command()(tuning.tune)
app.command()(database.status)
app.command()(database.show)
app.command()(database.forget)
app.command()(tuning.stop)
app.command()(servers.serve)
app.command()(servers.worker)
app.command("compile")(models.compile_command)
app.command()(models.profile)
app.command()(models.extract)
app.command()(models.quantize)
app.command("import")(exchange.import_command)
app.command()(exchange.export)
app.command()(exchange.batch)
app.command()(priors.suggest)
app.add_typer(priors.model, name="model")
app.command()(database.report)
app.command()(servers.ui)


@app.command()
def doctor(
    target: Target = "cpu", db: Db = None, as_json: Json = False, debug: Debug = False
) -> None:
    """Check that this machine can tune, by building and running a kernel."""
    from autosched.commands.doctor import run_checks
    from autosched.db.connection import db_path

    checks = []
    for check in run_checks(db_path(db), target or "cpu"):
        checks.append(check)
        if not as_json:
            typer.echo(f"{'ok' if check.ok else 'FAILED':6} {check.name}: {check.detail}")
    if as_json:
        print_json({"checks": [asdict(check) for check in checks]})
    if not all(check.ok for check in checks):
        raise typer.Exit(1)


def main() -> None:
    run_guarded(app)
