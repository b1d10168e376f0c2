"""Tunes four kernels with MetaSchedule and with autosched, and times the winners side by side.

MetaSchedule takes about half an hour, so its results are kept in the work folder and reused.
It needs the `metaschedule` extra.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import tvm

from autosched.measure.answer import random_tensors
from autosched.measure.timing import interleave, steady_times, timer_of
from autosched.workloads.conv2d import Conv2d
from experiments import metaschedule_baseline
from experiments.common import arguments, tune_alone, tuned_call


def baseline(name: str, threads: int, folder: Path) -> tuple[Callable[[], object], float]:
    """A call of MetaSchedule's best kernel, and the seconds that it took to find."""
    if not (folder / "run.json").exists():
        command = [sys.executable, metaschedule_baseline.__file__, name, str(threads), str(folder)]
        subprocess.run(command, check=True, stdout=sys.stderr)
    run, rng = json.loads((folder / "run.json").read_text()), np.random.default_rng(0)
    function = tvm.runtime.load_module(str(folder / "best.so"))["main"]
    tensors = [tvm.runtime.tensor(rng.random(shape, np.float32)) for shape in run["shapes"]]
    return lambda: function(*tensors), run["wall_s"]


def main() -> None:
    options = arguments(__doc__).parse_args()
    threads, speedups, shares = options.threads, [], []
    # MetaSchedule's kernels have a parallel loop even when they are tuned for one thread.
    os.environ["TVM_NUM_THREADS"] = str(threads)
    for name, sizes in metaschedule_baseline.KERNELS.items():
        channels, size, filters, kernel, stride, pad = sizes
        workload = Conv2d(
            1,
            channels,
            (size, size),
            filters,
            (kernel, kernel),
            (stride, stride),
            (1, 1),
            (pad,) * 4,
        )
        theirs, their_s = baseline(
            name, threads, options.work / "metaschedule" / f"{name}-{threads}"
        )
        folder = options.work / "autosched" / f"{name}-{threads}"
        run = tune_alone(workload, folder, "--trials", 256, "--threads", threads)
        ours = tuned_call(workload, random_tensors(workload), folder / "kernels.db", threads)
        ms = steady_times(interleave({"ours": timer_of(ours), "theirs": timer_of(theirs)}, 5))
        speedups.append(ms["theirs"] / ms["ours"])
        shares.append((run.wall_s, their_s))
        print(
            f"{name}: {ms['ours']:.2f} ms after {run.wall_s:.0f} s ({run.result['new_trials']} "
            f"trials); MetaSchedule {ms['theirs']:.2f} ms after {their_s:.0f} s; "
            f"{speedups[-1]:.2f}x"
        )
    our_s, their_s = np.sum(shares, axis=0)
    print(
        f"geometric mean {geometric_mean(speedups):.2f}x, in {our_s / their_s:.1%} of the wall time"
    )


if __name__ == "__main__":
    main()
