"""The tuning loop on many devices of one kind, each with one candidate at a time.

This thread alone proposes, learns and writes the DB. The others only wait for their device.
"""

import logging
import math
import time
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from autosched.errors import AutoschedError
from autosched.measure.runner import FinalsError, Pool, Runner
from autosched.search import budget
from autosched.search.kernel_search import KernelSearch
from autosched.search.run import TuningRun
from autosched.spaces.schedule import Schedule

_MOST_DEVICES = 512
_POLL_S = 0.25

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Job:
    search: KernelSearch
    schedules: list[Schedule]
    finals_s: float | None = None  # None for a trial.

    def do(self, runner: Runner, best_ratio: float | None) -> Any:
        if self.finals_s is None:
            return runner.measure(self.search.workload, self.schedules[0], best_ratio)
        try:
            return runner.finals(self.search.workload, self.schedules, self.finals_s)
        except FinalsError as error:
            return error


def tune_across(pool: Pool, run: TuningRun, deadline: float = math.inf) -> None:
    """Until every kernel is done, or until the monotonic `deadline`."""
    run.resume(deadline)
    with ThreadPoolExecutor(_MOST_DEVICES) as threads:
        _Dispatcher(pool, run, threads).work(deadline)
    run.leave_unfinished()


class _Dispatcher:
    def __init__(self, pool: Pool, run: TuningRun, threads: ThreadPoolExecutor) -> None:
        self._pool, self._run, self._threads = pool, run, threads
        self._queue: deque[_Job] = deque()
        self._busy: dict[str, tuple[Future[Any], _Job]] = {}
        self._lost: dict[str, AutoschedError] = {}
        self._last_had_devices = time.monotonic()

    def work(self, deadline: float) -> None:
        while self._run.open or self._busy:
            now, runners = time.monotonic(), self._usable_runners()
            late = now >= deadline - self._run.finals_reserve_s / max(1, len(runners))
            if late:
                self._queue = deque(
                    job for job in self._queue if job.finals_s is not None and now < deadline
                )
            for name in runners.keys() - self._busy.keys():
                if self._queue or (now < deadline and self._plan(late=late)):
                    job = self._queue.popleft()
                    started = self._threads.submit(
                        job.do, runners[name], job.search.history.ratio_to_beat
                    )
                    self._busy[name] = started, job
            if self._busy:
                # Proposing now keeps the next free device from waiting for it.
                if not self._queue and now < deadline:
                    self._plan(late=late)
                wait([future for future, _ in self._busy.values()], _POLL_S, FIRST_COMPLETED)
                for name in [name for name, (future, _) in self._busy.items() if future.done()]:
                    self._collect(name)
            elif runners or now >= deadline:
                return
            else:
                time.sleep(_POLL_S)

    def _usable_runners(self) -> dict[str, Runner]:
        runners = {name: r for name, r in self._pool.runners().items() if name not in self._lost}
        if runners or self._busy:
            self._last_had_devices = time.monotonic()
        elif time.monotonic() - self._last_had_devices >= self._pool.patience_s:
            cause = "".join(f" ({name}: {error})" for name, error in list(self._lost.items())[-1:])
            raise AutoschedError(
                f"no {self._run.machine} is left to measure on{cause}. Finished trials are kept, "
                "and the same command resumes"
            )
        return runners

    def _plan(self, *, late: bool) -> bool:
        """Queues the next jobs, of the kernel with the fewest results still to come."""
        run, under_way = self._run, dict.fromkeys(self._run.open, 0)
        for job in (*self._queue, *(job for _, job in self._busy.values())):
            if job.search in under_way:
                under_way[job.search] += 1 if job.finals_s is None else 10**9
        budget.set_aside_negligible(run.kernel_ids)
        for search in sorted(
            under_way, key=lambda s: (-under_way[s], budget.priority(s)), reverse=True
        ):
            if not late and not len(search.history):
                run.catch_up(search)
            if not late and under_way[search] < search.trials_left:
                batch = run.propose(search)
                self._pool.prepare(search.workload, batch)
                self._queue.extend(_Job(search, [schedule]) for schedule in batch)
            if (
                not self._queue
                and not under_way[search]
                and (search.stop_reason or (late and len(search.history)))
            ):
                if due := run.finals_due(search):
                    self._queue.append(_Job(search, *due))
                else:
                    run.finish(search, None)
            if self._queue:
                return True
        return False

    def _collect(self, name: str) -> None:
        future, job = self._busy.pop(name)
        try:
            result = future.result()
        except AutoschedError as error:
            # That is no fault of the schedule: it is not recorded, and goes to another device.
            _log.warning("%s is no longer used, and its work goes to the others: %s", name, error)
            self._lost[name] = error
            self._queue.appendleft(job)
            return
        if job.finals_s is not None:
            self._run.finish(job.search, result)
            return
        self._run.record(job.search, result)
        if job.search in self._run.open:
            self._run.learn(job.search, [result])
