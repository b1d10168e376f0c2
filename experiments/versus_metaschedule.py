"""Tunes kernels alone with MetaSchedule and with autosched, and races the winners.

MetaSchedule takes long, so its kernels stay in the work folder and are used again.
It needs the `metaschedule` extra.
"""

import argparse
import json
import os
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import median
from sys import stderr

import numpy as np

from autosched.measure.reference import random_tensors
from autosched.workloads.conv2d import Conv2d
from experiments import contenders, raw
from experiments.common import arguments, fresh_folder, tune_alone
from experiments.figures.races import NO_WINOGRAD, OURS
from experiments.race import Entry, Track, check_answers, hide_pytorch

KERNELS = {
    "3x3-64-at-56": Conv2d(1, 64, (56, 56), 64, (3, 3), padding=(1, 1, 1, 1)),
    "1x1-1024-to-256-at-14": Conv2d(1, 1024, (14, 14), 256, (1, 1)),
    "3x3-512-at-7": Conv2d(1, 512, (7, 7), 512, (3, 3), padding=(1, 1, 1, 1)),
    "7x7-stem": Conv2d(1, 3, (224, 224), 64, (7, 7), stride=(2, 2), padding=(3, 3, 3, 3)),
}

_OUR_TRIALS = 256
_RACE_S = 4


def their_kernel(conv: Conv2d, data: np.ndarray, record: Path, threads: int) -> Entry:
    """Returns the kernel that MetaSchedule left at a checkpoint."""
    hide_pytorch()
    # Its kernels have a parallel loop even when they are tuned for one thread.
    os.environ["TVM_NUM_THREADS"] = str(threads)
    import tvm

    function = tvm.runtime.load_module(str(record.with_suffix(".so")))["main"]
    arrays = data, np.load(record.with_suffix(".npy")), np.zeros(conv.output_shape, np.float32)
    tensors = [tvm.runtime.tensor(array) for array in arrays]

    def call() -> object:
        function(*tensors)
        return tensors[-1]

    return Entry(call)


def their_records(name: str, options: argparse.Namespace) -> list[Path]:
    """Returns the record of each checkpoint, after a search if none has reached the last."""
    folder = options.work / "metaschedule" / f"{name}-{options.threads}"
    if not (folder / f"{options.trials}.json").exists():
        from experiments import metaschedule_baseline

        with redirect_stdout(stderr):
            metaschedule_baseline.tune(
                KERNELS[name], options.threads, options.trials, fresh_folder(folder)
            )
    return sorted(folder.glob("[0-9]*.json"), key=lambda path: int(path.stem))


def compare(name: str, track: Track, options: argparse.Namespace) -> raw.Result:
    conv = KERNELS[name]
    threads = options.threads
    tensors = random_tensors(conv)
    outputs = {}
    tunings = {}
    for record in their_records(name, options):
        who = f"MetaSchedule {record.stem}"
        tunings[who] = json.loads(record.read_text())
        outputs[who] = track.enter(who, their_kernel, conv, tensors["data"], record, threads)
    variants: dict[str, list[str]] = {OURS: []}
    if conv.kernel == (3, 3):
        variants[NO_WINOGRAD] = ["--no-winograd"]
    for variant, flags in variants.items():
        folder = options.work.resolve() / "autosched" / f"{name}-{threads}{''.join(flags)}"
        run = tune_alone(conv, folder, "--trials", _OUR_TRIALS, "--threads", threads, *flags)
        tunings[variant] = {"trials": run.result["new_trials"], "wall_s": run.wall_s}
        db = folder / "kernels.db"
        build = partial(contenders.tuned_kernel, winograd=variant == OURS)
        outputs[variant] = track.enter(variant, build, conv, tensors, db, threads)
    race = check_answers(outputs, conv.reference(tensors)) | track.race(list(outputs), _RACE_S)
    for who, tuning in tunings.items():
        print(f"{conv.name}: {who} takes {median(race['ms'][who]):.3f} ms after {tuning}")
    return {"name": conv.name, "threads": threads, "tuning": tunings, "race": race}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("names", nargs="*", default=list(KERNELS))
    parser.add_argument("--trials", type=int, default=256, help="for MetaSchedule")
    options = parser.parse_args()
    for name in options.names:
        # No contender's process is left suspended through the next kernel's long search.
        with Track(options.threads) as track:
            result = compare(name, track, options)
        raw.save(f"metaschedule-{name}-{options.threads}", result, ("xgboost-cpu",))


if __name__ == "__main__":
    main()
