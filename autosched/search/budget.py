"""Shares trials and time among the kernels of a run."""

import math
from collections.abc import Collection, Sequence

from autosched.measure.records import NEGLIGIBLE_SHARE
from autosched.search.kernel_search import KernelSearch

_MEAN_PATIENCE = 32
_LEAST_PATIENCE = 16
_MOST_PATIENCE = 64
_RECENT_TRIALS = 16
_FINALS_S = 1.0
# These two are shares of the time budget: what all finals aim at, and the most that is kept back.
_FINALS_SHARE = 0.15
_MOST_FINALS_SHARE = 0.5
_LEAST_FINALS_RUNS = 24  # All contenders together run this often, however short the finals are.


def patiences(weights: Sequence[float]) -> list[int]:
    """Returns how many trials without a gain make each kernel converged. Heavy ones get more."""
    mean = sum(weights) / len(weights)
    scaled = (round(_MEAN_PATIENCE * math.sqrt(weight / mean)) for weight in weights)
    return [min(_MOST_PATIENCE, max(_LEAST_PATIENCE, patience)) for patience in scaled]


def priority(search: KernelSearch) -> tuple[int, float]:
    """Returns a key that is highest for the kernel to work on next.

    Finals that are due come first, then kernels never measured, then the most expected gain.
    """
    history = search.history
    if search.postponed:  # Other work may have ended by then.
        return -1, 0.0
    if search.stop_reason:
        return 2, 0.0
    if not (history.best_ratio and history.anchor_ms):
        return 1, search.count * search.workload.flops
    # The gain of the next trials is guessed from the last ones, and from how few there were.
    earlier = next(r for r in history.best_ratios[-_RECENT_TRIALS:] if r < math.inf)
    recent_gain = (1 - history.best_ratio / earlier) / _RECENT_TRIALS
    unexplored_gain = 0.1 / (len(history) + 4)
    return 0, search.weight_ms * (recent_gain + unexplored_gain)


def set_aside_negligible(searches: Collection[KernelSearch]) -> None:
    """Ends the search of each memory-bound kernel that has turned out to take no real share."""
    least_ms = NEGLIGIBLE_SHARE * sum(search.weight_ms for search in searches)
    for search in searches:
        if (
            search.settings.early_stop
            and search.workload.memory_bound
            and 0 < search.weight_ms < least_ms
        ):
            search.negligible = True


def finals_seconds(time_budget_s: float | None, kernels: int) -> float:
    """Returns how long one kernel's finals may take."""
    return min(_FINALS_S, _FINALS_SHARE * (time_budget_s or math.inf) / kernels)


def finals_reserve_s(
    time_budget_s: float | None, kernels: int, unfinished: Collection[KernelSearch], set_up_s: float
) -> float:
    """Returns the seconds to keep at the end of the time budget for the outstanding finals."""
    seconds = finals_seconds(time_budget_s, kernels)
    least = (_LEAST_FINALS_RUNS * (search.history.anchor_ms or 0) / 1e3 for search in unfinished)
    needed = sum(max(seconds, runs_s) + set_up_s for runs_s in least)
    return min(needed, _MOST_FINALS_SHARE * (time_budget_s or math.inf))
