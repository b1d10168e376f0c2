"""Times `status` and look-ups on a DB of 1,000,000 trials. Its rows are filler, never measured."""

import subprocess
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

from autosched.backends.registry import spaces_for
from autosched.db import runs
from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.devices.host import local_machine
from autosched.devices.machine import Machine
from autosched.lookup.choose import open_lookup
from autosched.measure.records import WARM, Outcome, Status, Trial, Verdict
from autosched.workloads.conv2d import Conv2d
from experiments.common import AUTOSCHED, arguments, fresh_folder, publish

TRIALS = 1_000_000

_TIMED_LOOKUPS = 25


def fill(path: Path, machine: Machine, workloads: list[Conv2d]) -> None:
    """Adds a trial of each kernel, and copies with other ratios, interleaved as in a tune."""
    with closing(Connection(path, create=True)) as connection, connection.transaction():
        store = Store(connection)
        run = runs.begin_run(connection, {})
        trials_each = TRIALS // len(workloads)
        connection.query("PRAGMA cache_size = -1000000")
        for workload in workloads:
            kernel = store.add_kernel(machine, workload.line)
            schedule = spaces_for(workload, machine)[0].default
            samples = tuple(np.linspace(1, 2, 11))
            store.add_trial(kernel, run, Trial(schedule, Outcome.OK, "filler", samples, samples))
            verdict = Verdict(
                schedule,
                tuned_ms=1,
                default_ms=1,
                library="filler",
                library_ms=None,
                cache_mode=WARM,
            )
            store.add_verdict(kernel, run, verdict, trials_each)
            runs.submit_task(connection, run, kernel, count=1, budget=trials_each)
            runs.set_status(connection, run, kernel, Status.COMPLETED)
        columns = [row["name"] for row in connection.query("PRAGMA table_info(trials)")][1:]
        values = ("1 + abs(random() % 1000) / 1e3" if name == "ratio" else name for name in columns)
        copy = f"""INSERT INTO trials ({", ".join(columns)})
            SELECT {", ".join(values)} FROM trials WHERE id <= ?"""
        connection.query_many(copy, [(len(workloads),)] * (trials_each - 1))


def status_s(folder: Path) -> float:
    started = time.perf_counter()
    subprocess.run([*AUTOSCHED, "status"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def lookup_ms(db: Path, machine: Machine, workload: Conv2d) -> float:
    started = time.perf_counter()
    with open_lookup(db, machine) as lookup:
        lookup.choose(workload)
    return 1e3 * (time.perf_counter() - started)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--kernels", type=int, nargs="+", default=[1000, 25])
    options = parser.parse_args()
    started = time.time()
    machine = local_machine(options.threads)
    rows = []
    for count in options.kernels:
        db = fresh_folder(options.work / "large-db") / "kernels.db"
        workloads = [
            Conv2d(1, 16 + 8 * (n % 40), (7 + n // 40,) * 2, filters=64, kernel=(1, 1))
            for n in range(count)
        ]
        fill(db, machine, workloads)
        tuned = workloads[:_TIMED_LOOKUPS]
        absent = [replace(workload, filters=96) for workload in tuned]
        rows.append(
            {
                "kernels": count,
                "db_bytes": db.stat().st_size,
                "status_s": median(status_s(db.parent) for _ in range(5)),
                "tuned_ms": median(lookup_ms(db, machine, w) for w in tuned),
                "borrowed_ms": median(lookup_ms(db, machine, w) for w in absent),
            }
        )
        db.unlink()
    metrics = {f"status of {row['kernels']}": row["status_s"] for row in rows}
    publish("large-db", started, {"trials": TRIALS, "rows": rows}, metrics)


if __name__ == "__main__":
    main()
