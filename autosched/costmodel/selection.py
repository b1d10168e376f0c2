"""Chooses a prior's objective and hyperparameters with Optuna, on shapes that it has not seen."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

import numpy as np
import optuna
from sklearn.model_selection import GroupKFold

from autosched.costmodel.prior import Prior
from autosched.costmodel.training import OBJECTIVES, Hyperparameters, TrainingGroup, fit_speed

_FOLDS = 3
_MOST_ROWS = 50_000  # For each fit of the search.
_TOP = 5


def split_by_shape(
    groups: Sequence[TrainingGroup], folds: int, seed: int
) -> Iterator[tuple[list[TrainingGroup], list[TrainingGroup]]]:
    """Yields each fold's groups to train on, and to test on."""
    shapes = [group.shape for group in groups]
    splitter = GroupKFold(min(folds, len(set(shapes))), shuffle=True, random_state=seed % 2**32)
    for train, test in splitter.split(shapes, groups=shapes):
        yield [groups[i] for i in train], [groups[i] for i in test]


def cross_validate(
    groups: Sequence[TrainingGroup], hyperparameters: Hyperparameters, seed: int
) -> np.ndarray:
    """Returns the best speed in the top 1 to 5 over the best of all, as a mean over kernels."""
    found, weights = [], []
    for train, test in split_by_shape(groups, _FOLDS, seed):
        prior = Prior(fit_speed(_thinned(train, seed), hyperparameters, seed), None)
        for group in test:
            valid = group.examples.valid
            found.append(valid.best_among_top(prior.scores(valid.features), _TOP))
            weights.append(group.weight)
    return np.average(found, axis=0, weights=weights)


def choose_hyperparameters(
    groups: Sequence[TrainingGroup], trials: int, seed: int
) -> tuple[Hyperparameters, dict[str, float]]:
    """Returns the best set and its scores. One shape cannot be split, and gets the defaults."""
    if len({group.shape for group in groups}) < 2:
        return Hyperparameters(), {}
    results: list[tuple[Hyperparameters, np.ndarray]] = []

    def objective(trial: optuna.Trial) -> float:
        hyperparameters = Hyperparameters(
            objective=trial.suggest_categorical("objective", OBJECTIVES),
            top_focus=trial.suggest_float("top_focus", 0, 3),
            # More trees would rank too slowly.
            rounds=trial.suggest_int("rounds", 100, 200, step=50),
            learning_rate=trial.suggest_float("learning_rate", 0.05, 0.2, log=True),
            num_leaves=trial.suggest_int("num_leaves", 8, 40, log=True),
            min_data_in_leaf=trial.suggest_int("min_data_in_leaf", 20, 200, log=True),
            feature_fraction=trial.suggest_float("feature_fraction", 0.4, 0.9),
            extra_trees=trial.suggest_categorical("extra_trees", (False, True)),
        )
        results.append((hyperparameters, cross_validate(groups, hyperparameters, seed)))
        return float(results[-1][1].mean())

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(n_startup_trials=6, seed=seed % 2**32)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.enqueue_trial(asdict(Hyperparameters()))
    study.optimize(objective, trials)
    hyperparameters, found = results[study.best_trial.number]
    return hyperparameters, {"top_1": float(found[0]), "top_5": float(found[-1])}


def _thinned(groups: Sequence[TrainingGroup], seed: int) -> list[TrainingGroup]:
    rng = np.random.default_rng(seed)
    each = max(16, _MOST_ROWS // len(groups))
    valid = (group.examples.valid for group in groups)
    return [
        replace(group, examples=v[rng.permutation(len(v))[:each]])
        for group, v in zip(groups, valid, strict=True)
    ]
