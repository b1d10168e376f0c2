"""Chooses a prior's objective and hyperparameters with Optuna, on shapes that it has not seen."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

import numpy as np
import optuna
from sklearn.model_selection import GroupKFold

from autosched.costmodel.prior import Prior
from autosched.costmodel.training import OBJECTIVES, Lesson, Recipe, fit_speed

_FOLDS = 3
_MOST_ROWS = 50_000  # For each fit of the search.
_TOP = 5


def split_by_shape(
    lessons: Sequence[Lesson], folds: int, seed: int
) -> Iterator[tuple[list[Lesson], list[Lesson]]]:
    """Each fold's lessons to train on, and to test on."""
    shapes = [lesson.shape for lesson in lessons]
    splitter = GroupKFold(min(folds, len(set(shapes))), shuffle=True, random_state=seed % 2**32)
    for train, test in splitter.split(shapes, groups=shapes):
        yield [lessons[i] for i in train], [lessons[i] for i in test]


def cross_validate(lessons: Sequence[Lesson], recipe: Recipe, seed: int) -> np.ndarray:
    """The best speed in the top 1 to 5 over the best of all, as a weighted mean over kernels."""
    found, weights = [], []
    for train, test in split_by_shape(lessons, _FOLDS, seed):
        prior = Prior(fit_speed(_thinned(train, seed), recipe, seed), None)
        for lesson in test:
            valid = lesson.examples.valid
            found.append(valid.best_among_top(prior.scores(valid.features), _TOP))
            weights.append(lesson.weight)
    return np.average(found, axis=0, weights=weights)


def choose_recipe(
    lessons: Sequence[Lesson], trials: int, seed: int
) -> tuple[Recipe, dict[str, float]]:
    """With its scores. One shape cannot be split, and gets the usual recipe with none."""
    if len({lesson.shape for lesson in lessons}) < 2:
        return Recipe(), {}
    results: list[tuple[Recipe, np.ndarray]] = []

    def objective(trial: optuna.Trial) -> float:
        recipe = Recipe(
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
        results.append((recipe, cross_validate(lessons, recipe, seed)))
        return float(results[-1][1].mean())

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(n_startup_trials=6, seed=seed % 2**32)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.enqueue_trial(asdict(Recipe()))
    study.optimize(objective, trials)
    recipe, found = results[study.best_trial.number]
    return recipe, {"top_1": float(found[0]), "top_5": float(found[-1])}


def _thinned(lessons: Sequence[Lesson], seed: int) -> list[Lesson]:
    rng, each = np.random.default_rng(seed), max(16, _MOST_ROWS // len(lessons))
    valid = (lesson.examples.valid for lesson in lessons)
    return [
        replace(lesson, examples=v[rng.permutation(len(v))[:each]])
        for lesson, v in zip(lessons, valid, strict=True)
    ]
