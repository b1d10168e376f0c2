"""Turns the public logs into recordings, and runs the real tuning loop on them."""

import argparse
import math
import multiprocessing
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from autosched.costmodel.prior import Prior
from autosched.db.connection import Connection
from autosched.db.store import IMPORTED, Store
from autosched.devices.host import usable_cores
from autosched.devices.machine import Machine
from autosched.devices.precision import STRICTEST
from autosched.lookup.choose import Lookup
from autosched.lookup.known_devices import machines_named
from autosched.measure.pool import LoneDevice
from autosched.measure.records import Outcome, Trial
from autosched.search.costmodel_sampler import CostModelSampler
from autosched.search.history import History
from autosched.search.loop import tune_on
from autosched.search.replay import ReplayRunner
from autosched.search.run import TuningRun
from autosched.search.settings import Settings
from autosched.search.transfer import TransferSources
from autosched.search.warm_start import WarmStart
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from experiments.common import AUTOSCHED, fresh_folder
from experiments.corpus import FOLDERS

LEAST_RECORDS = 100
TOP_PICKS = 5

_EVERY_RECORD = 10**9

Result = TypeVar("Result")
_task: Callable[[int], Any]
Recordings = dict[Workload, list[Trial]]


def on_every_core(task: Callable[[int], Result], count: int) -> list[Result]:
    """Returns `task` of 0, 1 and so on. It runs in forks, so that it may be a closure."""
    global _task
    _task = task
    with multiprocessing.get_context("fork").Pool(usable_cores()) as pool:
        return pool.map(_do, range(count), chunksize=1)


def _do(number: int) -> Any:
    return _task(number)


def corpus_db(options: argparse.Namespace) -> Path:
    """Returns a DB of the logs, which it imports once as a user would."""
    folder = options.work / "corpus"
    if not (folder / "complete").exists():
        fresh_folder(folder)
        for device, parts in FOLDERS.items():
            logs = [str(options.corpus.resolve() / part) for part in parts]
            subprocess.run(
                [*AUTOSCHED, "import", *logs, "--device", device], cwd=folder, check=True
            )
        (folder / "complete").touch()
    return Path(folder / "kernels.db")


def is_direct_convolution(workload: Workload) -> bool:
    return isinstance(workload, Conv2d) and not workload.depthwise


def recorded_trial(schedule: Schedule, ms: float) -> Trial:
    """Returns a trial whose anchor took 1 ms, so that its ratio is its time."""
    return Trial(schedule, Outcome.OK, samples_ms=(ms,), anchor_samples_ms=(1.0,))


def recordings_of(store: Store, alias: str) -> tuple[Machine, Recordings]:
    """Returns a device's machine, and the trials of each workload with enough timed records.

    A schedule that was timed more than once takes its median.
    """
    (machine,) = machines_named(alias, store)
    recordings = {}
    for workload, kernel in reversed(Lookup(store, machine).records.items()):
        times: dict[Schedule, list[float]] = {}
        for schedule, ms in store.of_origin(IMPORTED).ratios(kernel, _EVERY_RECORD):
            if ms:
                times.setdefault(schedule, []).append(ms)
        if sum(map(len, times.values())) >= LEAST_RECORDS:
            recordings[workload] = [
                recorded_trial(schedule, float(np.median(ms))) for schedule, ms in times.items()
            ]
    return machine.allowing(STRICTEST), recordings


@contextmanager
def scratch_store() -> Iterator[Store]:
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Connection(Path(folder, "replay.db"), create=True)) as connection,
    ):
        connection.query("PRAGMA synchronous = OFF")
        connection.query("PRAGMA journal_mode = MEMORY")
        connection.query("PRAGMA locking_mode = EXCLUSIVE")
        yield Store(connection, ReplayRunner.origin)


def speeds(trials: Sequence[Trial], recorded: Sequence[Trial], length: int) -> np.ndarray:
    """Returns the best speed so far over the log's best, after each of `length` measurements."""
    best = min(trial.ratio or math.inf for trial in recorded)
    found = np.maximum.accumulate([best / (trial.ratio or math.inf) for trial in trials[:length]])
    return np.pad(found, (0, length - len(found)), mode="edge")


def search(
    runner: ReplayRunner,
    recordings: Recordings,
    sources: TransferSources,
    budgets: Sequence[int],
    seed: int,
) -> np.ndarray:
    """Tunes the recordings, and returns the speeds by kernel and measurement.

    Every kernel spends one budget before any gets the next.
    """
    with scratch_store() as store:
        for trials in budgets:
            settings = Settings(trials, early_stop=False, seed=seed)
            run = TuningRun(
                dict.fromkeys(recordings, 1),
                runner.machine,
                store,
                settings,
                spaces=runner.spaces,
                sources=sources,
            )
            tune_on(LoneDevice(runner), run)
        found = (list(store.trials(kernel).values()) for kernel in run.kernel_ids.values())
        return np.array(
            [
                speeds(trials, recorded, budgets[-1])
                for trials, recorded in zip(found, recordings.values(), strict=True)
            ]
        )


def top_picks(
    runner: ReplayRunner, recordings: Recordings, priors: Mapping[str, Prior], seed: int
) -> np.ndarray:
    """Returns the speeds by kernel of the sampler's first picks, made before any is measured."""
    ranker_of = WarmStart(seed, TransferSources(dict(priors))).ranker_of
    rows = []
    for workload, recorded in recordings.items():
        spaces = runner.spaces(workload, runner.machine)
        sampler = CostModelSampler(spaces, History(), seed, ranker_of)
        trials = [runner.measure(workload, pick, None) for pick in sampler.diverse(TOP_PICKS)]
        rows.append(speeds(trials, recorded, TOP_PICKS))
    return np.array(rows)


def random_picks(recordings: Recordings, length: int) -> np.ndarray:
    """Returns the exact expected speeds of picks without repeats, by kernel and measurement."""
    rows = []
    for recorded in recordings.values():
        times = np.sort([trial.ratio or math.inf for trial in recorded])
        # For each n, these are the records outside the n fastest, and the odds that none of
        # those n has been picked.
        slower = len(times) - np.arange(len(times) + 1)
        missed = np.ones(len(times) + 1)
        row = []
        for done in range(length):
            if done < len(times):
                missed = missed * np.maximum(slower - done, 0) / (len(times) - done)
            row.append(-np.diff(missed) @ (times[0] / times))
        rows.append(row)
    return np.array(rows)
