"""Scores schedules with LightGBM, learning while the search runs.

A score is the sum of three parts, each fitted to what the ones before it get wrong: a blend of
the analytical estimate and any priors, a model shared by every kernel of the machine, and one for
this kernel. The blend follows how well each of its parts ranks this machine's measurements.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import lightgbm
import numpy as np
from scipy import stats

from autosched.costmodel.examples import Examples, estimates
from autosched.costmodel.prior import Prior
from autosched.costmodel.training import QUIET

ESTIMATE = "the analytical estimate"

# Training sets are capped, so that the thousandth trial costs what the hundredth does.
_SHARED_ROWS = 3000
_OWN_ROWS = 256
_LEAST_ROWS = 4
_GROWTH_BEFORE_REFIT = 1.25
_FLOOR = -0.7
# A prior already holds the estimate, so it starts this far ahead, in log odds.
_PRIOR_HEAD_START = 2.0


@dataclass
class _Kernel:
    examples: Examples
    predictions: np.ndarray  # A row for each example, and a column for each part of the blend.
    model: lightgbm.Booster | None = None

    @property
    def labels(self) -> np.ndarray:
        return self.examples.labels(_FLOOR)

    @property
    def weights(self) -> np.ndarray:
        """Returns weights that favour the fastest, whose order is what decides the search."""
        return 0.1 + np.exp(8 * self.labels)

    @property
    def is_trainable(self) -> bool:
        return len(self.examples) >= _LEAST_ROWS and bool(self.examples.speeds.any())


class Ranker:
    def __init__(self, seed: int, priors: Mapping[str, Prior] | None = None) -> None:
        self._rng = np.random.default_rng(seed)
        self._priors = dict(priors or {})
        self._kernels: dict[Hashable, _Kernel] = {}
        self._shared: lightgbm.Booster | None = None
        self._shared_rows = 0
        self._trust = self._weighed([])
        self.unaided = Ranker(seed) if priors else self  # It learns the same, with no priors.

    @property
    def trust(self) -> dict[str, float]:
        """Returns each part's share of the blend."""
        return dict(zip([ESTIMATE, *self._priors], self._trust.tolist(), strict=True))

    def learn(self, kernel: Hashable, features: np.ndarray, speeds: np.ndarray) -> None:
        """Adds a kernel's examples. Speeds are relative to its anchor, and zero for a failure."""
        if not len(speeds):
            return
        if self.unaided is not self:
            self.unaided.learn(kernel, features, speeds)
        predictions = self._predictions(features)
        if old := self._kernels.get(kernel):
            features = np.vstack([old.examples.features, features])
            predictions = np.vstack([old.predictions, predictions])
            speeds = np.append(old.examples.speeds, speeds)
        self._kernels[kernel] = _Kernel(Examples(features, speeds), predictions)

    def scores(self, kernel: Hashable, features: np.ndarray) -> np.ndarray:
        """Returns predicted log speeds, up to a constant."""
        self._refit_shared()
        scores = self._shared_scores(features, self._predictions(features))
        own = self._kernels.get(kernel)
        if own is None or not own.is_trainable:
            return scores
        if own.model is None:
            rows = self._at_most(_OWN_ROWS, own.weights)
            known = own.examples.features[rows]
            errors = own.labels[rows] - self._shared_scores(known, own.predictions[rows])
            own.model = self._fit(known, errors, own.weights[rows], rounds=40, leaves=6)
        return scores + own.model.predict(features, num_threads=1)

    def _predictions(self, features: np.ndarray) -> np.ndarray:
        return np.stack(
            [estimates(features), *(prior.scores(features) for prior in self._priors.values())],
            axis=1,
        )

    def _shared_scores(self, features: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        scores = (predictions * self._trust).sum(axis=1)
        if self._shared is not None:
            scores += self._shared.predict(features, num_threads=1)
        return scores

    def _weighed(self, kernels: list[_Kernel]) -> np.ndarray:
        """Returns each part's share. A standard error of rank correlation is worth one log odd."""
        odds = np.array([0.0, *[_PRIOR_HEAD_START] * len(self._priors)])
        if kernels and self._priors:
            sizes = [min(len(kernel.examples), _OWN_ROWS) for kernel in kernels]
            agreement = np.average([_rank_correlations(k) for k in kernels], axis=0, weights=sizes)
            odds += agreement * np.sqrt(sum(sizes))
        shares = np.exp(odds - odds.max())
        return shares / shares.sum()

    def _refit_shared(self) -> None:
        kernels = [kernel for kernel in self._kernels.values() if kernel.is_trainable]
        rows = sum(len(kernel.examples) for kernel in kernels)
        if not kernels or rows < self._shared_rows * _GROWTH_BEFORE_REFIT:
            return
        self._trust = self._weighed(kernels)
        self._shared_rows = rows
        for kernel in kernels:
            kernel.model = None
        if len(kernels) < 2:
            return
        errors = [
            kernel.labels - (kernel.predictions * self._trust).sum(axis=1) for kernel in kernels
        ]
        # A kernel's offset says nothing about the order of its schedules.
        centred = [
            e - np.average(e, weights=k.weights) for e, k in zip(errors, kernels, strict=True)
        ]
        weights = np.concatenate([kernel.weights for kernel in kernels])
        features = np.vstack([kernel.examples.features for kernel in kernels])
        kept = self._at_most(_SHARED_ROWS, weights)
        self._shared = self._fit(
            features[kept], np.concatenate(centred)[kept], weights[kept], rounds=60, leaves=16
        )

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
            **QUIET,
            "objective": "l2",
            "learning_rate": 0.12,
            "num_leaves": leaves,
            "min_data_in_leaf": 2 + len(labels) // 200,
            "min_data_in_bin": 1,
            "max_bin": 31,
            "feature_fraction": 0.5,
            "extra_trees": True,
            "feature_pre_filter": False,
            "seed": int(self._rng.integers(2**31)),
        }
        data = lightgbm.Dataset(features, labels, weight=weights)
        # Otherwise LightGBM writes the model out as text and reads it back.
        return lightgbm.train(parameters, data, rounds, keep_training_booster=True)


def _rank_correlations(kernel: _Kernel) -> np.ndarray:
    """Returns Spearman's correlation of each prediction with the speeds, or zero if it has none."""
    ranks = stats.rankdata(np.column_stack([kernel.examples.speeds, kernel.predictions]), axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.nan_to_num(np.corrcoef(ranks, rowvar=False)[0, 1:])
