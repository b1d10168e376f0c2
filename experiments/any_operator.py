"""Tunes operators that have no template with MetaSchedule and autosched, and races the winners.

autosched gets a third of the time that MetaSchedule took, and then the rest of it. Where a packing
wins, it also gets a third without packings. Stock TVM builds every winner from a database.
MetaSchedule's searches stay in the work folder, and are used again. It needs the `metaschedule`
extra.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from autosched.measure.reference import ReferenceData
from experiments import raw
from experiments.common import AUTOSCHED, arguments, fresh_folder, publish
from experiments.figures.operators import EQUAL, STOCK, THIRD, UNPACKED
from experiments.race import Entry, Track, check_answers, hide_pytorch

_THEIR_TRIALS = 256
_RACE_S = 3
_START_S = 8  # Python and TVM start before our time budget does.
_LIBRARY = "kernel.so"


class Search(NamedTuple):
    database: Path
    facts: dict[str, Any]


def tune(name: str, folder: Path, scale: int = 1, **options: Any) -> dict[str, Any]:
    """Tunes an operator in a new process, as a user would. Returns its result, with `wall_s`."""
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "experiments.tune_operator", name, str(scale), json.dumps(options)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(raw.ROOT)},
        stdout=subprocess.PIPE,
        check=True,
    )
    return dict(json.loads(done.stdout), wall_s=time.perf_counter() - started)


def their_search(name: str, seed: int, options: argparse.Namespace) -> tuple[Path, float]:
    """Returns MetaSchedule's database and its seconds, after a search if there has been none."""
    folder = options.work / "any-operator" / "metaschedule" / f"{name}-{options.threads}-{seed}"
    record = folder / "search.json"
    if not record.exists():
        from experiments import metaschedule_baseline, operators

        with redirect_stdout(sys.stderr):
            search_s = metaschedule_baseline.tune_function(
                operators.prim_func(name),
                options.threads,
                _THEIR_TRIALS,
                fresh_folder(folder),
                seed,
            )
        record.write_text(json.dumps({"search_s": search_s}))
    return folder, json.loads(record.read_text())["search_s"]


def built_kernel(library: Path, inputs: list[Any], output: Any, threads: int) -> Entry:
    hide_pytorch()
    os.environ["TVM_NUM_THREADS"] = str(threads)
    import tvm

    function = tvm.runtime.load_module(str(library))["main"]
    tensors = [tvm.runtime.tensor(array) for array in (*inputs, 0 * output)]

    def call() -> object:
        function(*tensors)
        return tensors[-1]

    return Entry(call)


def our_searches(name: str, their_s: float, folder: Path, **options: Any) -> dict[str, Search]:
    """Returns each of our contenders. One that has nothing new to try is an earlier one."""

    def search(label: str, allowed_s: float, spent_s: float = 0, **more: Any) -> Search:
        budget_s = allowed_s - spent_s - _START_S
        result = tune(name, folder, time_budget=budget_s, **options, **more)
        export = ["export", "--format", "metaschedule", "-o", label, "--db", more["db"]]
        subprocess.run([*AUTOSCHED, *export], cwd=folder, stdout=sys.stderr, check=True)
        facts = {key: result[key] for key in ("trials", "converged", "schedule", "is_packing")}
        return Search(folder / label, facts | {"wall_s": spent_s + result["wall_s"]})

    third = equal = unpacked = search("third", their_s / 3, db="kernels.db")
    if not third.facts["converged"]:
        equal = search("equal", their_s, third.facts["wall_s"], db="kernels.db")
    if third.facts["is_packing"]:
        unpacked = search("unpacked", their_s / 3, db="unpacked.db", packings=False)
    return {THIRD: third, EQUAL: equal, UNPACKED: unpacked}


def race(name: str, databases: Mapping[str, Path], threads: int) -> raw.Result:
    """Races what stock TVM builds from each contender's database."""
    from autosched.sketches.reader import read_function
    from experiments.operators import prim_func

    reading = read_function(prim_func(name))
    reference = ReferenceData(reading.expression)
    inputs = [reference.tensors[tensor] for tensor in reading.parameters[:-1]]

    def build(database: Path) -> None:
        words = ["-m", "experiments.stock_build", name, database, threads, database / _LIBRARY]
        subprocess.run([sys.executable, *map(str, words)], cwd=raw.ROOT, check=True)

    with ThreadPoolExecutor(threads) as builders:
        list(builders.map(build, set(databases.values())))
    with Track(threads) as track:
        outputs = {
            who: track.enter(
                who, built_kernel, database / _LIBRARY, inputs, reference.expected, threads
            )
            for who, database in databases.items()
        }
        return check_answers(outputs, reference.expected) | track.race(list(outputs), _RACE_S)


def compare(name: str, seed: int, options: argparse.Namespace) -> raw.Result:
    threads = options.threads
    database, their_s = their_search(name, seed, options)
    folder = fresh_folder(options.work / "any-operator" / "autosched" / f"{name}-{threads}-{seed}")
    searches = {
        STOCK: Search(database, {"wall_s": their_s, "trials": _THEIR_TRIALS}),
        **our_searches(name, their_s, folder, threads=threads, seed=seed),
    }
    return {
        "operator": name,
        "seed": seed,
        "tuning": {who: search.facts for who, search in searches.items()},
        "race": race(name, {who: search.database for who, search in searches.items()}, threads),
    }


def main() -> None:
    from experiments.operators import OPERATORS

    parser = arguments(__doc__)
    parser.add_argument("names", nargs="*", default=list(OPERATORS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    options.work = options.work.resolve()
    started = time.time()
    runs = []
    for seed in range(1, options.seeds + 1):
        runs += [compare(name, seed, options) for name in options.names]
        publish("any-operator", started, {"threads": options.threads, "runs": runs}, {})


if __name__ == "__main__":
    main()
