"""Finds the kernels that got slower between two DBs, though the machine drifted between them."""

import math
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from autosched.db.lookup import Lookup
from autosched.db.store import IMPORTED, Store
from autosched.errors import InputError

_MARGIN = 0.10


@dataclass(frozen=True)
class Slower:
    machine: str
    workload: str
    name: str
    old_ms: float
    new_ms: float
    slowdown: float  # With the drift taken out.


@dataclass
class Comparison:
    compared: int = 0
    slower: list[Slower] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # Timed in the old DB alone.


@dataclass(frozen=True)
class _Standing:
    ms: float
    # What was timed beside it, by a name that changes if that yardstick does.
    beside: dict[str, float]
    noise: float  # The relative standard error of `ms`.


def compare(new: Store, old: Store) -> Comparison:
    found = Comparison()
    for machine in old.machines():
        now = Lookup(new, machine).records
        for workload, kernel in reversed(Lookup(old, machine).records.items()):
            if before := _standing(old, kernel):
                if after := workload in now and _standing(new, now[workload]):
                    found.compared += 1
                    slowdown = _slowdown(before, after)
                    if slowdown > 1 + _MARGIN + 2 * math.hypot(before.noise, after.noise):
                        found.slower.append(
                            Slower(
                                str(machine),
                                workload.line,
                                workload.name,
                                before.ms,
                                after.ms,
                                slowdown,
                            )
                        )
                else:
                    found.missing.append(f"{workload.name} on {machine}")
    if not found.compared:
        raise InputError(
            f"{new.connection.path} and {old.connection.path} have no timed kernel in common; "
            "tune the same kernels on the same device and threads"
        )
    return found


def comparison_lines(found: Comparison) -> list[str]:
    lines = [f"{len(found.slower)} of {found.compared} kernels got slower beyond the noise."]
    lines += [
        f"  {k.name} on {k.machine}: {k.slowdown:.2f}x, from {k.old_ms:.4f} ms to {k.new_ms:.4f} ms"
        for k in found.slower
    ]
    if found.missing:
        lines.append(
            f"{len(found.missing)} have no current time in the new DB: {'; '.join(found.missing)}"
        )
    return lines


def _standing(store: Store, kernel: int) -> _Standing | None:
    if found := store.verdict(kernel):
        verdict = found[0]
        beside = {"default": verdict.default_ms, verdict.library: verdict.library_ms}
        noise = _noise(verdict.samples_ms.get("tuned", []))
        return _Standing(verdict.tuned_ms, {name: ms for name, ms in beside.items() if ms}, noise)
    if best := store.best_trial(kernel) or store.of_origin(IMPORTED).best_trial(kernel):
        trial = best[1]
        beside_it = {"default": trial.anchor_ms} if trial.anchor_ms else {}
        return _Standing(trial.time_ms or 0, beside_it, _noise(list(trial.samples_ms)))
    return None


def _noise(samples: list[float]) -> float:
    if len(samples) < 2:
        return 0.0
    low, middle, high = np.percentile(samples, [25, 50, 75])
    return float((high - low) / middle / math.sqrt(len(samples)))


def _slowdown(before: _Standing, after: _Standing) -> float:
    """The middle of three views: in milliseconds, and beside the default and the library.

    Drift shows in the first alone. A template that got worse also slows its default, so it shows
    in the first and the last.
    """
    plain = after.ms / before.ms
    views = [
        plain * before.beside[name] / ms
        for name, ms in after.beside.items()
        if name in before.beside
    ]
    return median([plain, *views]) if len(views) != 1 else min(plain, *views)
