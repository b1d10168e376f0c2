"""Keeps users' own functions as TVM serializes them, since MetaSchedule matches just those.

Tuning and compiling never read them. An expression's line is its whole definition.
"""

from collections import defaultdict
from collections.abc import Iterable

from autosched.db.connection import Connection


def add_functions(connection: Connection, functions: Iterable[tuple[str, str]]) -> None:
    """Stores pairs of an expression's line and a module's JSON."""
    connection.query_many("INSERT OR IGNORE INTO functions VALUES (?, ?)", list(functions))


def stored_functions(connection: Connection) -> dict[str, list[str]]:
    """Returns the modules of each line, oldest first."""
    modules = defaultdict(list)
    for line, module in connection.query("SELECT workload, module FROM functions ORDER BY rowid"):
        modules[line].append(module)
    return dict(modules)
