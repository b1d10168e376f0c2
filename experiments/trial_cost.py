"""Shows that the cost of a trial stays flat over 1,000 trials of one kernel."""

import sqlite3
from contextlib import closing

import numpy as np

from autosched.workloads.conv2d import Conv2d
from experiments.common import arguments, tune_alone


def main() -> None:
    options = arguments(__doc__).parse_args()
    folder = options.work / f"trial-cost-{options.threads}"
    workload = Conv2d(1, 256, (14, 14), 1024, (1, 1))
    run = tune_alone(workload, folder, "--no-early-stop", "--threads", options.threads)
    with closing(sqlite3.connect(folder / "kernels.db")) as db:
        created, anchors = np.array(
            db.execute("SELECT created, anchor_ms FROM trials").fetchall()
        ).T
    print(f"{workload.name}: {run.wall_s:.0f} s, {run.peak_bytes / 1e9:.2f} GB at the peak")
    print("trials      s a trial   anchor ms (the machine's own drift)")
    for first in range(0, len(created), 200):
        part = slice(first, first + 200)
        each, anchor = np.diff(created[part]).mean(), np.median(anchors[part])
        print(f"{first + 1:4}-{first + 200:<6} {each:.3f}       {anchor:.3f}")


if __name__ == "__main__":
    main()
