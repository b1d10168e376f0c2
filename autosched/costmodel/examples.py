"""Holds what every model learns from: the trials of one kernel on one machine."""

from dataclasses import dataclass

import numpy as np

from autosched.costmodel.feature_sets import ESTIMATED_GAIN


@dataclass(frozen=True)
class Examples:
    features: np.ndarray
    speeds: np.ndarray  # They are on any scale, and zero is a failure.

    def __len__(self) -> int:
        return len(self.speeds)

    def __getitem__(self, rows: np.ndarray) -> "Examples":
        return Examples(self.features[rows], self.speeds[rows])

    @property
    def valid(self) -> "Examples":
        return self[self.speeds > 0]

    def labels(self, floor: float) -> np.ndarray:
        """Returns log speeds relative to the best. How slow a bad schedule is does not matter."""
        return np.log(np.maximum(self.speeds / self.speeds.max(), np.exp(floor)))

    def best_among_top(self, scores: np.ndarray, count: int) -> np.ndarray:
        """Returns the best speed in the top 1, 2, ... `count` by score, over the best of all."""
        ranked = self.speeds[np.argsort(-scores, kind="stable")[:count]]
        found = np.maximum.accumulate(ranked) / self.speeds.max()
        return np.pad(found, (0, count - len(found)), mode="edge")


def estimates(features: np.ndarray) -> np.ndarray:
    """Returns log speeds by the analytical formula, which every model only corrects."""
    return np.log(features[:, ESTIMATED_GAIN].astype(np.float64))
