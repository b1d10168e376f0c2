"""The tuning loop.

Reading guide: `Tuner.run` and `Tuner._step` are the whole of it. kernel.py holds one kernel's
study and its stopping rules, costmodel_sampler.py proposes, budget.py picks the next kernel, and
experience.py carries what was learned from one kernel to another. A runner builds, checks and
times; see measure/bench.py.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict

from autosched.db import runs
from autosched.db.store import MEASURED, Store
from autosched.db.turns import turn
from autosched.devices.cpu import Machine
from autosched.measure.runner import FinalsError, Runner
from autosched.results import Progress, Status, StopReason, Trial
from autosched.search import budget
from autosched.search.experience import Experience
from autosched.search.kernel import KernelSearch
from autosched.search.settings import Settings
from autosched.spaces.registry import spaces_for
from autosched.spaces.space import Space
from autosched.workloads.base import Workload

_MOST_FAILURES_IN_A_ROW = 12

_log = logging.getLogger(__name__)


class Tuner:
    def __init__(
        self,
        counts: Mapping[Workload, int],
        runner: Runner,
        store: Store,
        settings: Settings,
        on_progress: Callable[[Progress], None] = lambda _: None,
        spaces: Callable[[Workload, Machine], Sequence[Space]] = spaces_for,
    ) -> None:
        self.runner, self.store, self.settings = runner, store, settings
        self.new_trials: list[Trial] = []
        self._on_progress = on_progress
        self._experience = Experience(settings.seed)
        patiences = budget.patiences([count * w.flops for w, count in counts.items()])
        self._open = [
            KernelSearch(
                spaces(w, runner.machine), count, patience, settings, self._experience.ranker
            )
            for (w, count), patience in zip(counts.items(), patiences, strict=True)
        ]
        self._newest_trial = dict.fromkeys(self._open, 0)
        self._failures_in_a_row = dict.fromkeys(self._open, 0)
        self._begun: set[KernelSearch] = set()
        self.kernel_ids: dict[KernelSearch, int] = {}
        with store.connection.transaction():
            self._run = runs.begin_run(store.connection, asdict(settings))
            for search in self._open:
                kernel = store.add_kernel(runner.machine, search.workload.line)
                runs.submit_task(store.connection, self._run, kernel, search.count, settings.trials)
                self.kernel_ids[search] = kernel

    def run(self, deadline: float = math.inf) -> None:
        """Tunes until every kernel is done, or until the monotonic `deadline`."""
        self._experience.recall(self.store, self.runner.machine, [s.workload for s in self._open])
        for search in self._open:
            self._catch_up(search)
        while self._open and time.monotonic() < deadline:
            reserve = budget.finals_reserve_s(
                self.settings.time_budget_s, len(self.kernel_ids), len(self._begun)
            )
            late = time.monotonic() >= deadline - reserve
            waiting = [s for s in self._open if len(s.history) or not late]
            if not waiting:
                break
            budget.set_aside_negligible(self.kernel_ids)
            search = max(waiting, key=budget.priority)
            with turn(self.store.connection.path, self.runner.machine, deadline) as granted:
                if not granted:
                    break
                self._catch_up(search)
                if search.stop_reason or late:
                    self._finish(search, search.stop_reason or StopReason.TIME)
                else:
                    self._step(search, deadline - reserve)
        self._leave_unfinished()

    def _step(self, search: KernelSearch, deadline: float) -> None:
        if search not in self._begun:
            self._begun.add(search)
            self._set_status(search, Status.TUNING)
        workload, history, trials = search.workload, search.history, []
        batch = search.propose(self._experience.hints(search.spaces))
        self.runner.prepare(workload, batch)
        for schedule in batch:
            trial = self.runner.measure(workload, schedule, history.best_ratio)
            trial_id = self.store.add_trial(self.kernel_ids[search], self._run, trial)
            self._newest_trial[search] = trial_id
            search.tell(trial)
            trials.append(trial)
            self._note(search, trial)
            if time.monotonic() >= deadline:
                break
        self._learn(search, trials)
        if self._failures_in_a_row[search] >= _MOST_FAILURES_IN_A_ROW and not history.best_ratio:
            self._fail(search, f"its first {_MOST_FAILURES_IN_A_ROW} schedules all failed")

    def _catch_up(self, search: KernelSearch) -> None:
        """Takes in the trials of earlier runs, and of any process that shares the DB."""
        found = self.store.trials(self.kernel_ids[search], after=self._newest_trial[search])
        self._newest_trial[search] = max(found, default=self._newest_trial[search])
        trials = [t for t in found.values() if any(t.schedule in s for s in search.spaces)]
        for trial in trials:
            search.tell(trial)
        if trials:
            self._learn(search, trials)

    def _learn(self, search: KernelSearch, trials: Sequence[Trial]) -> None:
        self._experience.learn(search.spaces, trials)
        # One trial is the default schedule, which tells a neighbour nothing.
        if len(search.history) > 1:
            for best in search.history.leaders(1):
                self._experience.set_best(search.workload, best)

    def _finish(self, search: KernelSearch, reason: StopReason) -> None:
        kernel, trials = self.kernel_ids[search], len(search.history)
        earlier, weighed = self.store.verdict(kernel) or (None, -1)
        if weighed < trials:
            finalists = search.finalists(earlier.winner if earlier else None)
            seconds = budget.finals_seconds(self.settings.time_budget_s, len(self.kernel_ids))
            if search.negligible:
                seconds /= 10
            try:
                verdict = self.runner.finals(search.workload, finalists, seconds)
            except FinalsError as error:
                self._fail(search, str(error))
                return
            self.store.add_verdict(kernel, self._run, verdict, trials)
            if (
                verdict.library_ms is None
                and search.workload.comparable
                and self.runner.origin == MEASURED
            ):
                _log.warning("%s: the library was %s", search.workload.name, verdict.library)
        self._close(search, Status.COMPLETED, reason)

    def _fail(self, search: KernelSearch, cause: str) -> None:
        _log.warning("%s could not be tuned: %s", search.workload.name, cause)
        self._close(search, Status.FAILED)

    def _leave_unfinished(self) -> None:
        if unmeasured := [search for search in self._open if not search.history.best_ratio]:
            _log.warning(
                "the time budget ended before %d of the %d kernels were measured; they keep the "
                "default schedule until the same command is run again",
                *(len(unmeasured), len(self.kernel_ids)),
            )
        with self.store.connection.transaction():
            for search in self._open:
                measured = search.history.best_ratio
                self._set_status(search, Status.COMPLETED if measured else Status.INTERRUPTED)

    def end(self) -> None:
        """Marks whatever is still open as interrupted, even if this process lives on."""
        runs.end_run(self.store.connection, self._run)

    def _close(self, search: KernelSearch, status: Status, why: StopReason | None = None) -> None:
        self._set_status(search, status)
        self._open.remove(search)
        self._begun.discard(search)
        self._report(search, finished=why or status)

    def _set_status(self, search: KernelSearch, status: Status) -> None:
        runs.set_status(self.store.connection, self._run, self.kernel_ids[search], status)

    def _note(self, search: KernelSearch, trial: Trial) -> None:
        self.new_trials.append(trial)
        self._failures_in_a_row[search] = 0 if trial.ratio else self._failures_in_a_row[search] + 1
        if not trial.ratio:
            name = search.workload.name
            _log.warning("%s: a candidate failed (%s): %s", name, trial.outcome, trial.detail)
        self._report(search)

    def _report(self, search: KernelSearch, finished: str | None = None) -> None:
        self._on_progress(
            Progress(
                kernel=search.workload.name,
                kernel_trials=len(search.history),
                finished=finished,
                kernels_done=len(self.kernel_ids) - len(self._open),
                kernels=len(self.kernel_ids),
                trials_done=len(self.new_trials),
                trials_left=sum(waiting.expected_trials_left for waiting in self._open),
            )
        )
