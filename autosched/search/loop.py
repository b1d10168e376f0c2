"""Runs the tuning loop, on one device or on many of one kind.

Each device has one job at a time: a trial, or a kernel's finals. This thread alone proposes,
learns and writes the DB.

Reading guide: run.py keeps the books, kernel_search.py holds one kernel's study and its stopping
rules, costmodel_sampler.py proposes, budget.py picks the next kernel, finals.py keeps the
verdicts, and warm_start.py carries what was learned from one kernel to another. A runner builds,
checks and times; see measure/measurer.py.
"""

import logging
import math
import time
from collections import Counter, defaultdict, deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from autosched.db.turns import turn
from autosched.errors import AutoschedError
from autosched.measure.pool import Pool
from autosched.measure.records import Trial, Verdict
from autosched.measure.runner import FinalsError, OutOfTimeError, Runner
from autosched.search import budget
from autosched.search.kernel_search import KernelSearch
from autosched.search.run import TuningRun
from autosched.spaces.schedule import Schedule

_MOST_DEVICES = 512
_POLL_S = 0.25

_log = logging.getLogger(__name__)

_Result = Trial | Verdict | FinalsError


def tune_on(pool: Pool, run: TuningRun, deadline: float = math.inf) -> None:
    """Tunes until every kernel is done, or until the monotonic `deadline`."""
    run.resume(deadline)
    threads = ThreadPoolExecutor(_MOST_DEVICES)
    with threads, ExitStack() as turns, suppress(OutOfTimeError):
        _Loop(pool, run, deadline, threads, turns).work()
    run.leave_unfinished()


@dataclass(frozen=True)
class _Job:
    search: KernelSearch
    schedules: list[Schedule]
    finals_s: float | None = None  # It is None for a trial.

    @property
    def is_trial(self) -> bool:
        return self.finals_s is None

    def do(self, runner: Runner, best_ratio: float | None) -> _Result:
        if self.finals_s is None:
            return runner.measure(self.search.workload, self.schedules[0], best_ratio)
        try:
            return runner.finals(self.search.workload, self.schedules, self.finals_s)
        except FinalsError as error:
            return error


class _Loop:
    def __init__(
        self,
        pool: Pool,
        run: TuningRun,
        deadline: float,
        threads: ThreadPoolExecutor,
        turns: ExitStack,
    ) -> None:
        self._pool = pool
        self._run = run
        self._deadline = deadline
        self._threads = threads
        self._turns = turns
        self._queue: deque[_Job] = deque()
        self._running: dict[str, tuple[Future[_Result], _Job]] = {}  # By the runner's name.
        self._unlearned: defaultdict[KernelSearch, list[Trial]] = defaultdict(list)
        self._lost: dict[str, AutoschedError] = {}
        self._last_had_devices = time.monotonic()

    def work(self) -> None:
        while self._run.open or self._running:
            runners = self._usable_runners()
            # From here on, the time that is left is for finals.
            late = self._time_left_s() <= self._run.finals_reserve_s / max(1, len(runners))
            if late:
                self._drop_late_jobs()
            for name in runners.keys() - self._running.keys():
                if self._has_next_job(late=late):
                    self._start(name, runners[name])
            if self._running:
                if not self._pool.is_alone:
                    # Proposing now keeps the next free device from waiting for it.
                    self._has_next_job(late=late)
                self._collect()
            elif runners or self._time_left_s() <= 0:
                return
            else:
                time.sleep(_POLL_S)

    def _time_left_s(self) -> float:
        return self._deadline - time.monotonic()

    def _usable_runners(self) -> dict[str, Runner]:
        runners = {name: r for name, r in self._pool.runners().items() if name not in self._lost}
        if runners or self._running:
            self._last_had_devices = time.monotonic()
        elif time.monotonic() - self._last_had_devices >= self._pool.patience_s:
            cause = ""
            if self._lost:
                name, error = list(self._lost.items())[-1]
                cause = f" ({name}: {error})"
            raise AutoschedError(
                f"no {self._run.machine} is left to measure on{cause}. Finished trials are kept, "
                "and the same command resumes"
            )
        return runners

    def _drop_late_jobs(self) -> None:
        in_time = self._time_left_s() > 0
        self._queue = deque(job for job in self._queue if in_time and not job.is_trial)

    def _has_next_job(self, *, late: bool) -> bool:
        """Fills the queue if it is empty, and tells whether it now holds a job."""
        if not self._queue:
            self._learn()
            if self._run.open and self._time_left_s() > 0 and self._take_turn():
                self._plan(late=late)
        return bool(self._queue)

    def _learn(self) -> None:
        for search, trials in self._unlearned.items():
            if search in self._run.open:
                self._run.learn(search, trials)
        self._unlearned.clear()

    def _take_turn(self) -> bool:
        """Lets any other process that shares the DB and a lone device measure a batch first."""
        if not self._pool.is_alone:
            return True
        self._turns.close()
        db = self._run.store.connection.path
        return self._turns.enter_context(turn(db, self._run.machine, self._deadline))

    def _plan(self, *, late: bool) -> None:
        """Queues a batch or the finals, of the kernel with the fewest results still to come."""
        run = self._run
        jobs = [job for _, job in self._running.values()]
        in_finals = {job.search for job in jobs if not job.is_trial}
        under_way = Counter(job.search for job in jobs)
        budget.set_aside_negligible(run.kernel_ids)
        waiting = [
            search
            for search in run.open
            if search not in in_finals and (len(search.history) or not late)
        ]
        waiting.sort(key=lambda search: (-under_way[search], budget.priority(search)), reverse=True)
        for search in waiting:
            if not under_way[search]:
                run.catch_up(search)
            if search in run.open:
                self._plan_kernel(search, under_way[search], late=late)
            if self._queue or self._time_left_s() <= 0:
                return

    def _plan_kernel(self, search: KernelSearch, under_way: int, *, late: bool) -> None:
        if not late and under_way < search.trials_left and (batch := self._run.propose(search)):
            self._pool.prepare(search.workload, batch)
            self._queue.extend(_Job(search, [schedule]) for schedule in batch)
        elif not under_way and (late or search.stop_reason):
            if due := self._run.finals_due(search):
                self._queue.append(_Job(search, *due))
            else:
                self._run.finish(search, None)

    def _start(self, name: str, runner: Runner) -> None:
        job = self._queue.popleft()
        best_ratio = job.search.history.ratio_to_beat
        if self._pool.is_alone:
            # In this thread, Ctrl-C reaches the runner, and the device's failure ends the run.
            future: Future[_Result] = Future()
            future.set_result(job.do(runner, best_ratio))
        else:
            future = self._threads.submit(job.do, runner, best_ratio)
        self._running[name] = future, job

    def _collect(self) -> None:
        wait([future for future, _ in self._running.values()], _POLL_S, FIRST_COMPLETED)
        for name in [name for name, (future, _) in self._running.items() if future.done()]:
            future, job = self._running.pop(name)
            try:
                result = future.result()
            except AutoschedError as error:
                # That is no fault of the schedule: it is not recorded, and goes to another device.
                _log.warning(
                    "%s is no longer used, and its work goes to the others: %s", name, error
                )
                self._lost[name] = error
                self._queue.appendleft(job)
                continue
            if isinstance(result, Trial):
                self._run.record(job.search, result)
                self._unlearned[job.search].append(result)
            else:
                self._run.finish(job.search, result)
