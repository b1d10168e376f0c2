"""Declares the commands that run until they are ended: `worker` and `ui`."""

from pathlib import Path
from typing import Annotated

import typer

from autosched.cli.options import (
    Debug,
    TlsCaFile,
    TlsCert,
    TlsKey,
    say,
)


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
