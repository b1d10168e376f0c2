"""Picks what a search starts from: a model file, and other machines' records in the DB."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from autosched.backends.registry import SpacesFor, spaces_for
from autosched.costmodel.prior import Prior, load_prior, shipped_prior_path
from autosched.costmodel.training import Hyperparameters, fit_prior
from autosched.db.store import Store
from autosched.devices.machine import Machine
from autosched.devices.similarity import similarity
from autosched.errors import InputError
from autosched.lookup.choose import Lookup
from autosched.lookup.known_devices import machines_named
from autosched.search.leaders import stored_leaders
from autosched.search.settings import AUTO, NONE
from autosched.search.training_data import training_groups
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload
from autosched.workloads.expression.workload import Expression

_MOST_MACHINES = 2
_MOST_KERNELS = 48
_ROWS_OF_A_KERNEL = 300
_LEAST_ROWS = 32
_HYPERPARAMETERS = Hyperparameters(rounds=80)
_HALF_COVERED = 8  # A workload is half covered by one this many doublings of sizes away.
_COMPARED_WORKLOADS = 64


@dataclass
class TransferSources:
    priors: dict[str, Prior] = field(default_factory=dict)
    nest_priors: dict[str, Prior] = field(default_factory=dict)  # These are for TVM's sketches.
    # Other machines' fastest schedules, the best first.
    schedules: dict[Workload, list[Schedule]] = field(default_factory=dict)
    descriptions: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"Learning from: {'; '.join(self.descriptions) or 'this machine alone'}"


@dataclass(frozen=True)
class _Candidate:
    machine: Machine
    similarity: float
    coverage: float
    nearest: dict[Workload, int]


def choose_sources(
    store: Store,
    machine: Machine,
    workloads: Sequence[Workload],
    prior: str = AUTO,
    transfer_from: str = AUTO,
    seed: int = 0,
    spaces: SpacesFor = spaces_for,
) -> TransferSources:
    sources = TransferSources()
    if prior != NONE and (prior != AUTO or not all(isinstance(w, Expression) for w in workloads)):
        name = f"the shipped {machine.device.kind} prior" if prior == AUTO else prior
        sources.priors[name] = open_prior(prior, machine)
        sources.descriptions.append(name)
    others = source_machines(store, machine, transfer_from)
    candidates = [c for other in others if (c := _assess(store, machine, other, workloads))]
    if transfer_from not in (AUTO, NONE) and not candidates:
        raise InputError(
            f"--transfer-from {transfer_from}: it has no timed records of these operators; "
            "tune on it, or import its logs"
        )
    best = heapq.nlargest(_MOST_MACHINES, candidates, key=lambda c: c.similarity * c.coverage)
    for candidate in best:
        _add(sources, store, candidate, seed, spaces)
    return sources


def open_prior(name: str, machine: Machine) -> Prior:
    kind = machine.device.kind
    return load_prior(shipped_prior_path(kind) if name == AUTO else Path(name), kind)


def source_machines(store: Store, machine: Machine, transfer_from: str) -> list[Machine]:
    if transfer_from == NONE:
        return []
    named = store.machines() if transfer_from == AUTO else machines_named(transfer_from, store)
    others = [m for m in named if m.device.kind == machine.device.kind and m.key != machine.key]
    if transfer_from != AUTO and not others:
        raise InputError(
            f"--transfer-from {transfer_from} must name another machine of the same kind as "
            f"{machine}"
        )
    return others


def _assess(
    store: Store, machine: Machine, other: Machine, workloads: Sequence[Workload]
) -> _Candidate | None:
    compared = workloads[:_COMPARED_WORKLOADS]
    records = Lookup(store, other).records
    distances = {w: [w.distance(wanted) for wanted in compared] for w in records}
    ranked = sorted(
        (w for w in records if min(distances[w]) < math.inf),
        key=lambda w: (min(distances[w]), w.line),
    )
    nearest: dict[Workload, int] = {}
    for workload in ranked:
        if len(nearest) < _MOST_KERNELS and store.best_or_imported(records[workload]):
            nearest[workload] = records[workload]
    if not nearest:
        return None
    gaps = map(min, zip(*(distances[w] for w in nearest), strict=True))
    return _Candidate(
        machine=other,
        similarity=similarity(machine, other),
        coverage=fmean(0.5 ** (gap / _HALF_COVERED) for gap in gaps),
        nearest=nearest,
    )


def _add(
    sources: TransferSources, store: Store, candidate: _Candidate, seed: int, spaces: SpacesFor
) -> None:
    machine = candidate.machine
    for workload, kernel in candidate.nearest.items():
        sources.schedules.setdefault(workload, stored_leaders(store, kernel))
    for priors, nests in ((sources.priors, False), (sources.nest_priors, True)):
        groups = [
            group
            for workload, kernel in candidate.nearest.items()
            for group in training_groups(
                store, machine, workload, kernel, _ROWS_OF_A_KERNEL, spaces=spaces, nests=nests
            )
        ]
        if sum(len(group.examples) for group in groups) >= _LEAST_ROWS:
            priors[str(machine)] = fit_prior(groups, _HYPERPARAMETERS, seed)
    sources.descriptions.append(
        f"{len(candidate.nearest)} kernels of {candidate.machine}, with similarity "
        f"{candidate.similarity:.2f} and coverage {candidate.coverage:.2f}"
    )
