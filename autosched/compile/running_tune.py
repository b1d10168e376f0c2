"""Compiling while a tune is at work on the same DB and machine."""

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
    """A tune that is running pauses for the guard, so that neither disturbs the other's timing."""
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
        left = 0
        while lookup.store and (unfinished := open_tasks(lookup.store.connection, machine)):
            if unfinished != left:
                say(
                    "Waiting for the tune that is running: "
                    f"{(left := unfinished)} kernels to finish"
                )
            time.sleep(1)
        if (
            left
            and lookup.store
            and Status.INTERRUPTED in statuses(lookup.store.connection, machine).values()
        ):
            _log.warning("the tune ended with kernels unfinished: using the best schedules so far")
