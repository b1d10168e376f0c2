"""Merges kernels into a `kernel_cache.db` of either branch. docs/exporting.md has the columns."""

import json
import math
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autosched.errors import AutoschedError, InputError
from autosched.formats.exports.kernel_source import KernelSource
from autosched.formats.exports.nnfusion_ops import MAIN, OSDI20, Operator, operators_of
from autosched.system.output import staged_file
from autosched.workloads.lines import parse_line
from autosched.workloads.sizes import round_up
from autosched.workloads.uses import Use, product_of

_COLUMNS = {
    OSDI20: {
        "identifier": "TEXT NOT NULL",
        "platform": "TEXT NOT NULL",
        "function": "TEXT NOT NULL",
        "tags": 'TEXT DEFAULT ""',
        "profile": 'TEXT DEFAULT ""',
        "resource": "INTEGER NOT NULL",
    },
    MAIN: {
        "Key": "TEXT NOT NULL PRIMARY KEY",
        **dict.fromkeys(("Identifier", "OpType"), "TEXT NOT NULL"),
        "Attributes": 'TEXT DEFAULT ""',
        "Source": 'TEXT DEFAULT "External"',
        **dict.fromkeys(("DeviceType", "Function"), "TEXT NOT NULL"),
        **dict.fromkeys(("Tags", "Miscs"), 'TEXT DEFAULT ""'),
    },
}
_FORMATS = {MAIN: "nnfusion", OSDI20: "nnfusion-osdi20"}
# The rows that a new one for the same identifier takes the place of. main takes the first whatever
# its device; osdi20 chooses by the profile, so other devices keep theirs.
_RIVALS = {
    MAIN: "Identifier = :identifier AND DeviceType IN ('CUDA', 'CUDA_GPU')",
    OSDI20: """identifier = :identifier AND platform = 'CUDA'
        AND instr(';' || profile, ';' || :device || ':')""",
}
_TITLE = "/* autosched: "
_OURS = f"instr(function, '{_TITLE}')"
_BUSY_TIMEOUT_S = 30
_PRIMARY_CODE = 0xFF  # The low byte of an extended error code is its primary one.
_UNSOUND_FILE = sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_CANTOPEN
_WARP_THREADS = 32


@dataclass(frozen=True)
class Entry:
    operator: Operator
    kernel: KernelSource
    time_ms: float


@dataclass
class MergedRows:
    replaced: int = 0  # Rows of other tools that ours took the place of.
    still_overriding: int = 0  # Rows of other tools on kernels where the library beat ours.
    withdrawn: int = 0  # Rows of our own that were unsafe.


def merge(
    path: Path,
    branch: str,
    device: str,
    entries: Sequence[Entry],
    losers: Sequence[Operator],
    is_unsafe: Callable[[Operator], bool],
) -> MergedRows:
    """Writes all or nothing, and takes out our own earlier rows that lose or are unsafe."""
    try:
        with nullcontext(path) if path.exists() else staged_file(path) as written:
            return _merge(written, branch, device, entries, losers, is_unsafe)
    except sqlite3.Error as error:
        if error.sqlite_errorcode & _PRIMARY_CODE in _UNSOUND_FILE:
            raise InputError(
                f"{path} is not a sound SQLite file ({error}). It was left untouched: "
                "name another with -o"
            ) from None
        raise AutoschedError(f"cannot write {path}: {error}. It was left as it was") from None


