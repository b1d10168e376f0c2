"""Fits a prior to the trials of many kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import lightgbm
import numpy as np

from autosched.costmodel.examples import Examples, estimates
from autosched.costmodel.prior import Prior

OBJECTIVES = ("l2", "centred_l2", "centred_huber")
# Idle OpenMP threads spin, and would disturb any timing that follows.
QUIET = {"num_threads": 1, "force_col_wise": True, "deterministic": True, "verbosity": -1}

_FLOOR = -4.0
_HUBER_LIMIT = 0.5
_LEAST_FAILURES = 20
_VALIDITY_ROUNDS = 40


@dataclass(frozen=True)
class TrainingGroup:
    """Holds one kernel's examples. Those of one `shape` never fall on both sides of a split."""

    shape: str
    examples: Examples
    weight: float = 1.0


@dataclass(frozen=True)
class Hyperparameters:
    objective: str = "centred_huber"
    top_focus: float = 1.0  # An example weighs as its relative speed to this power.
    rounds: int = 150
    learning_rate: float = 0.1
    num_leaves: int = 15
    min_data_in_leaf: int = 50
    feature_fraction: float = 0.6
    extra_trees: bool = False


def fit_prior(
    groups: Sequence[TrainingGroup],
    hyperparameters: Hyperparameters,
    seed: int,
    names: Sequence[str] = (),
) -> Prior:
    return Prior(fit_speed(groups, hyperparameters, seed, names), _fit_validity(groups, seed))


def fit_speed(
    groups: Sequence[TrainingGroup],
    hyperparameters: Hyperparameters,
    seed: int,
    names: Sequence[str] = (),
) -> lightgbm.Booster:
    """Learns what the analytical estimate gets wrong."""
    weighted = [(group.weight, valid) for group in groups if len(valid := group.examples.valid)]
    features = np.vstack([examples.features for _, examples in weighted])
    labels = np.concatenate([examples.labels(_FLOOR) for _, examples in weighted])
    kernel = np.repeat(np.arange(len(weighted)), [len(examples) for _, examples in weighted])
    weights = 0.05 + np.exp(hyperparameters.top_focus * labels)
    weights *= (np.array([weight for weight, _ in weighted]) / np.bincount(kernel, weights))[kernel]
    weights /= weights.mean()
    totals = np.bincount(kernel, weights)

    def centred(values: np.ndarray) -> np.ndarray:
        """Centres each kernel's errors, since its offset says nothing about their order."""
        return values - (np.bincount(kernel, weights * values) / totals)[kernel]

    errors = centred(labels - estimates(features))
    limit = _HUBER_LIMIT if hyperparameters.objective == "centred_huber" else np.inf

    def gradients(predicted: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        return weights * np.clip(centred(predicted - errors), -limit, limit), weights

    objective: str | Callable[..., Any] = "l2" if hyperparameters.objective == "l2" else gradients
    parameters = {
        **QUIET,
        "objective": objective,
        "learning_rate": hyperparameters.learning_rate,
        "num_leaves": hyperparameters.num_leaves,
        "min_data_in_leaf": min(hyperparameters.min_data_in_leaf, 2 + len(labels) // 50),
        "feature_fraction": hyperparameters.feature_fraction,
        "extra_trees": hyperparameters.extra_trees,
        "max_bin": 63,
        "min_data_in_bin": 1,
        "feature_pre_filter": False,
        "seed": seed % 2**31,
    }
    data = lightgbm.Dataset(features, errors, weight=weights, feature_name=list(names) or "auto")
    return lightgbm.train(parameters, data, hyperparameters.rounds)


def _fit_validity(groups: Sequence[TrainingGroup], seed: int) -> lightgbm.Booster | None:
    ran = np.concatenate([group.examples.speeds > 0 for group in groups])
    if (~ran).sum() < _LEAST_FAILURES:
        return None
    features = np.vstack([group.examples.features for group in groups])
    parameters = {
        **QUIET,
        "objective": "binary",
        "learning_rate": 0.2,
        "num_leaves": 15,
        "seed": seed % 2**31,
    }
    return lightgbm.train(parameters, lightgbm.Dataset(features, ran), _VALIDITY_ROUNDS)
