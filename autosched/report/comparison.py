"""Finds the kernels that got slower between two DBs, though the machine drifted between them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import median

import numpy as np

from autosched.db.inputs import StoredInput
from autosched.db.store import IMPORTED, Store
from autosched.devices.machine import Machine
from autosched.errors import InputError
from autosched.lookup.choose import Lookup
from autosched.measure.records import COLD, WARM
from autosched.report.text import counted
from autosched.workloads.base import Workload

MARGIN = 0.10
_LEAST_SAMPLES = 5
# Contenders suffer unequally on a machine that is this much slower, so their ratios do not hold.
_MOST_DRIFT = 2.0


class Finding(StrEnum):
    SLOWER = "slower"
    NO_SLOWER = "no slower"
    TOO_NOISY = "too noisy to tell"
    ONLY_OLD = "only in the old DB"
    ONLY_NEW = "only in the new DB"


@dataclass(frozen=True)
class KernelTimes:
    """Holds a kernel's time in one DB, what was timed beside it, and how."""

    ms: float
    default_ms: float | None
    library: str | None
    library_ms: float | None
    samples: int
    noise: float  # The relative standard error of `ms`.
    cache_mode: str
    tvm_version: str
    busy: bool
    timed: float | None  # When it was timed, in Unix time.


@dataclass(frozen=True)
class Change:
    machine: str
    workload: str
    name: str
    old: KernelTimes | None
    new: KernelTimes | None
    finding: Finding
    # New over old: in `ms`, and as multiples of the `default`'s and the `library`'s times.
    views: dict[str, float] = field(default_factory=dict)
    slowdown: float | None = None
    limit: float | None = None  # A slowdown above this is beyond the noise.
    doubts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Slower:
    machine: str
    workload: str
    name: str
    old_ms: float
    new_ms: float
    slowdown: float  # The drift is taken out of it.


@dataclass(frozen=True)
class Comparison:
    compared: int
    slower: list[Slower]
    missing: list[str]  # These were timed in the old DB alone.
    too_noisy: int
    kernels: list[Change]


def compare(new: Store, old: Store, selected: Sequence[StoredInput] = ()) -> Comparison:
    """Compares every kernel, or those of the selected inputs."""
    machines = {machine.key: machine for machine in [*old.machines(), *new.machines()]}
    wanted = {(stored.machine.key, line) for stored in selected for line in stored.counts}
    changes = []
    for machine in machines.values():
        after = _times_by_workload(new, machine, like={})
        before = _times_by_workload(old, machine, like=after)
        for workload in before | after:
            if not selected or (machine.key, workload.line) in wanted:
                change = _change(machine, workload, before.get(workload), after.get(workload))
                changes.append(change)
    compared = sum(bool(change.views) for change in changes)
    if not compared:
        raise InputError(
            f"{new.connection.path} and {old.connection.path} have no timed kernel in common; "
            "tune the same kernels on the same device and threads"
        )
    return Comparison(
        compared=compared,
        slower=[_as_slower(change) for change in changes if change.finding is Finding.SLOWER],
        missing=[f"{c.name} on {c.machine}" for c in changes if c.finding is Finding.ONLY_OLD],
        too_noisy=sum(change.finding is Finding.TOO_NOISY for change in changes),
        kernels=changes,
    )


def _as_slower(change: Change) -> Slower:
    assert change.old and change.new and change.slowdown
    return Slower(
        machine=change.machine,
        workload=change.workload,
        name=change.name,
        old_ms=change.old.ms,
        new_ms=change.new.ms,
        slowdown=change.slowdown,
    )


def _times_by_workload(
    store: Store, machine: Machine, like: Mapping[Workload, KernelTimes]
) -> dict[Workload, KernelTimes]:
    """Takes each kernel in the cache mode that it has in `like`, if it was timed in that one."""
    times = {}
    for workload, kernel in reversed(Lookup(store, machine).records.items()):
        found = _kernel_times(store, kernel)
        if found and workload in like and _in_other_modes(found, like[workload]):
            found = _kernel_times(store.in_mode(like[workload].cache_mode), kernel) or found
        if found:
            times[workload] = found
    return times


