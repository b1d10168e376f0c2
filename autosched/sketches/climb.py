"""Finds the point of a sketch that the estimate leads to, with no measurement and no chance."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np

from autosched.spaces.space import distinct

_MOST_STEPS = 24


@dataclass(frozen=True)
class Climb:
    choices: Mapping[str, np.ndarray]
    repaired: Callable[[np.ndarray], np.ndarray]
    judged: Callable[[np.ndarray], np.ndarray]  # Lower is better.

    def top(self, start: np.ndarray, *, free: Sequence[str], paired: Sequence[str]) -> np.ndarray:
        """Returns the best point near `start`, changing one of the `free` knobs at a time.

        Its first step sets any two of the `paired`, since a tile is good only by both its sides.
        """
        point = self.repaired(start[None])[0]
        point = self._best_change(point, list(combinations(paired, 2)))
        for _ in range(_MOST_STEPS):
            best = self._best_change(point, [(knob,) for knob in free])
            if (best == point).all():
                break
            point = best
        return point

    def _best_change(self, point: np.ndarray, groups: Sequence[tuple[str, ...]]) -> np.ndarray:
        """Tries all values of each group of knobs. The point itself wins a tie."""
        names = list(self.choices)
        changed = [point[None]]
        for group in groups:
            values = list(product(*(self.choices[knob] for knob in group)))
            block = np.tile(point, (len(values), 1))
            block[:, list(map(names.index, group))] = values
            changed.append(block)
        near = distinct(self.repaired(np.concatenate(changed)))
        return np.asarray(near[self.judged(near).argmin()])
