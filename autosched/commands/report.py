"""Carries out `autosched report`."""

from contextlib import closing
from pathlib import Path

from autosched.db.connection import Connection
from autosched.db.inputs import InputFile
from autosched.db.store import Store
from autosched.errors import InputError
from autosched.report import tracking
from autosched.report.by_input import select_input
from autosched.report.comparison import Comparison, compare
from autosched.report.page import render_page
from autosched.system.output import write_whole


def write_report(
    db: Path, output: Path, old_db: Path | None, wanted: InputFile | None = None
) -> tuple[Comparison | None, str | None]:
    """Writes the page, and returns the comparison and the MLflow run that it was attached to."""
    with closing(Connection(db, create=False)) as connection:
        if output.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"the output {output} must be a file whose name ends in .html")
        store = Store(connection)
        selected = select_input(connection, wanted) if wanted else []
        comparison = None
        if old_db:
            with closing(Connection(old_db, create=False)) as old:
                comparison = compare(store, Store(old), selected)
        write_whole(output, render_page(store, selected, old_db, comparison))
        return comparison, tracking.attach(connection, output)