def _in_other_modes(one: KernelTimes, other: KernelTimes) -> bool:
    return {one.cache_mode, other.cache_mode} == {WARM, COLD}


def _kernel_times(store: Store, kernel: int) -> KernelTimes | None:
    if found := store.verdict(kernel):
        verdict, _ = found
        samples = verdict.samples_ms.get("tuned", [])
        return KernelTimes(
            ms=verdict.tuned_ms,
            default_ms=verdict.default_ms,
            library=verdict.library,
            library_ms=verdict.library_ms,
            samples=len(samples),
            noise=_noise(samples),
            cache_mode=verdict.cache_mode,
            tvm_version=verdict.tvm_version,
            busy=verdict.busy,
            timed=verdict.created,
        )
    if best := store.best_trial(kernel) or store.of_origin(IMPORTED).best_trial(kernel):
        trial_id, trial = best
        return KernelTimes(
            ms=median(trial.samples_ms),
            default_ms=trial.anchor_ms,
            library=None,
            library_ms=None,
            samples=len(trial.samples_ms),
            noise=_noise(trial.samples_ms),
            cache_mode=trial.cache_mode,
            tvm_version=trial.tvm_version,
            busy=trial.busy,
            timed=store.trial_created(trial_id),
        )
    return None


def _noise(samples: Sequence[float]) -> float:
    if len(samples) < 2:
        return 0.0
    low, middle, high = np.percentile(samples, [25, 50, 75])
    return float((high - low) / middle / math.sqrt(len(samples)))


def _change(
    machine: Machine, workload: Workload, old: KernelTimes | None, new: KernelTimes | None
) -> Change:
    names = str(machine), workload.line, workload.name
    if not (old and new):
        return Change(*names, old, new, Finding.ONLY_OLD if old else Finding.ONLY_NEW)
    views = _views(old, new)
    slowdown = min(views.values()) if len(views) == 2 else median(views.values())
    scatter = 2 * math.hypot(old.noise, new.noise)
    limit = 1 + MARGIN + scatter
    doubts = _doubts_about_timing(old, new)
    if slowdown > limit:
        finding = Finding.SLOWER
    else:
        if slowdown + scatter > 1 + MARGIN:
            doubts.append(f"the samples scatter, so the factor is uncertain by {scatter:.0%}")
        if len(views) == 2 and max(views.values()) > limit:
            doubts.append("its two views disagree")
        finding = Finding.TOO_NOISY if doubts else Finding.NO_SLOWER
    return Change(
        *names, old, new, finding, views=views, slowdown=slowdown, limit=limit, doubts=doubts
    )


def _views(old: KernelTimes, new: KernelTimes) -> dict[str, float]:
    """Returns the new time over the old, in up to three units.

    Drift shows in the first alone. A template that got worse also slows its default, so it shows
    in the first and the last.
    """
    views = {"ms": new.ms / old.ms}
    if old.default_ms and new.default_ms:
        views["default"] = views["ms"] * old.default_ms / new.default_ms
    # Another version of the library is another yardstick.
    if old.library_ms and new.library_ms and old.library == new.library:
        views["library"] = views["ms"] * old.library_ms / new.library_ms
    return views


def _doubts_about_timing(old: KernelTimes, new: KernelTimes) -> list[str]:
    doubts = []
    for age, times in (("old", old), ("new", new)):
        if times.busy:
            doubts.append(f"the {age} time is from a busy machine")
        if times.samples < _LEAST_SAMPLES:
            doubts.append(f"the {age} time has {counted(times.samples, 'sample')}")
    if _in_other_modes(old, new):
        doubts.append(f"the caches were {old.cache_mode}, and are now {new.cache_mode}")
    if old.library_ms and new.library_ms and old.library == new.library:
        drift = max(old.library_ms / new.library_ms, new.library_ms / old.library_ms)
        if drift > _MOST_DRIFT:
            doubts.append(f"the library's own time differs by {drift:.1f}x")
    return doubts
