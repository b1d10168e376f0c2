"""Scores schedules with LightGBM, learning while the search runs.

A score is the sum of three parts, each fitted to what the ones before it get wrong: the
analytical estimate, a model shared by every kernel of the machine, and one for this kernel.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import lightgbm
import numpy as np

from autosched.features.cpu import ESTIMATED_GAIN

# Training sets are capped, so that the thousandth trial costs what the hundredth does.
_SHARED_ROWS = 3000
_OWN_ROWS = 256
_LEAST_ROWS = 4
_GROWTH_BEFORE_REFIT = 1.25
# Log speed relative to the kernel's best. How slow a bad schedule is does not matter.
_FLOOR = -0.7


@dataclass(frozen=True)
class _Examples:
    features: np.ndarray
    speeds: np.ndarray  # Relative to the kernel's anchor; zero for a failure.

    @property
    def labels(self) -> np.ndarray:
        return np.log(np.maximum(self.speeds / self.speeds.max(), np.exp(_FLOOR)))

    @property
    def weights(self) -> np.ndarray:
        """The order near the top is what decides the search."""
        return 0.1 + np.exp(8 * self.labels)


class Ranker:
    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._examples: dict[Hashable, _Examples] = {}
        self._shared: lightgbm.Booster | None = None
        self._shared_rows = 0

    def learn(self, kernel: Hashable, features: np.ndarray, speeds: np.ndarray) -> None:
        if old := self._examples.get(kernel):
            features, speeds = np.vstack([old.features, features]), np.append(old.speeds, speeds)
        if len(speeds):
            self._examples[kernel] = _Examples(features, speeds)

    def scores(self, kernel: Hashable, features: np.ndarray) -> np.ndarray:
        """Predicted log speeds, up to a constant. Each call fits a new random kernel model."""
        self._refit_shared()
        scores = self._shared_scores(features)
        own = self._examples.get(kernel)
        if own is None or not _teaches(own):
            return scores
        rows = self._at_most(_OWN_ROWS, own.weights)
        errors = own.labels[rows] - self._shared_scores(own.features[rows])
        model = self._fit(own.features[rows], errors, own.weights[rows], rounds=40, leaves=6)
        return scores + model.predict(features, num_threads=1)

    def _shared_scores(self, features: np.ndarray) -> np.ndarray:
        scores = _estimates(features)
        if self._shared is not None:
            scores += self._shared.predict(features, num_threads=1)
        return scores

    def _refit_shared(self) -> None:
        kernels = [examples for examples in self._examples.values() if _teaches(examples)]
        rows = sum(len(examples.speeds) for examples in kernels)
        if len(kernels) < 2 or rows < self._shared_rows * _GROWTH_BEFORE_REFIT:
            return
        errors = [examples.labels - _estimates(examples.features) for examples in kernels]
        # A kernel's offset says nothing about the order of its schedules.
        centred = [
            e - np.average(e, weights=k.weights) for e, k in zip(errors, kernels, strict=True)
        ]
        weights = np.concatenate([examples.weights for examples in kernels])
        features = np.vstack([examples.features for examples in kernels])
        kept = self._at_most(_SHARED_ROWS, weights)
        self._shared = self._fit(
            features[kept], np.concatenate(centred)[kept], weights[kept], rounds=60, leaves=16
        )
        self._shared_rows = rows

    def _at_most(self, count: int, weights: np.ndarray) -> np.ndarray:
        if len(weights) <= count:
            return np.arange(len(weights))
        return self._rng.choice(len(weights), count, replace=False, p=weights / weights.sum())

    def _fit(
        self,
        features: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray,
        rounds: int,
        leaves: int,
    ) -> lightgbm.Booster:
        parameters = {
            "objective": "l2",
            "learning_rate": 0.12,
            "num_leaves": leaves,
            "min_data_in_leaf": 2 + len(labels) // 200,
            "min_data_in_bin": 1,
            "max_bin": 31,
            "feature_fraction": 0.5,
            "extra_trees": True,
            "feature_pre_filter": False,
            # Idle OpenMP threads spin, and would disturb the timing that follows.
            "num_threads": 1,
            "force_col_wise": True,
            "deterministic": True,
            "seed": int(self._rng.integers(2**31)),
            "verbosity": -1,
        }
        return lightgbm.train(
            parameters, lightgbm.Dataset(features, labels, weight=weights), rounds
        )


def _teaches(examples: _Examples) -> bool:
    return len(examples.speeds) >= _LEAST_ROWS and bool(examples.speeds.any())


def _estimates(features: np.ndarray) -> np.ndarray:
    return np.log(features[:, ESTIMATED_GAIN].astype(np.float64))
