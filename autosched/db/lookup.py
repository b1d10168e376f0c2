"""Chooses the schedule that a workload is compiled with.

The choice depends only on the records of this device and thread count for this workload, its
twins and its nearest neighbours. Their order, and every other record, change nothing.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import islice
from pathlib import Path

from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.devices.cpu import Machine
from autosched.errors import InputError
from autosched.features.cpu import estimated_cycles
from autosched.spaces.registry import space_of, spaces_for
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space
from autosched.workloads.base import Workload
from autosched.workloads.lines import parse_line

# The ranker is the analytical estimate and the constants below. It never learns, so the same DB
# always compiles to the same code. Raise this when any of them changes.
RANKER_VERSION = 1
_LENDERS = 3
_FARTHEST = 8.0  # Doublings of sizes.
# A borrowed schedule has won somewhere, so the estimate must favour the default by this much.
_BENEFIT_OF_DOUBT = 1.02


class Source(StrEnum):
    TUNED = "tuned"
    BORROWED = "borrowed"
    DEFAULT = "default"
    STALE = "stale"


@dataclass(frozen=True)
class Choice:
    space: Space
    schedule: Schedule
    source: Source
    lender: Workload | None = None  # Whose record it is, if not this workload's own.

    @property
    def estimated_cycles(self) -> float:
        return float(estimated_cycles(self.space, self.space.points([self.schedule]))[0])


def default_choice(workload: Workload, machine: Machine) -> Choice:
    space = spaces_for(workload, machine)[0]
    return Choice(space, space.default, Source.DEFAULT)


class Lookup:
    def __init__(self, store: Store | None, machine: Machine) -> None:
        self.store, self.machine = store, machine

    def choose(self, workload: Workload) -> Choice:
        """Its own record; a twin's; the best of the nearest ones and the default; the default."""
        default, spaces = default_choice(workload, self.machine), spaces_for(workload, self.machine)
        if self.store is None:
            return default
        twins = self._twins(workload)
        for tuned in self._refitted(twins, spaces, Source.TUNED):
            return tuned
        distances = {other: workload.distance(other) for other in self.records}
        near = [other for other, distance in distances.items() if distance <= _FARTHEST]
        others = sorted(set(near) - set(twins), key=lambda other: (distances[other], other.line))
        candidates = list(islice(self._refitted(others, spaces, Source.BORROWED), _LENDERS))
        best = min(candidates, key=lambda choice: choice.estimated_cycles, default=default)
        if best.estimated_cycles > _BENEFIT_OF_DOUBT * default.estimated_cycles:
            best = default
        if any(self.store.stale_best(self.records[twin]) for twin in twins):
            return Choice(best.space, best.schedule, Source.STALE, best.lender)
        return best

    def _twins(self, workload: Workload) -> list[Workload]:
        """The same product, whatever its epilogue and layouts: itself, then the most alike."""
        fields, bare = set(workload.line.split("|")), workload.bare
        twins = (other for other in self.records if other.bare == bare)
        return sorted(twins, key=lambda w: (len(fields ^ set(w.line.split("|"))), w.line))

    def _refitted(
        self, lenders: list[Workload], spaces: list[Space], source: Source
    ) -> Iterator[Choice]:
        assert self.store
        for lender in lenders:
            best = self.store.best_schedule(self.records[lender])
            if best and (space := space_of(best, spaces)):
                other = None if lender == space.workload else lender
                yield Choice(space, space.refit(best.knobs), source, other)

    @cached_property
    def records(self) -> dict[Workload, int]:
        records = {}
        for line, kernel in (self.store.kernels(self.machine) if self.store else {}).items():
            with suppress(InputError):  # A later release may know more operators.
                records[parse_line(line)] = kernel
        return records


@contextmanager
def open_lookup(path: Path, machine: Machine) -> Iterator[Lookup]:
    """A DB that does not exist is an empty one, and is not created."""
    if not path.exists():
        yield Lookup(None, machine)
        return
    with closing(Connection(path, create=False)) as connection:
        yield Lookup(Store(connection), machine)
