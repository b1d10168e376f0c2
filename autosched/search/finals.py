"""Decides when a kernel's finals are due, who enters them, and what becomes of their verdict."""

import logging
from dataclasses import replace

from autosched.backends.registry import backend_of
from autosched.db.store import MEASURED, Store
from autosched.measure.records import NO_LIBRARY_KERNEL, StopReason, Verdict
from autosched.search.kernel_search import KernelSearch
from autosched.spaces.schedule import Schedule

# After so many second attempts in a row were busy too, the rest wait for the next run.
_MOST_VAIN_ATTEMPTS = 2
_MOST_NAMED = 5

_log = logging.getLogger(__name__)


class Finals:
    def __init__(self, store: Store, run: int) -> None:
        self._store = store
        self._run = run
        self._busy: list[KernelSearch] = []  # Their latest finals in this run were disturbed.
        self._vain_attempts = 0
        self.replaced_stale = False  # Whether a quiet verdict took the place of a doubtful one.

    def finalists(self, search: KernelSearch, kernel: int) -> list[Schedule] | None:
        """Returns the finalists, or None if a stored verdict stands."""
        if search.postponed and self._vain_attempts >= _MOST_VAIN_ATTEMPTS:
            return None
        earlier, weighed = self._store.verdict(kernel) or (None, 0)
        # The newest verdict decides what is compiled, so it must have met the one before it.
        newest = self._newest(kernel)
        if earlier and earlier == newest and self._stands(earlier, weighed, search):
            if search.stop_reason and not earlier.stop_reason:
                self._store.set_stop_reason(kernel, earlier, search.stop_reason)
            return None
        incumbents = [earlier.winner, earlier.portable] if earlier else []
        if newest and len(search.history):
            incumbents.append(newest.winner)
        return search.finalists(*incumbents)

    def keep(self, search: KernelSearch, kernel: int, verdict: Verdict) -> None:
        """Stores the verdict. A busy one serves until a quiet one comes, if nothing else does."""
        earlier, weighed_before = self._store.verdict(kernel) or (None, 0)
        weighed = len(search.history)
        if search.settings.nnfusion:  # The earlier winner stood for the other trials.
            weighed = self._store.trial_count(kernel)
        reason: StopReason | None = search.stop_reason or StopReason.TIME
        if search.settings.retime and earlier:
            reason = earlier.stop_reason
        verdict = replace(verdict, cache_mode=search.cache_mode, stop_reason=reason)
        repeats = weighed == weighed_before and earlier and earlier == self._newest(kernel)
        if not (verdict.busy and repeats):
            self._store.add_verdict(kernel, self._run, verdict, max(weighed, weighed_before))

        if earlier and not verdict.busy and (earlier.busy or search.settings.retime):
            self.replaced_stale = True
        self._note_contention(search, busy=verdict.busy)
        if self._store.origin == MEASURED and not search.postponed:
            for gap in verdict.gaps:
                _log.warning("%s: %s", search.workload.name, gap)

    def warn_of_unsettled(self) -> None:
        if not self._busy:
            return
        names = [search.workload.name for search in self._busy[:_MOST_NAMED]]
        if more := len(self._busy) - len(names):
            names.append(f"and {more} more")
        _log.warning(
            "the machine was too busy to time these kernels fairly: %s. Their new times are not "
            "final; run the same command again once the other work has ended",
            "; ".join(names),
        )

    def _newest(self, kernel: int) -> Verdict | None:
        """Returns the verdict of the cache mode that the kernel was last tuned in."""
        verdict, _ = self._store.in_mode(None).verdict(kernel) or (None, 0)
        return verdict

    def _stands(self, verdict: Verdict, weighed: int, search: KernelSearch) -> bool:
        if verdict.busy or search.settings.retime or search.has_new_trials:
            return False
        # That verdict may have weighed other trials than those of a search for NNFusion.
        if weighed < len(search.history) or search.settings.nnfusion:
            return False
        return not self._lacks_library(verdict, search)

    def _lacks_library(self, verdict: Verdict, search: KernelSearch) -> bool:
        """Tells whether the finals ran before the library was installed, or timed only one form."""
        backend = backend_of(search.spaces[0].machine)
        if not backend.library_is_optional or self._store.origin != MEASURED:
            return False
        compared = verdict.library_ms and verdict.library_forms
        return not compared and verdict.library != NO_LIBRARY_KERNEL

    def _note_contention(self, search: KernelSearch, *, busy: bool) -> None:
        if search.postponed:
            self._vain_attempts = self._vain_attempts + 1 if busy else 0
            if not busy:
                self._busy.remove(search)
        elif busy:
            if not self._busy:
                _log.warning(
                    "the machine is busy: other work disturbed the finals of %s. "
                    "Such finals are held again at the end",
                    search.workload.name,
                )
            self._busy.append(search)
