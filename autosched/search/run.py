"""Keeps the books of one run over many kernels, for the loop that drives it."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from autosched.backends.registry import SpacesFor, backend_of, portable_spaces_for, spaces_for
from autosched.db import runs
from autosched.db.store import Store
from autosched.devices.machine import Machine
from autosched.measure.records import COLD, WARM, Status, StopReason, Trial, Verdict
from autosched.measure.runner import FinalsError
from autosched.search import budget
from autosched.search.finals import Finals
from autosched.search.kernel_search import KernelSearch
from autosched.search.leaders import RANKED_LEADERS
from autosched.search.progress import Progress
from autosched.search.settings import Settings
from autosched.search.transfer import TransferSources
from autosched.search.warm_start import WarmStart
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload

_MOST_FAILURES_IN_A_ROW = 12
_RETIMED = "timed again"
_RESUMING_SHARE = 0.25  # Reading earlier runs may take this share of the time that is left.
_NEGLIGIBLE_FINALS_DIVISOR = 10  # The finals of a negligible kernel are so many times shorter.
# An idle machine disturbs a trial now and then.
_USUAL_BUSY_TRIALS = 1
_USUAL_BUSY_SHARE = 0.05

_log = logging.getLogger(__name__)


class TuningRun:
    def __init__(
        self,
        counts: Mapping[Workload, int],
        machine: Machine,
        store: Store,
        settings: Settings,
        on_progress: Callable[[Progress], None] = lambda _: None,
        spaces: SpacesFor = spaces_for,
        sources: TransferSources | None = None,
        cold: bool = False,
    ) -> None:
        self.machine = machine
        self.settings = settings
        self.new_trials: list[Trial] = []
        self._on_progress = on_progress
        self.warm_start = WarmStart(settings.seed, sources or TransferSources())
        patiences = budget.patiences([count * w.flops for w, count in counts.items()])
        if settings.nnfusion:
            spaces = portable_spaces_for
        self.open = [
            KernelSearch(
                spaces(workload, machine),
                count=count,
                patience=patience,
                settings=settings,
                ranker_of=self.warm_start.ranker_of,
                cache_mode=COLD if cold and workload.constants else WARM,
                sampler=sampler,
            )
            for (workload, count), patience, sampler in zip(
                counts.items(), patiences, settings.optuna_samplers(len(counts)), strict=True
            )
        ]
        self._newest_trial = dict.fromkeys(self.open, 0)
        self._failures_in_a_row = dict.fromkeys(self.open, 0)
        self._begun: set[KernelSearch] = set()
        self.kernel_ids: dict[KernelSearch, int] = {}
        with store.connection.transaction():
            self.id = runs.begin_run(store.connection, settings.as_dict())
            for search in self.open:
                kernel = store.add_kernel(machine, search.workload.line)
                trials = store.budget(kernel) if settings.retime else settings.trials
                runs.submit_task(store.connection, self.id, kernel, search.count, trials)
                self.kernel_ids[search] = kernel
        modes = {kernel: search.cache_mode for search, kernel in self.kernel_ids.items()}
        self.store = store.allowed_on(machine).in_modes(modes)
        self.finals = Finals(self.store, self.id)

    def resume(self, deadline: float = math.inf) -> None:
        """Reads earlier runs. Kernels that there is no time for catch up when their turn comes."""
        now = time.monotonic()
        enough = now + _RESUMING_SHARE * (deadline - now)
        if self.settings.retime:
            self._keep_only_finals()
        else:
            workloads = [search.workload for search in self.open]
            self.warm_start.recall(self.store.in_mode(None), self.machine, workloads, resuming=True)
        for search in self.open:
            if time.monotonic() < enough:
                self.catch_up(search)

    def _keep_only_finals(self) -> None:
        """Ends every search before it begins, and drops the kernels that have no winner."""
        timed: dict[KernelSearch, float] = {}
        for search in self.open:
            kernel = self.kernel_ids[search]
            verdict, _ = self.store.verdict(kernel) or (None, 0)
            if verdict:
                search.stop(verdict.stop_reason or StopReason.TIME)
                timed[search] = verdict.created or 0
            elif self.store.best_trial(kernel):
                search.stop(StopReason.TIME)
                timed[search] = 0
        untuned = [search for search in self.open if search not in timed]
        if untuned:
            _log.warning(
                "%d of the %d kernels have no winner to time again; tune them without --retime, "
                "or give the --cache and --threads that they were tuned with",
                len(untuned),
                len(self.open),
            )
        self._leave(untuned)
        # The oldest go first, so that runs with a time budget get through them all.
        self.open = sorted(timed, key=timed.__getitem__)

    def catch_up(self, search: KernelSearch) -> None:
        """Takes in the trials of earlier runs, and of any process that shares the DB."""
        found = self.store.trials(self.kernel_ids[search], after=self._newest_trial[search])
        self._newest_trial[search] = max(found, default=self._newest_trial[search])
        trials = [t for t in found.values() if any(t.schedule in s for s in search.spaces)]
        for trial in trials:
            search.tell(trial)
        if trials and not self.settings.retime:
            self.learn(search, trials)

    @property
    def finals_reserve_s(self) -> float:
        return budget.finals_reserve_s(
            self.settings.time_budget_s,
            len(self.kernel_ids),
            self._begun,
            backend_of(self.machine).finals_set_up_s,
        )

    def propose(self, search: KernelSearch) -> list[Schedule]:
        if search not in self._begun:
            self._begun.add(search)
            self._set_status(search, Status.TUNING)
            # The winner of the other cache mode is a good first guess.
            other = self.store.in_mode(None).best_schedule(self.kernel_ids[search])
            if other and not len(search.history):
                self.warm_start.try_first(search.workload, other)
        return search.propose(self.warm_start.hints(search.spaces))

    def record(self, search: KernelSearch, trial: Trial) -> None:
        trial = replace(search.with_prediction(trial), cache_mode=search.cache_mode)
        self._newest_trial[search] = self.store.add_trial(self.kernel_ids[search], self.id, trial)
        search.tell(trial)
        search.has_new_trials = True
        self.new_trials.append(trial)
        if trial.ratio:
            self._failures_in_a_row[search] = 0
        else:
            self._failures_in_a_row[search] += 1
            _log.warning(
                "%s: a candidate failed (%s): %s", search.workload.name, trial.outcome, trial.detail
            )
        self._report(search)

    def learn(self, search: KernelSearch, trials: Sequence[Trial]) -> None:
        if search.history.has_quiet_trials:
            trials = [trial for trial in trials if not trial.busy]
        self.warm_start.learn(search.spaces, trials)
        # One trial is no search, and tells a neighbour nothing.
        if len(search.history) > 1:
            self.warm_start.set_leaders(search.workload, search.history.leaders(RANKED_LEADERS))
        if (
            self._failures_in_a_row[search] >= _MOST_FAILURES_IN_A_ROW
            and not search.history.best_ratio
        ):
            self._fail(search, f"its first {_MOST_FAILURES_IN_A_ROW} schedules all failed")

    def finals_due(self, search: KernelSearch) -> tuple[list[Schedule], float] | None:
        """Returns the finalists and their seconds, unless a stored verdict stands."""
        finalists = self.finals.finalists(search, self.kernel_ids[search])
        if finalists is None:
            return None
        seconds = budget.finals_seconds(self.settings.time_budget_s, len(self.kernel_ids))
        if search.negligible:
            seconds /= _NEGLIGIBLE_FINALS_DIVISOR
        return finalists, seconds

    def finish(self, search: KernelSearch, result: Verdict | FinalsError | None) -> None:
        if isinstance(result, FinalsError):
            self._fail(search, str(result))
            return
        reason = search.stop_reason or StopReason.TIME
        if result:
            self.finals.keep(search, self.kernel_ids[search], result)
        if result and result.busy and not search.postponed:
            search.stop(reason)
            search.postponed = True
        else:
            self._close(search, Status.COMPLETED, _RETIMED if self.settings.retime else reason)

    def leave_unfinished(self) -> None:
        """Closes the books of a run that is done, or out of time."""
        not_retimed = sum(not search.postponed for search in self.open)
        if self.settings.retime and not_retimed:
            _log.warning(
                "the time budget ended before %d of the %d kernels were timed again",
                not_retimed,
                len(self.kernel_ids),
            )
        if unmeasured := self._leave(self.open):
            _log.warning(
                "the time budget ended before %d of the %d kernels were measured; they keep the "
                "default schedule until the same command is run again",
                unmeasured,
                len(self.kernel_ids),
            )
        self._warn_of_busy_trials()
        self.finals.warn_of_unsettled()

    def _leave(self, searches: Sequence[KernelSearch]) -> int:
        """Stores their last status, and returns how many of them were never measured."""
        unmeasured = 0
        with self.store.connection.transaction():
            for search in searches:
                kernel = self.kernel_ids[search]
                measured = self.store.verdict(kernel) or self.store.best_trial(kernel)
                self._set_status(search, Status.COMPLETED if measured else Status.INTERRUPTED)
                unmeasured += not measured
        return unmeasured

    def _warn_of_busy_trials(self) -> None:
        busy = sum(trial.busy for trial in self.new_trials)
        if busy > max(_USUAL_BUSY_TRIALS, _USUAL_BUSY_SHARE * len(self.new_trials)):
            _log.warning(
                "the machine was busy with other work during %d of the %d new trials, so the "
                "search may have missed faster schedules; tune on an idle machine",
                busy,
                len(self.new_trials),
            )

    def end(self) -> None:
        """Marks whatever is still open as interrupted, even if this process lives on."""
        runs.end_run(self.store.connection, self.id)

    def _fail(self, search: KernelSearch, cause: str) -> None:
        _log.warning("%s could not be tuned: %s", search.workload.name, cause)
        self._close(search, Status.FAILED)

    def _close(self, search: KernelSearch, status: Status, why: str | None = None) -> None:
        self._set_status(search, status)
        self.open.remove(search)
        self._begun.discard(search)
        self._report(search, finished=why or status)

    def _set_status(self, search: KernelSearch, status: Status) -> None:
        runs.set_status(self.store.connection, self.id, self.kernel_ids[search], status)

    def _report(self, search: KernelSearch, finished: str | None = None) -> None:
        self._on_progress(
            Progress(
                kernel=search.workload.name,
                kernel_trials=len(search.history),
                finished=finished,
                kernels_done=len(self.kernel_ids) - len(self.open),
                kernels=len(self.kernel_ids),
                trials_done=len(self.new_trials),
                trials_left=sum(waiting.expected_trials_left for waiting in self.open),
            )
        )
