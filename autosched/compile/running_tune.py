"""Lets a compile go on while a tune is at work on the same DB and machine."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from autosched.db.runs import open_tasks, statuses
from autosched.db.turns import turn
from autosched.devices.machine import Machine
from autosched.lookup.choose import Lookup, open_lookup
from autosched.measure.records import Status

_TURN_S = 60

_log = logging.getLogger(__name__)


@contextmanager
def beside_any_tune(lookup: Lookup, check: bool) -> Iterator[None]:
    """Warns of a running tune, and pauses it for the guard so that their timings stay apart."""
    unfinished = open_tasks(lookup.store.connection, lookup.machine) if lookup.store else 0
    if unfinished:
        _log.warning(
            "a tune is still running, with %d kernels to finish: using the best schedules so far. "
            "--wait waits for it",
            unfinished,
        )
    if lookup.store and unfinished and check:
        with turn(lookup.store.connection.path, lookup.machine, time.monotonic() + _TURN_S):
            yield
    else:
        yield


def wait_for_tunes(db: Path, machine: Machine, say: Callable[[str], None]) -> None:
    with open_lookup(db, machine) as lookup:
        if not lookup.store:
            return
        connection = lookup.store.connection
        announced = 0
        while unfinished := open_tasks(connection, machine):
            if unfinished != announced:
                say(f"Waiting for the tune that is running: {unfinished} kernels to finish")
                announced = unfinished
            time.sleep(1)
        if announced and Status.INTERRUPTED in statuses(connection, machine).values():
            _log.warning("the tune ended with kernels unfinished: using the best schedules so far")
