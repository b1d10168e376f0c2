"""Tunes operators that have no template with MetaSchedule and autosched, and races the winners.

autosched gets a third of the time that MetaSchedule took, and then the rest of it. Stock TVM builds
every winner from a database. MetaSchedule's searches stay in the work folder, and are used again.
It needs the `metaschedule` extra.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from autosched.measure.reference import ReferenceData
from experiments import raw
from experiments.common import AUTOSCHED, arguments, fresh_folder, publish
from experiments.figures.operators import EQUAL, STOCK, THIRD
from experiments.race import Entry, Track, check_answers, hide_pytorch

_THEIR_TRIALS = 256
_RACE_S = 3
_START_S = 8  # Python and TVM start before our time budget does.
_TUNE = """
import json, sys, autosched
from experiments.operators import prim_func
result = autosched.tune(prim_func(sys.argv[1], int(sys.argv[2])), **json.loads(sys.argv[3]))
print(json.dumps(vars(result.kernels[0])))
"""


def tune(name: str, folder: Path, scale: int = 1, **options: Any) -> dict[str, Any]:
    """Tunes an operator in a new process, as a user would. Returns its result, with `wall_s`."""
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _TUNE, name, str(scale), json.dumps(options)],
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


def compare(name: str, seed: int, options: argparse.Namespace) -> raw.Result:
    from autosched.sketches.reader import read_function
    from experiments.operators import prim_func

    threads = options.threads
    databases = {}
    databases[STOCK], their_s = their_search(name, seed, options)
    tuning: dict[str, Any] = {STOCK: {"wall_s": their_s, "trials": _THEIR_TRIALS}}
    folder = fresh_folder(options.work / "any-operator" / "autosched" / f"{name}-{threads}-{seed}")
    spent_s = 0.0
    for who, allowed_s in ((THIRD, their_s / 3), (EQUAL, their_s)):
        if who == THIRD or not tuning[THIRD]["converged"]:
            budget_s = allowed_s - spent_s - _START_S
            result = tune(name, folder, time_budget=budget_s, threads=threads, seed=seed)
            spent_s += result["wall_s"]
        tuning[who] = {key: result[key] for key in ("trials", "converged", "schedule")}
        tuning[who]["wall_s"] = spent_s
        databases[who] = folder / str(len(databases))
        export = ["export", "--format", "metaschedule", "-o", str(databases[who])]
        subprocess.run([*AUTOSCHED, *export], cwd=folder, stdout=sys.stderr, check=True)

    reading = read_function(prim_func(name))
    reference = ReferenceData(reading.expression)
    inputs = [reference.tensors[tensor] for tensor in reading.parameters[:-1]]
    with Track(threads) as track:
        outputs = {}
        for number, (who, database) in enumerate(databases.items()):
            library = folder / f"{number}.so"
            build = ["-m", "experiments.stock_build", name, database, str(threads), library]
            subprocess.run([sys.executable, *map(str, build)], cwd=raw.ROOT, check=True)
            outputs[who] = track.enter(
                who, built_kernel, library, inputs, reference.expected, threads
            )
        race = check_answers(outputs, reference.expected) | track.race(list(outputs), _RACE_S)
    return {"operator": name, "seed": seed, "tuning": tuning, "race": race}


def main() -> None:
    from experiments.operators import OPERATORS

    parser = arguments(__doc__)
    parser.add_argument("names", nargs="*", default=list(OPERATORS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    options.work = options.work.resolve()
    started = time.time()
    seeds = range(1, options.seeds + 1)
    runs = [compare(name, seed, options) for seed in seeds for name in options.names]
    publish("any-operator", started, {"threads": options.threads, "runs": runs}, {})


if __name__ == "__main__":
    main()
