"""Builds best-so-far curves. Each point is a measured time, and the last is the reported one."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from autosched.db.store import Store
from autosched.db.summary import KernelResult
from autosched.measure.records import BUSY, Outcome

_MOST_POINTS = 500


class Point(NamedTuple):
    step: int  # Counts the kernel's own trials.
    trial_id: int  # Orders the trials of all kernels.
    ms: float


def kernel_curve(store: Store, kernel: int, result: KernelResult) -> list[Point]:
    """Returns a point for the first trial, for each gain and for the last trial.

    The curve starts at the default schedule's time. From the winning trial on, it is the time
    that is reported. An earlier trial that was faster than that lost the finals: it was lucky.
    """
    if result.best_ms is None:
        return []
    rows = store.in_mode(result.cache_mode).select("id, outcome, detail, time_ms", kernel)
    trials = sorted(rows, key=lambda trial: trial["id"])
    if not trials:
        return [Point(0, 0, result.best_ms)]
    winning_step = min(result.best_trial or len(trials), len(trials))
    best = max(result.default_ms or math.inf, result.best_ms)
    points: list[Point] = []
    for step, trial in enumerate(trials, start=1):
        if step >= winning_step:
            best = result.best_ms
        elif (
            trial["outcome"] == Outcome.OK
            and trial["detail"] != BUSY
            and result.best_ms <= trial["time_ms"] < best
        ):
            best = trial["time_ms"]
        drawn = points[-1].ms if points else math.inf
        if best < drawn or step == len(trials):
            points.append(Point(step, trial["id"], best))
    return points


def total_curve(kernels: Sequence[Mapping[str, Any]]) -> list[tuple[int, float]]:
    """Returns (trials so far, total ms), from the trial at which every kernel has a time.

    Each kernel is a mapping with its `count` and its `curve`.
    """
    if not kernels or not all(kernel["curve"] for kernel in kernels):
        return []
    curves = [(kernel["count"], list(map(Point._make, kernel["curve"]))) for kernel in kernels]
    trials = sum(curve[-1].step for _, curve in curves)
    total = sum(count * curve[-1].ms for count, curve in curves)
    start = max(curve[0].trial_id for _, curve in curves)
    changes = [
        (after.trial_id, after.step - before.step, count * (before.ms - after.ms))
        for count, curve in curves
        for before, after in pairwise(curve)
        if after.trial_id > start
    ]
    # Built backwards, so that rounding cannot move its end.
    points = [(trials, total)]
    for _, steps, gain_ms in sorted(changes, reverse=True):
        trials -= steps
        total += gain_ms
        points.append((trials, total))
    stride = math.ceil(len(points) / _MOST_POINTS)
    return list(reversed(points[::stride]))
