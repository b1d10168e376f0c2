"""Carries over from other kernels rows for the cost model, and schedules to try first."""

import heapq
from collections.abc import Iterable, Sequence
from contextlib import suppress

from autosched.backends.registry import spaces_for
from autosched.costmodel.ranker import Ranker
from autosched.db.store import IMPORTED, Store
from autosched.devices.machine import Machine
from autosched.errors import InputError
from autosched.measure.records import Trial
from autosched.search.training_data import examples_of
from autosched.search.transfer import TransferSources
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space, space_of
from autosched.workloads.base import Workload
from autosched.workloads.lines import parse_line

_NEIGHBOURS = 2
_KNOWN_KERNELS = 2000
_COMPARED_KERNELS = 64
_TRAINING_KERNELS = 32
_TRAINING_ROWS = 1000
# It counts doublings of sizes. Another machine and another shape are too much at once.
_FARTHEST_FOREIGN = 4


class WarmStart:
    def __init__(self, seed: int, sources: TransferSources) -> None:
        self.ranker = Ranker(seed, sources.priors)
        self._foreign = sources.schedules
        self._best: dict[Workload, Schedule] = {}
        self._untried: dict[Workload, Schedule] = {}  # The best of records that do not count here.

    def recall(
        self, store: Store, machine: Machine, wanted: Sequence[Workload], *, resuming: bool
    ) -> None:
        """Reads the machine's kernels from the DB. Those nearest to `wanted` train the model.

        A caller that is `resuming` them gives the model their own trials itself.
        """
        known = {}
        for line, kernel in list(store.kernels(machine).items())[:_KNOWN_KERNELS]:
            # A later release may have stored operators that this one does not know.
            with suppress(InputError):
                known[parse_line(line)] = kernel
        logs = store.of_origin(IMPORTED)
        imported: set[Workload] = set()
        for workload, kernel in known.items():
            if logged := logs.best_schedule(kernel):
                imported.add(workload)
                self._untried[workload] = logged
            if best := store.best_schedule(kernel):
                self._best[workload] = best
            elif stale := store.stale_best(kernel):
                self._untried[workload] = stale
        measured = self._best.keys() - set(wanted if resuming else ())
        compared = wanted[:_COMPARED_KERNELS]
        for source, workloads in ((store, measured), (logs, imported)):
            nearest = heapq.nsmallest(
                _TRAINING_KERNELS, workloads, key=lambda w: (min(map(w.distance, compared)), w.line)
            )
            for workload in nearest:
                ratios = source.ratios(known[workload], _TRAINING_ROWS)
                if examples := examples_of(spaces_for(workload, machine), ratios):
                    # Imported trials are on another scale, and count as another kernel's.
                    key = (IMPORTED, workload) if source is logs else workload
                    self.ranker.learn(key, examples.features, examples.speeds)

    def learn(self, spaces: Sequence[Space], trials: Iterable[Trial]) -> None:
        if examples := examples_of(spaces, [(trial.schedule, trial.ratio) for trial in trials]):
            self.ranker.learn(spaces[0].workload, examples.features, examples.speeds)

    def try_first(self, workload: Workload, schedule: Schedule) -> None:
        self._untried[workload] = schedule

    def set_best(self, workload: Workload, schedule: Schedule) -> None:
        self._best[workload] = schedule

    def hints(self, spaces: Sequence[Space]) -> list[Schedule]:
        """Returns the best schedules of the nearest tuned kernels, refitted to these spaces.

        The kernel's own untried best comes first.
        """
        workload = spaces[0].workload
        known = {w: s for w, s in self._best.items() if w != workload}
        foreign = {
            w: s for w, s in self._foreign.items() if workload.distance(w) <= _FARTHEST_FOREIGN
        }
        candidates = [
            (workload.distance(other), other.line, schedule, space)
            for other, schedule in (foreign | self._untried | known).items()
            if type(other) is type(workload) and (space := space_of(schedule, spaces))
        ]
        nearest = heapq.nsmallest(_NEIGHBOURS, candidates, key=lambda row: row[:2])
        return [space.refit(schedule.knobs) for _, _, schedule, space in nearest]
