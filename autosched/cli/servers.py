"""Declares the commands that run until they are ended: `serve`, `worker` and `ui`."""

from pathlib import Path
from typing import Annotated

import typer

from autosched.cli.options import (
    Cluster,
    Db,
    Debug,
    Tf32,
    TlsCaFile,
    TlsCert,
    TlsKey,
    machine_flags,
    say,
)


def serve(
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="-- COMMAND",
            help="Run this with our own `antares` first on its PATH, and end when it does.",
        ),
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="The GPU to tune on. Default: cuda.", metavar="cuda|cuda:N")
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            help="A GPU that need not be here, such as a100, or one of the cluster's.",
            metavar="NAME|FILE",
        ),
    ] = None,
    host: Annotated[
        str, typer.Option(help="The IPv4 address to listen on.", metavar="ADDRESS")
    ] = "127.0.0.1",
    port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, help="0 takes a free one. Default: 8880, or 0 with a COMMAND."
        ),
    ] = None,
    include_predicted: Annotated[
        bool,
        typer.Option(
            "--include-predicted", help="Predict a schedule for a kernel that is not tuned."
        ),
    ] = False,
    tf32: Tf32 = False,
    cluster: Cluster = None,
    tls_ca_file: TlsCaFile = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    db: Db = None,
    debug: Debug = False,
) -> None:
    """Stand in for an Antares server, and tune the operators that NNFusion sends."""
    from autosched.cluster.link import Address
    from autosched.commands.antares import server
    from autosched.commands.antares.setup import resolve_setup
    from autosched.db.connection import db_path

    flags = machine_flags(target=target, device=device, tf32=tf32)
    scheduler = Address(cluster, tls_ca_file, tls_cert, tls_key) if cluster else None
    setup = resolve_setup(flags, db_path(db), scheduler, predicts=include_predicted, say=say)
    raise typer.Exit(server.serve(setup, host, port, command or [], say))


def worker(
    address: Annotated[str, typer.Argument(metavar="ADDRESS", help="The Dask scheduler's.")],
    target: Annotated[
        list[str] | None,
        typer.Option(
            help="A device to offer. May be repeated. Default: all.", metavar="cpu|cuda|cuda:N"
        ),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="Default: the host's name and the process id.")
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(
            help="The address to listen on. Default: that of the interface that reaches the "
            "scheduler.",
            metavar="ADDRESS",
        ),
    ] = None,
    tls_ca_file: TlsCaFile = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    debug: Debug = False,
) -> None:
    """Offer this machine's devices to a cluster. It runs any code that the cluster sends."""
    from autosched.cluster.link import Address
    from autosched.commands.worker import offer_devices

    scheduler = Address(address, tls_ca_file, tls_cert, tls_key)
    offer_devices(scheduler, targets=target or [], name=name, host=host, say=say)


def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port, on 127.0.0.1.")] = 5000,
    no_browser: Annotated[
        bool, typer.Option("--no-browser", help="Only print the address.")
    ] = False,
    db: Annotated[
        Path | None,
        typer.Option(help="Show this kernel DB's runs, wherever they went.", metavar="PATH"),
    ] = None,
    debug: Debug = False,
) -> None:
    """Open MLflow's UI, to see and compare runs."""
    from autosched.commands.ui import serve_ui

    serve_ui(db, port, not no_browser, lambda address: typer.echo(f"MLflow is at {address}"))
