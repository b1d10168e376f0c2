"""Measures throughput on a Dask cluster of 16 workers, with replayed measurements of 1 s each.

The scheduler, the workers and the tuning side are the real ones, on 127.0.0.1. Only the runner
inside each worker is replaced. It replays the A100 convolutions of the public logs.
"""

import contextlib
import multiprocessing
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from autosched.cluster import worker
from autosched.cluster.client import ClusterClient
from autosched.cluster.link import Address
from autosched.cluster.pool import ClusterPool
from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.devices.machine import Machine
from autosched.devices.target import Target
from autosched.measure.records import Trial, Verdict
from autosched.search.loop import tune_on
from autosched.search.replay import ReplayRunner
from autosched.search.run import TuningRun
from autosched.search.settings import Settings
from autosched.search.transfer import TransferSources
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload
from experiments import replays
from experiments.common import arguments, publish
from experiments.corpus import add_corpus_argument
from experiments.raw import ROOT

TRIALS = 32
KERNELS = 23


class SlowReplay(ReplayRunner):
    """Replays a recording, and takes a second for each measurement and for each kernel's finals."""

    def measure(self, workload: Workload, schedule: Schedule, best_ratio: float | None) -> Trial:
        time.sleep(1)
        return super().measure(workload, schedule, best_ratio)

    def finals(self, workload: Workload, finalists: Sequence[Schedule], seconds: float) -> Verdict:
        time.sleep(1)
        # This runner's own `measure` would wait again for each finalist.
        instant = ReplayRunner(self.machine, {workload: list(self._recorded[workload].values())})
        return instant.finals(workload, finalists, seconds)

    def adopt(self, images: object) -> None:
        """Does nothing, since a recording needs no machine code."""


def recorded(db: Path) -> tuple[Machine, replays.Recordings]:
    with closing(Connection(db, create=False)) as connection:
        machine, recordings = replays.recordings_of(Store(connection), "a100")
    direct = [workload for workload in recordings if replays.is_direct_convolution(workload)]
    return machine, {workload: recordings[workload] for workload in direct[:KERNELS]}


def serve(address: str, runner: SlowReplay) -> None:
    """Runs a real worker that offers the recording as its GPU."""
    worker._runner = lambda *_: contextlib.nullcontext(runner)  # type: ignore[assignment]
    offered = Target(runner.machine, most_tensor_bytes=2**40)
    worker._can_build = lambda: False
    worker.serve(Address(address), {"cuda:0": offered}, None, "127.0.0.1", lambda _: None)


@contextlib.contextmanager
def cluster(workers: int, runner: SlowReplay) -> Iterator[ClusterClient]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    listening = ["--host", address, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    scheduler = subprocess.Popen(
        [sys.executable, "-m", "dask", "scheduler", *listening], stderr=subprocess.DEVNULL, cwd=ROOT
    )
    processes = [
        multiprocessing.get_context("fork").Process(target=serve, args=(address, runner))
        for _ in range(workers)
    ]
    try:
        for process in processes:
            process.start()
        with closing(ClusterClient(Address(address))) as client:
            while len(client.offers()) < workers:
                time.sleep(0.2)
            yield client
    finally:
        for process in processes:
            process.kill()
        scheduler.kill()
        scheduler.wait()


def run_on(
    client: ClusterClient, machine: Machine, recordings: replays.Recordings, trials: int, seed: int
) -> tuple[float, float]:
    """Returns the measurements a second, finals included, and the best speed over the log's."""
    spaces = ReplayRunner(machine, recordings).spaces
    with replays.scratch_store() as store:
        started = time.perf_counter()
        run = TuningRun(
            dict.fromkeys(recordings, 1),
            machine,
            store,
            Settings(trials, early_stop=False, seed=seed),
            spaces=spaces,
        )
        tune_on(ClusterPool(client, machine, cold_bytes=0), run)
        rate = (len(run.new_trials) + len(recordings)) / (time.perf_counter() - started)
        best_speeds = []
        for search, kernel in run.kernel_ids.items():
            measured = list(store.trials(kernel).values())
            best_speeds.append(replays.speeds(measured, recordings[search.workload], trials)[-1])
        return rate, float(np.mean(best_speeds))


def main() -> None:
    parser = arguments(__doc__)
    add_corpus_argument(parser)
    parser.add_argument("--workers", type=int, nargs="+", default=[16])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    started = time.time()
    machine, recordings = recorded(replays.corpus_db(options))
    runner = SlowReplay(machine, recordings)
    seeds = range(options.seeds)
    # What one worker finds does not depend on the wait.
    serial = []
    for seed in seeds:
        instant = ReplayRunner(machine, recordings)
        speeds = replays.search(instant, recordings, TransferSources(), [TRIALS], seed)
        serial.append(speeds[:, -1].mean())
    rows = []
    for count in options.workers:
        with cluster(count, runner) as client:
            runs = [run_on(client, machine, recordings, TRIALS, seed) for seed in seeds]
        rate, best = np.mean(runs, axis=0).tolist()
        rows.append({"workers": count, "a_second": rate, "best": best})
    result = {"trials": TRIALS, "best_alone": float(np.mean(serial)), "rows": rows}
    metrics = {f"rate with {row['workers']}": row["a_second"] for row in rows}
    publish("scaling", started, result, metrics)


if __name__ == "__main__":
    main()
