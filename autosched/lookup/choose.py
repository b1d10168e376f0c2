"""Chooses the schedule that a workload is compiled with.

The choice depends only on the records of this device and thread count for this workload, its
variants and its nearest neighbours. Their order, and every other record, change nothing.
It ranks with the analytical estimate, which never learns, so one DB always gives the same code.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property, lru_cache
from itertools import chain, islice
from pathlib import Path

from autosched.backends.registry import backend_of, spaces_for
from autosched.costmodel.estimate import estimated_cycles
from autosched.db.connection import Connection
from autosched.db.store import PREDICTED, Store
from autosched.devices.machine import Machine
from autosched.errors import InputError
from autosched.measure.records import COLD
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space, space_of
from autosched.workloads.base import Workload
from autosched.workloads.lines import parse_line

_MOST_BORROWED = 3
_FARTHEST = 8.0  # It counts doublings of sizes.

_parse_line = lru_cache(maxsize=8192)(parse_line)


class Source(StrEnum):
    TUNED = "tuned"
    BORROWED = "borrowed"
    DEFAULT = "default"
    STALE = "stale"
    PREDICTED = "predicted"  # Only for a user who asks for it.


@dataclass(frozen=True)
class Choice:
    space: Space
    schedule: Schedule
    source: Source
    source_workload: Workload | None = None  # Whose record it is, if not this workload's own.
    other_tvm: str | None = None  # The version that timed the record, if not the installed one.
    busy: bool = False  # Whether the record won on a busy machine.

    @property
    def estimated_cycles(self) -> float:
        return float(estimated_cycles(self.space, self.space.points([self.schedule]))[0])


def default_choice(workload: Workload, machine: Machine) -> Choice:
    """Returns the schedule that serves a workload which was never tuned."""
    space = next(space for space in spaces_for(workload, machine) if not space.needs_measuring)
    return Choice(space, space.default, Source.DEFAULT)


class Lookup:
    def __init__(
        self,
        store: Store | None,
        machine: Machine,
        *,
        predicted: bool = False,
        cache_mode: str | None = None,
    ) -> None:
        """Takes the winner of `cache_mode` for a kernel that was tuned in both modes."""
        self._cache_mode = cache_mode
        self.store = store and store.allowed_on(machine)
        self.machine = machine
        self.takes_predicted = predicted
        self._chosen: dict[Workload, Choice] = {}

    def choose(self, workload: Workload) -> Choice:
        """Chooses once for each workload, so that a running tune cannot change a compile midway."""
        if workload not in self._chosen:
            self._chosen[workload] = self._choose(workload)
        return self._chosen[workload]

    def _choose(self, workload: Workload) -> Choice:
        """Tries its own record, then a variant's, then the nearest ones against the default."""
        spaces = spaces_for(workload, self.machine)
        variants = self.variants(workload)
        takes_predicted = self.takes_predicted and not spaces[0].needs_measuring
        sources = [Source.TUNED, Source.PREDICTED] if takes_predicted else [Source.TUNED]
        for source in sources:
            for choice in self._refitted(variants.items(), spaces, source):
                return self._with_doubts(choice, variants[choice.source_workload or workload])
        default = default_choice(workload, self.machine)
        if self.store is None or spaces[0].needs_measuring:
            return default
        # A variant that gets this far has only imported records.
        source_workloads = chain(variants.items(), self._neighbours(workload, variants))
        borrowed = self._refitted(source_workloads, spaces, Source.BORROWED)
        candidates = list(islice(borrowed, _MOST_BORROWED))
        best = min(candidates, key=lambda choice: choice.estimated_cycles, default=default)
        margin = backend_of(self.machine).borrowing_margin
        afresh = replace(best, schedule=best.space.retiled(best.schedule))
        if best.estimated_cycles > margin * afresh.estimated_cycles:
            best = afresh
        if best.estimated_cycles > margin * default.estimated_cycles:
            best = default
        if any(map(self.store.stale_best, variants.values())):
            return Choice(best.space, best.schedule, Source.STALE, best.source_workload)
        return best

    def _neighbours(
        self, workload: Workload, variants: Collection[Workload]
    ) -> list[tuple[Workload, int]]:
        """Returns the near workloads other than its variants, nearest first, with their ids."""
        distances = (
            (workload.distance(other), other.line, kernel, other)
            for other, kernel in self.records.items()
        )
        near = sorted(row for row in distances if row[0] <= _FARTHEST)
        return [(other, kernel) for _, _, kernel, other in near if other not in variants]

    def counts(self) -> dict[Workload, int]:
        """Returns every workload, oldest first, with its repeats in the last list that tuned it."""
        assert self.store
        counts = dict(map(tuple, self.store.connection.query("SELECT kernel_id, count FROM tasks")))
        return {w: counts.get(kernel, 1) for w, kernel in reversed(self.records.items())}

    def variants(self, workload: Workload) -> dict[Workload, int]:
        """Returns the ids of the same product with any epilogue and layouts.

        The workload itself comes first, and then the most alike.
        """
        fields = set(workload.line.split("|"))
        base_op = workload.base_op
        parsed = self._parsed(base_op.line)
        variants = [other for other in parsed if other.base_op == base_op]
        variants.sort(key=lambda other: (len(fields ^ set(other.line.split("|"))), other.line))
        return {variant: parsed[variant] for variant in variants}

    def _refitted(
        self, source_workloads: Iterable[tuple[Workload, int]], spaces: list[Space], source: Source
    ) -> Iterator[Choice]:
        unmeasured = [space for space in spaces if not space.needs_measuring]
        for source_workload, kernel in source_workloads:
            is_measured = source is Source.TUNED and source_workload == spaces[0].workload
            usable = spaces if is_measured else unmeasured
            if (best := self._best(kernel, source, usable)) and (space := space_of(best, usable)):
                other = None if source_workload == space.workload else source_workload
                yield Choice(space, space.refit(best.knobs), source, other)

    def _best(self, kernel: int, source: Source, spaces: list[Space]) -> Schedule | None:
        assert self.store
        if source is Source.PREDICTED:
            predicted = self.store.of_origin(PREDICTED).trials(kernel)
            return next((trial.schedule for trial in predicted.values()), None)
        store = self._store_for(kernel)
        if source is Source.BORROWED:
            return store.best_or_imported(kernel)
        best = store.best_schedule(kernel)
        if not best or space_of(best, spaces):
            return best
        # A variant's winner may serve its own layouts alone. Every trial timed the default too.
        for trial in store.fastest_of_each_template(kernel):
            if space_of(trial.schedule, spaces) and (trial.ratio or 1) < 1:
                return trial.schedule
        return spaces[0].default

    def _store_for(self, kernel: int) -> Store:
        assert self.store
        preferred = self.store.in_mode(self._cache_mode)
        _, weighed = preferred.verdict(kernel) or (None, 0)
        return preferred if weighed else self.store

    def _with_doubts(self, choice: Choice, kernel: int) -> Choice:
        """Notes in the choice whether its record was timed by another TVM, or on a busy machine."""
        store = self._store_for(kernel)
        verdict, weighed = store.verdict(kernel) or (None, 0)
        records = [verdict] if verdict and weighed else store.fastest(kernel, 1)
        for record in records:
            version = backend_of(self.machine).other_tvm(record.tvm_version)
            return replace(choice, other_tvm=version, busy=record.busy)
        return choice

    @cached_property
    def records(self) -> dict[Workload, int]:
        """Returns the id of each of the machine's kernels."""
        return self._parsed("")

    def _parsed(self, prefix: str) -> dict[Workload, int]:
        lines = self.store.kernels(self.machine, prefix) if self.store else {}
        records = {}
        for line, kernel in lines.items():
            with suppress(InputError):  # A later release may know more operators.
                records[_parse_line(line)] = kernel
        return records


@contextmanager
def open_lookup(
    path: Path, machine: Machine, *, predicted: bool = False, cache_mode: str = COLD
) -> Iterator[Lookup]:
    """Yields a look-up in the DB. One that does not exist counts as empty, and is not created."""
    if not path.exists():
        yield Lookup(None, machine)
        return
    with closing(Connection(path, create=False)) as connection:
        yield Lookup(Store(connection), machine, predicted=predicted, cache_mode=cache_mode)
