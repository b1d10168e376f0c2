"""Moves operators from one thread to two, and to twice the size: trials to near a full tune.

A cold search that runs until it converges is the full tune. Afterwards, each schedule that was the
best so far in either search is timed again beside that tune's winner.
"""

import math
import shutil
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.devices.host import local_machine
from autosched.spaces.schedule import Schedule
from autosched.workloads.lines import parse_line
from experiments.any_operator import tune
from experiments.common import arguments, fresh_folder, publish, quiet_times

WITHIN = 1.05

_MOVED_TRIALS = 32
_TIMING_S = 4
# Each move's source and target, as threads and a scale.
_MOVES = {"one thread to two": ((1, 1), (2, 1)), "twice the size": ((2, 1), (2, 2))}


def records_set(db: Path, line: str, threads: int) -> dict[int, Schedule]:
    """Returns each schedule that was the best so far, by the number of its trial."""
    with closing(Connection(db, create=False)) as connection:
        store = Store(connection)
        kernel = store.find_kernel(local_machine(threads), line)
        assert kernel is not None
        records, best = {}, math.inf
        for number, trial in enumerate(store.trials(kernel).values(), start=1):
            if trial.ratio and trial.ratio < best:
                records[number], best = trial.schedule, trial.ratio
        return records


def trials_to_goal(full: dict[str, Any], dbs: dict[str, Path]) -> dict[str, int | None]:
    from autosched.backends.cpu.harness import CpuHarness
    from autosched.backends.cpu.threads import use_threads

    line, threads = full["workload"], full["threads"]
    use_threads(threads)
    harness = CpuHarness(parse_line(line), local_machine(threads))
    winner = Schedule.of(**full["schedule"])
    records = {start: records_set(db, line, threads) for start, db in dbs.items()}
    schedules = {winner, *(schedule for found in records.values() for schedule in found.values())}
    ms = quiet_times({str(s): harness.executable(s).time_stages for s in schedules}, _TIMING_S)
    goal_ms = WITHIN * ms[str(winner)]
    needed = {
        start: min(
            (n for n, schedule in found.items() if ms[str(schedule)] <= goal_ms), default=None
        )
        for start, found in records.items()
    }
    # The full tune's winner may have led only in its finals.
    return needed | {"cold": needed["cold"] or full["best_trial"] or full["trials"]}


def _cold_db(threads: int, scale: int) -> str:
    return f"cold-{threads}-{scale}.db"


def moves_of(name: str, seed: int, work: Path) -> list[dict[str, Any]]:
    folder = fresh_folder(work / "moved-operators" / f"{name}-{seed}")
    full = {
        (threads, scale): tune(
            name, folder, scale, db=_cold_db(threads, scale), threads=threads, seed=seed
        )
        for threads, scale in dict.fromkeys(end for ends in _MOVES.values() for end in ends)
    }
    rows = []
    for move, (source, (threads, scale)) in _MOVES.items():
        moved = Path(shutil.copy(folder / _cold_db(*source), folder / "moved.db"))
        tune(name, folder, scale, db=moved.name, threads=threads, seed=seed, trials=_MOVED_TRIALS)
        dbs = {"cold": folder / _cold_db(threads, scale), "transfer": moved}
        needed = trials_to_goal(full[threads, scale], dbs)
        rows.append({"operator": name, "seed": seed, "move": move, **needed})
        print(rows[-1], flush=True)
    return rows


def main() -> None:
    from experiments.operators import OPERATORS

    parser = arguments(__doc__)
    parser.add_argument("names", nargs="*", default=list(OPERATORS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    started = time.time()
    rows = []
    for seed in range(options.seeds):
        for name in options.names:
            rows += moves_of(name, seed, options.work.resolve())
        publish("moved-operators", started, {"budget": _MOVED_TRIALS, "rows": rows}, {})


if __name__ == "__main__":
    main()
