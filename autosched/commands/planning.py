"""Holds what `suggest` and `batch` share: both search for a machine that is not here."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from autosched.commands.inputs import Input
from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.devices.machine import Machine
from autosched.search.transfer import TransferSources, choose_sources


class OpenSources(NamedTuple):
    store: Store
    sources: TransferSources


@contextmanager
def open_sources(
    given: Input,
    machine: Machine,
    db: Path,
    prior: str,
    transfer_from: str,
    seed: int,
    say: Callable[[str], None],
) -> Iterator[OpenSources]:
    """Opens the DB, notes the input in it, and chooses what the search learns from."""
    with closing(Connection(db, create=True)) as connection:
        store = Store(connection)
        workloads = [kernel.workload for kernel in given.listed]
        sources = choose_sources(store, machine, workloads, prior, transfer_from, seed)
        say(str(sources))
        given.remember(connection, machine)
        yield OpenSources(store, sources)
