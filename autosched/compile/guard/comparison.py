"""Says how far each value of an output may be from its reference."""

import numpy as np

_HUGE = 16.0  # A mask is at least this large, and this many times the values under it.
_MOST_TIMES_MEDIAN = 64.0
_TINY = 1e-30


def typical_scale(expected: np.ndarray) -> float:
    """Returns the largest magnitude, leaving out masks and outliers.

    Rounding in a sum follows the size of its terms, so a value near zero is judged by this.
    """
    sizes = np.sort(np.abs(expected[np.isfinite(expected)]))
    below, above = sizes[:-1], sizes[1:]
    gaps = np.flatnonzero((above >= _HUGE) & (above / _HUGE >= below))
    if gaps.size:
        sizes = sizes[: gaps[0] + 1]
    sizes = sizes[sizes > 0]
    if not sizes.size:
        return 1.0 if gaps.size else _TINY
    # Probabilities span many orders of magnitude, and are all judged by the largest.
    most = max(1.0, _MOST_TIMES_MEDIAN * float(sizes[sizes.size // 2]))
    return max(_TINY, min(float(sizes[-1]), most))


def relative_errors(result: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Returns each value's error, relative to its own size or to the typical scale if larger.

    An integer, a boolean, a NaN or an infinity is either the same or infinitely far.
    """
    result, expected = result.ravel(), expected.ravel()
    if expected.dtype.kind != "f":
        return np.where(result == expected, np.float32(0), np.float32(np.inf))
    with np.errstate(invalid="ignore", over="ignore"):
        if expected.dtype == np.float16:
            # Two right values in float32 can round to neighbours in FP16.
            result = np.where(np.nextafter(result, expected) == expected, expected, result)
            result, expected = result.astype(np.float32), expected.astype(np.float32)
        errors = np.abs(result - expected) / np.maximum(np.abs(expected), typical_scale(expected))
    errors[np.isnan(errors)] = np.inf
    errors[(result == expected) | (np.isnan(result) & np.isnan(expected))] = 0
    return errors


def form(array: np.ndarray) -> str:
    return f"{array.dtype} of shape {array.shape}"


def describe_difference(result: np.ndarray, expected: np.ndarray, wrong: np.ndarray) -> str:
    """Returns the count of the wrong values, and the worst of them."""
    errors = np.where(wrong, relative_errors(result, expected), 0)
    worst = np.unravel_index(errors.argmax(), expected.shape)
    return (
        f"{wrong.sum()} of {wrong.size} values differ, and the one at {list(map(int, worst))} "
        f"is {result[worst]!s} where {expected[worst]!s} is right"
    )
