"""Carries out `autosched status`."""

import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from autosched.db import runs
from autosched.db.connection import Connection
from autosched.db.inputs import InputFile
from autosched.report.status import DbStatus, read_status

_WATCH_S = 2


def status(db: Path, wanted: InputFile | None, *, watch: bool) -> Iterator[DbStatus]:
    """Yields where the kernels stand: once, or with `watch` again and again until tuning ends."""
    with closing(Connection(db, create=False)) as connection:
        while True:
            # Asked first, so that the last one shows the end.
            goes_on = watch and runs.open_tasks(connection)
            yield read_status(connection, wanted)
            if not goes_on:
                return
            time.sleep(_WATCH_S)
