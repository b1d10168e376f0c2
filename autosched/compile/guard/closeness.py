"""Sums up how close a rounded model's outputs are to a reference's."""

from collections.abc import Sequence

import numpy as np

from autosched.compile.guard.comparison import relative_errors, typical_scale

Runs = Sequence[Sequence[np.ndarray]]  # It has each sample's outputs.

_IMAGE_RANK = 4


def _is_measure(values: np.ndarray) -> bool:
    """Tells numbers, where near is nearly right, from indices and flags."""
    return values.dtype.kind == "f" or values.dtype in (np.uint8, np.int8)


def norm_error(result: np.ndarray, right: np.ndarray) -> float:
    """Returns the error's norm over the right values', or for indices the share that differ.

    A value far larger than the others, such as a mask, counts only as much as a typical one.
    """
    if not _is_measure(right):
        return float(np.mean(result != right)) if right.size else 0.0
    result, right = result.astype(np.float64), right.astype(np.float64)
    sizes = np.minimum(1, np.abs(right[np.isfinite(right)]) / typical_scale(right))
    size = max(1.0, float(np.linalg.norm(sizes)))
    return float(np.linalg.norm(relative_errors(result, right))) / size


def integer_slack(right: np.ndarray) -> float:
    """Returns the error that an output of integers may have, even where a faithful run has none."""
    if right.dtype.kind == "f" or not right.size:
        return 0.0
    return norm_error(right ^ 1, right) / 2 if _is_measure(right) else 2 / right.size


def top1_agreement(runs: Runs, ideal: Runs) -> float | None:
    """Returns how often the first output's largest score is at the reference's class."""
    first = ideal[0][0]
    axis = 1 if first.ndim == _IMAGE_RANK else -1
    if not first.ndim or not first.size or first.shape[axis] < 2 or not _is_measure(first):
        return None
    pairs = list(zip(runs, ideal, strict=True))
    if any(ours[0].shape != right[0].shape for ours, right in pairs):
        return None
    agree = [np.ravel(ours[0].argmax(axis) == right[0].argmax(axis)) for ours, right in pairs]
    return float(np.concatenate(agree).mean())
