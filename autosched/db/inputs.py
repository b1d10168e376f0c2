"""Remembers the kernel lists and models that were tuned into the DB, each with its own counts.

A row is one version of one file on one machine, since a model's kernels depend on the machine.
"""

import hashlib
import json
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.devices.machine import Machine, device_of
from autosched.workloads.given_shapes import Shapes, flag_values
from autosched.workloads.kernel_list import ListedKernel


@dataclass(frozen=True)
class InputFile:
    """Names a file, and the options that decide which kernels are read from it."""

    path: Path
    shapes: Shapes
    nnfusion: bool = False


@dataclass(frozen=True)
class StoredInput:
    id: int
    machine: Machine
    path: str  # Empty if an older autosched tuned it.
    path_from_db: str | None
    shapes: str
    nnfusion: bool
    first_used: float
    last_used: float
    counts: dict[str, int]  # By workload line, in the file's order.
    name: str  # Tells it from the DB's other files, and from this file with other options.
    superseded: bool  # The file was changed, and tuned again.

    @property
    def title(self) -> str:
        return f"{self.name} (an earlier version)" if self.superseded else self.name


def path_text(path: str | Path) -> str:
    """Returns a path as text that can be stored and printed, even if it is not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def shapes_text(shapes: Shapes) -> str:
    """Returns the values of `--shape` in one spelling and order."""
    return " ".join(flag_values({name: shapes[name] for name in sorted(shapes)}))


def locate(connection: Connection, path: Path) -> tuple[str, str | None]:
    """Returns a file's whole path, and its path from the DB's folder if it lies in there."""
    # A link keeps its own name, which is the one that the user knows.
    whole = path.parent.resolve() / path.name
    folder = connection.path.parent.resolve()
    from_db = path_text(whole.relative_to(folder)) if whole.is_relative_to(folder) else None
    return path_text(whole), from_db


def add_input(
    connection: Connection, machine: Machine, file: InputFile, listed: Sequence[ListedKernel]
) -> None:
    """Notes that the file is used now. The caller holds a transaction."""
    kernels = [(k.workload.line, k.count, json.dumps(k.nodes)) for k in listed]
    digest = hashlib.sha256(json.dumps(sorted(kernels)).encode()).hexdigest()
    path, path_from_db = locate(connection, file.path)
    _follow_move(connection, path, path_from_db, digest)
    identity = {
        "device_id": Store(connection).add_device(machine.device),
        "threads": machine.threads,
        "path": path,
        "shapes": shapes_text(file.shapes),
        "nnfusion": file.nnfusion,
        "digest": digest,
    }
    now = time.time()
    same = " AND ".join(f"{column} = ?" for column in identity)
    known = connection.query(
        f"UPDATE inputs SET last_used = ?, path_from_db = ? WHERE {same} RETURNING id",
        (now, path_from_db, *identity.values()),
    )
    if known:
        return
    added = connection.insert(
        "inputs", **identity, path_from_db=path_from_db, first_used=now, last_used=now
    )
    connection.query_many(
        "INSERT INTO input_kernels (input_id, workload, count, nodes) VALUES (?, ?, ?, ?)",
        [(added, *kernel) for kernel in kernels],
    )
    _replace_unnamed(connection, added)


def _follow_move(connection: Connection, path: str, path_from_db: str | None, digest: str) -> None:
    """Gives a file's rows its new path, if it has moved with the DB or on its own."""
    for row in connection.query("SELECT * FROM inputs WHERE path NOT IN ('', ?)", (path,)):
        old = Path(row["path"])
        with_the_db = path_from_db is not None and row["path_from_db"] == path_from_db
        alike = (old.name, row["digest"]) == (Path(path).name, digest)
        if with_the_db or (alike and not os.path.lexists(old)):
            connection.query(
                "UPDATE inputs SET path = ?, path_from_db = ? WHERE path = ?",
                (path, path_from_db, row["path"]),
            )


def _replace_unnamed(connection: Connection, named: int) -> None:
    """Removes each unnamed input that says nothing which the named one does not."""
    covered = connection.query(
        """SELECT old.id FROM inputs AS old JOIN inputs AS new USING (device_id, threads)
        WHERE new.id = ? AND old.path = '' AND NOT EXISTS (
            SELECT workload, count FROM input_kernels WHERE input_id = old.id
            EXCEPT SELECT workload, count FROM input_kernels WHERE input_id = new.id)""",
        (named,),
    )
    connection.query_many("DELETE FROM input_kernels WHERE input_id = ?", covered)
    connection.query_many("DELETE FROM inputs WHERE id = ?", covered)


def stored_inputs(connection: Connection) -> list[StoredInput]:
    """Returns every input, in the order in which they were added."""
    counts = defaultdict[int, dict[str, int]](dict)
    with connection.transaction("DEFERRED"):
        rows = connection.query(
            """SELECT inputs.*, description, path != '' AND row_number() OVER (
                PARTITION BY device_id, threads, path, shapes, nnfusion ORDER BY last_used DESC
            ) > 1 AS superseded
            FROM inputs JOIN devices ON devices.id = device_id ORDER BY inputs.id"""
        )
        listed = connection.query(
            "SELECT input_id, workload, count FROM input_kernels ORDER BY rowid"
        )
        for input_id, line, count in listed:
            counts[input_id][line] = count
    paths = {row["path"] for row in rows}
    return [
        StoredInput(
            id=row["id"],
            machine=Machine(device_of(json.loads(row["description"])), row["threads"]),
            path=row["path"],
            path_from_db=row["path_from_db"],
            shapes=row["shapes"],
            nnfusion=bool(row["nnfusion"]),
            first_used=row["first_used"],
            last_used=row["last_used"],
            counts=counts[row["id"]],
            name=_name(row["path"], paths, row["shapes"], row["nnfusion"]),
            superseded=bool(row["superseded"]),
        )
        for row in rows
    ]


def _name(path: str, paths: set[str], shapes: str, nnfusion: bool) -> str:
    if not path:
        return "an unnamed input"
    options = [shapes, "--nnfusion" if nnfusion else ""]
    return " ".join(filter(None, [_shortest_ending(path, paths - {path}), *options]))


def _shortest_ending(path: str, others: set[str]) -> str:
    parts = path.split("/")
    for length in range(1, len(parts)):
        ending = "/".join(parts[-length:])
        if not any(other.endswith(f"/{ending}") for other in others):
            return ending
    return path


def nodes_served(connection: Connection, line: str) -> dict[int, list[str]]:
    """Returns the ONNX nodes that a workload serves, by the id of each input that lists it."""
    rows = connection.query("SELECT input_id, nodes FROM input_kernels WHERE workload = ?", (line,))
    try:
        return {input_id: json.loads(nodes) for input_id, nodes in rows}
    except ValueError as error:
        raise connection.damaged(f"an input's nodes cannot be read: {error}") from error
