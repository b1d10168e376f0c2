"""What other kernels teach: rows for the cost model, and schedules to try first."""

import heapq
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from autosched.costmodel.ranker import Ranker
from autosched.db.store import Store
from autosched.devices.cpu import Machine
from autosched.errors import InputError
from autosched.features.cpu import featurize
from autosched.results import Trial
from autosched.spaces.registry import space_of, spaces_for
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space
from autosched.workloads.base import Workload
from autosched.workloads.lines import parse_line

_NEIGHBOURS = 3
_KNOWN_KERNELS = 2000
_TEACHING_KERNELS = 32


class Experience:
    def __init__(self, seed: int) -> None:
        self.ranker = Ranker(seed)
        self._best: dict[Workload, Schedule] = {}
        self._stale: dict[Workload, Schedule] = {}

    def recall(self, store: Store, machine: Machine, tuning: Sequence[Workload]) -> None:
        """Reads the machine's other kernels from the DB. The nearest ones train the model."""
        known = {}
        for line, kernel in list(store.kernels(machine).items())[:_KNOWN_KERNELS]:
            # A later release may have stored operators that this one does not know.
            with suppress(InputError):
                known[parse_line(line)] = kernel
        for workload, kernel in known.items():
            if best := store.best_schedule(kernel):
                self._best[workload] = best
            elif stale := store.stale_best(kernel):
                self._stale[workload] = stale
        others = self._best.keys() - set(tuning)
        for workload in heapq.nsmallest(
            _TEACHING_KERNELS, others, key=lambda w: (min(map(w.distance, tuning[:64])), w.line)
        ):
            self.learn(spaces_for(workload, machine), store.trials(known[workload]).values())

    def learn(self, spaces: Sequence[Space], trials: Iterable[Trial]) -> None:
        trials = list(trials)
        for space in spaces:
            if own := [trial for trial in trials if trial.schedule.template == space.template]:
                features = featurize(space, space.points(trial.schedule for trial in own))
                speeds = np.array([1 / (trial.ratio or math.inf) for trial in own])
                self.ranker.learn(space.workload, features, speeds)

    def set_best(self, workload: Workload, schedule: Schedule) -> None:
        self._best[workload] = schedule

    def hints(self, spaces: Sequence[Space]) -> list[Schedule]:
        """The best schedules of the nearest tuned kernels, its own stale best first, refitted."""
        workload = spaces[0].workload
        known = {w: s for w, s in self._best.items() if w != workload}
        candidates = [
            (workload.distance(other), other.line, schedule, space)
            for other, schedule in (self._stale | known).items()
            if type(other) is type(workload) and (space := space_of(schedule, spaces))
        ]
        nearest = heapq.nsmallest(_NEIGHBOURS, candidates, key=lambda row: row[:2])
        return [space.refit(schedule.knobs) for _, _, schedule, space in nearest]
