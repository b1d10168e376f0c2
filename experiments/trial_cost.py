"""Shows that the cost of a trial stays flat over 1,000 trials of one kernel."""

import sqlite3
import time
from contextlib import closing

import numpy as np

from autosched.workloads.conv2d import Conv2d
from experiments.common import arguments, publish, tune_alone

_STRETCH = 200


def main() -> None:
    options = arguments(__doc__).parse_args()
    started = time.time()
    folder = options.work / f"trial-cost-{options.threads}"
    workload = Conv2d(1, 256, (14, 14), 1024, (1, 1))
    tune_alone(workload, folder, "--no-early-stop", "--threads", options.threads)
    with closing(sqlite3.connect(folder / "kernels.db")) as db:
        rows = db.execute("SELECT created, anchor_ms FROM trials").fetchall()
    created, anchors = np.array(rows).T
    stretches = [slice(first, first + _STRETCH) for first in range(0, len(created), _STRETCH)]
    costs = [float(np.diff(created[part]).mean()) for part in stretches]
    result = {
        "threads": options.threads,
        "stretch": _STRETCH,
        "s_a_trial": costs,
        # These show the machine's own drift.
        "anchor_ms": [float(np.median(anchors[part])) for part in stretches],
    }
    publish("trial-cost", started, result, {"first": costs[0], "last": costs[-1]})


if __name__ == "__main__":
    main()
