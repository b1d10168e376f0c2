"""Carries over from other kernels rows for the cost model, and schedules to try first."""

import heapq
import math
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from autosched.backends.registry import spaces_for
from autosched.costmodel.ranker import Ranker
from autosched.db.store import IMPORTED, Store
from autosched.devices.machine import Machine
from autosched.errors import InputError
from autosched.measure.records import Trial
from autosched.search.leaders import RANKED_LEADERS, spread, stored_leaders
from autosched.search.training_data import Ratios, examples_of
from autosched.search.transfer import TransferSources
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space, families, space_of
from autosched.workloads.base import Workload
from autosched.workloads.expression.workload import Expression
from autosched.workloads.lines import parse_line

_NEIGHBOURS = 2
_KNOWN_KERNELS = 2000
_COMPARED_KERNELS = 64
_TRAINING_KERNELS = 32
_TRAINING_ROWS = 1000
# It counts doublings of sizes. Another machine and another shape are too much at once.
_FARTHEST_FOREIGN = 4


class Hints(NamedTuple):
    leaders: Sequence[Schedule] = ()  # The best few of the same kernel elsewhere, which go first.
    neighbours: Sequence[Schedule] = ()  # The best of similar kernels. A batch tries one.


class WarmStart:
    def __init__(self, seed: int, sources: TransferSources) -> None:
        self.ranker = Ranker(seed, sources.priors)
        self._nest_ranker = Ranker(seed, sources.nest_priors)
        # Each of these holds kernels' fastest schedules, the best first.
        self._foreign = sources.schedules
        self._best: dict[Workload, list[Schedule]] = {}
        self._untried: dict[Workload, list[Schedule]] = {}  # Their records do not count here.

    def ranker_of(self, space: Space) -> Ranker:
        return self._nest_ranker if space.has_nest_features else self.ranker

    @property
    def trust(self) -> dict[str, float]:
        """Returns the blend for templates, or for TVM's sketches if only they have sources."""
        return max(self.ranker.trust, self._nest_ranker.trust, key=len)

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
            count = 1
            if isinstance(workload, Expression):
                if min(map(workload.distance, wanted)) == math.inf:
                    continue  # Making its sketches takes long, and teaches little.
                count = RANKED_LEADERS
            if logged := stored_leaders(logs, kernel, count, or_imported=False):
                imported.add(workload)
                self._untried[workload] = logged
            if best := stored_leaders(store, kernel, count, or_imported=False):
                self._best[workload] = best
            elif stale := store.stale_best(kernel):
                self._untried[workload] = [stale]
        measured = self._best.keys() - set(wanted if resuming else ())
        compared = wanted[:_COMPARED_KERNELS]
        for source, workloads in ((store, measured), (logs, imported)):
            nearest = heapq.nsmallest(
                _TRAINING_KERNELS, workloads, key=lambda w: (min(map(w.distance, compared)), w.line)
            )
            for workload in nearest:
                ratios = source.ratios(known[workload], _TRAINING_ROWS)
                # Imported trials are on another scale, and count as another kernel's.
                key = (IMPORTED, workload) if source is logs else workload
                self._learn(key, spaces_for(workload, machine), ratios)

    def learn(self, spaces: Sequence[Space], trials: Iterable[Trial]) -> None:
        self._learn(spaces[0].workload, spaces, [(trial.schedule, trial.ratio) for trial in trials])

    def _learn(self, key: Hashable, spaces: Sequence[Space], ratios: Ratios) -> None:
        for family in families(spaces):
            if examples := examples_of(family, ratios):
                self.ranker_of(family[0]).learn(key, examples.features, examples.speeds)

    def try_first(self, workload: Workload, schedule: Schedule) -> None:
        self._untried[workload] = [schedule]

    def set_leaders(self, workload: Workload, ranked: list[Schedule]) -> None:
        if ranked:
            self._best[workload] = ranked

    def hints(self, spaces: Sequence[Space]) -> Hints:
        """Returns the best schedules of the nearest tuned kernels, refitted to these spaces."""
        workload = spaces[0].workload
        known = {w: s for w, s in self._best.items() if w != workload}
        foreign = {
            w: s for w, s in self._foreign.items() if workload.distance(w) <= _FARTHEST_FOREIGN
        }
        candidates = [
            (workload.distance(other), other.line, ranked)
            for other, ranked in (foreign | self._untried | known).items()
            if type(other) is type(workload) and space_of(ranked[0], spaces)
        ]
        nearest = [row for row in heapq.nsmallest(_NEIGHBOURS, candidates) if row[0] < math.inf]
        leaders: list[Schedule] = []
        for _, line, ranked in nearest[:1]:
            # A template's estimate knows more of another shape than that shape's runners-up do.
            is_same = line == workload.line and workload in self._foreign
            if is_same or spaces[0].needs_measuring:
                leaders = _refitted(spread(ranked), spaces)
        return Hints(leaders, _refitted([ranked[0] for _, _, ranked in nearest], spaces))


def _refitted(schedules: Iterable[Schedule], spaces: Sequence[Space]) -> list[Schedule]:
    return [space.refit(s.knobs) for s in schedules if (space := space_of(s, spaces))]
