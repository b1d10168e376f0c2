"""Picks the few schedules of a tuned kernel that are worth trying first somewhere else."""

from collections.abc import Sequence

from autosched.db.store import IMPORTED, Store
from autosched.spaces.schedule import Schedule

RANKED_LEADERS = 32  # The few are picked among so many.

_TRIED = 5
_SAMENESS_RANKS = 24  # A copy of an earlier pick would drop by so many places.


def stored_leaders(
    store: Store, kernel: int, count: int = RANKED_LEADERS, *, or_imported: bool = True
) -> list[Schedule]:
    """Returns the kernel's winner, and then its other fastest schedules."""
    if best := store.best_schedule(kernel):
        others = [trial.schedule for trial in store.fastest(kernel, count)] if count > 1 else []
        return list(dict.fromkeys([best, *others]))
    if or_imported:
        return stored_leaders(store.of_origin(IMPORTED), kernel, count, or_imported=False)
    return []


def spread(ranked: Sequence[Schedule]) -> list[Schedule]:
    """Returns the best, and a few more that are fast and unlike those before them.

    A search ends among near copies of its winner, which would all lose for the same reason.
    """
    picks = [ranked[0]]
    left = dict(enumerate(ranked[1:]))
    while left and len(picks) < _TRIED:
        places = {
            rank: rank + _SAMENESS_RANKS * max(schedule.sameness(pick) for pick in picks)
            for rank, schedule in left.items()
        }
        picks.append(left.pop(min(places, key=places.__getitem__)))
    return picks