def _merge(
    path: Path,
    branch: str,
    device: str,
    entries: Sequence[Entry],
    losers: Sequence[Operator],
    is_unsafe: Callable[[Operator], bool],
) -> MergedRows:
    merged = MergedRows()
    rivals = _RIVALS[branch]
    rows_of = _main_rows if branch == MAIN else _osdi20_rows
    with closing(sqlite3.connect(path.absolute(), _BUSY_TIMEOUT_S, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        _prepare_table(db, path, branch)

        def clear(operator: Operator, *, others_too: bool) -> int:
            """Deletes our rows of the operator, or all, and counts those of other tools."""
            key = {"identifier": operator.identifier(branch), "device": device}
            (others,) = db.execute(
                f"SELECT count(*) FROM KernelCache WHERE {rivals} AND NOT {_OURS}", key
            ).fetchone()
            db.execute(
                f"DELETE FROM KernelCache WHERE {rivals} AND {1 if others_too else _OURS}", key
            )
            return int(others)

        merged.still_overriding = sum(clear(operator, others_too=False) for operator in losers)
        merged.replaced = sum(clear(entry.operator, others_too=True) for entry in entries)
        merged.withdrawn = _withdraw(db, is_unsafe)
        rows = [row for entry in entries for row in rows_of(entry, device)]
        marks = ", ".join("?" * len(_COLUMNS[branch]))
        db.executemany(f"INSERT INTO KernelCache VALUES ({marks})", rows)
        db.execute("COMMIT")
    return merged


def _withdraw(db: sqlite3.Connection, is_unsafe: Callable[[Operator], bool]) -> int:
    """Deletes our unsafe rows, each of which names its workload, and returns how many they were."""
    unsafe = []
    for row, function in db.execute(f"SELECT rowid, function FROM KernelCache WHERE {_OURS}"):
        with suppress(InputError):  # A later release may know more operators.
            line = function.partition(_TITLE)[2].partition(" */")[0]
            workload = parse_line(line)
            operators = operators_of(workload, adds_bias=product_of(workload).use is Use.BIAS_RELU)
            if any(is_unsafe(o) for o in operators if o.workload == workload):
                unsafe.append((row,))
    db.executemany("DELETE FROM KernelCache WHERE rowid = ?", unsafe)
    return len(unsafe)


def _prepare_table(db: sqlite3.Connection, path: Path, branch: str) -> None:
    found = [row[1].lower() for row in db.execute("PRAGMA table_info(KernelCache)")]
    if not found and not db.execute("SELECT 1 FROM sqlite_master").fetchone():
        columns = ", ".join(f"{name} {kind}" for name, kind in _COLUMNS[branch].items())
        db.execute(f"CREATE TABLE KernelCache ({columns})")
        return
    owner = next(
        (b for b, columns in _COLUMNS.items() if found == [c.lower() for c in columns]), None
    )
    if owner is None:
        raise InputError(
            f"{path} is not an NNFusion kernel cache. It was left untouched: "
            "name another file with -o"
        )
    if owner != branch:
        raise InputError(
            f"{path} has the schema of NNFusion's {owner} branch, and one file serves one branch. "
            f"It was left untouched: use --format {_FORMATS[owner]}, or name another file with -o"
        )


def _osdi20_rows(entry: Entry, device: str) -> list[tuple[Any, ...]]:
    operator, kernel = entry.operator, entry.kernel
    function = {
        "op_type": operator.op_type,
        "in_shape": operator.input_shapes,
        "out_shape": [operator.workload.output_shape],
        "parameters": operator.parameters,
        "function_sig": _signature(kernel),
        "function_body": _emitted_body(kernel),
        "shared_memory": _shared_memory(kernel),
        "num_sync": kernel.barriers,
        "gridDim": kernel.grid,
        "blockDim": kernel.block,
    }
    return [
        (
            operator.identifier(OSDI20),
            "CUDA",
            json.dumps(function),
            "fast",
            _cost(entry, device),
            _resource(kernel),
        )
    ]


def _main_rows(entry: Entry, device: str) -> list[tuple[Any, ...]]:
    operator, kernel = entry.operator, entry.kernel
    attributes = {
        "input_shape": operator.input_shapes,
        "output_shape": [operator.workload.output_shape],
        "parameters": operator.parameters,
    }
    function = {
        "function_signature": _signature(kernel),
        "function_body": kernel.body,
        "block_function_body": _emitted_body(kernel),
        "shared_memory": _shared_memory(kernel),
        "num_syncthreads": kernel.barriers,
        "grid_dim": kernel.grid,
        "block_dim": kernel.block,
    }
    miscs = {"external_profile": {"time": _cost(entry, device), "resource": _resource(kernel)}}
    keys = {"CUDA_GPU": kernel.body}
    if operator.op_type.startswith("Fused"):  # The pattern pass looks under another device type.
        keys["CUDA"] = f"{kernel.body}\n"
    head = operator.identifier(MAIN), operator.op_type, json.dumps(attributes), "External"
    tail = json.dumps(function), "KernelEmitter,CudaEmitter,BlockCudaEmitter", json.dumps(miscs)
    return [(key, *head, device_type, *tail) for device_type, key in keys.items()]


def _signature(kernel: KernelSource) -> str:
    parameters = ", ".join(
        f"{kernel.dtype.c_name}* __restrict__ {name}" for name in kernel.parameters
    )
    return f'extern "C" __global__  void ({parameters})'


def _emitted_body(kernel: KernelSource) -> str:
    """Returns the statements in braces. They use NNFusion's tensor names, so need no aliases."""
    return f"{{\n{kernel.statements}}}\n"


def _shared_memory(kernel: KernelSource) -> dict[str, list[Any]]:
    return {
        "symbol": [name for name, _ in kernel.shared],
        "dtype": [kernel.dtype.c_name] * len(kernel.shared),
        "size": [size for _, size in kernel.shared],
    }


def _cost(entry: Entry, device: str) -> str:
    return f"{device}:{1e3 * entry.time_ms:.3f};"


def _resource(kernel: KernelSource) -> int:
    return round_up(kernel.threads, _WARP_THREADS) * math.prod(kernel.grid)
