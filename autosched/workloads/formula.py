"""Defines the scalar formulas that elementwise kernels, epilogues and the graph's maps share.

A formula is a tree of `Apply`. Anything else in it is a leaf, whose meaning is up to its owner.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from autosched.workloads.elements import MOST_BYTE


def _if_nan(x: np.ndarray, replacement: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(x), replacement, x)


UNARY: dict[str, Callable[..., np.ndarray]] = {
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: np.frompyfunc(math.erf, 1, 1)(x[None])[0].astype(x.dtype),
    "round": np.rint,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), MOST_BYTE),  # A NaN becomes zero.
}
BINARY: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "ifnan": _if_nan,
}
FUNCTIONS = UNARY | BINARY
COMMUTATIVE = {"add", "mul", "max", "min"}

Formula = Any  # An `Apply`, or a leaf.
# A function and its arguments, which number the leaves first and then the earlier steps.
Step = tuple[str, tuple[int, ...]]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Apply:
    function: str  # A key of FUNCTIONS.
    operands: tuple[Formula, ...]


def apply(function: str, *operands: Formula) -> Apply:
    return Apply(function, operands)


def leaves(formula: Formula) -> Iterator[Any]:
    """Yields each leaf from left to right, as often as it occurs."""
    if isinstance(formula, Apply):
        for operand in formula.operands:
            yield from leaves(operand)
    else:
        yield formula


def count_steps(formula: Formula) -> int:
    return 1 + sum(map(count_steps, formula.operands)) if isinstance(formula, Apply) else 0


def evaluate(
    formula: Formula, leaf: Callable[[Any], Result], step: Callable[..., Result]
) -> Result:
    """Works out a formula from its leaves up, and each distinct part of it once.

    `step` takes the name of a function, and then the results for its operands.
    """
    known: dict[Formula, Result] = {}

    def result(part: Formula) -> Result:
        if part not in known:
            if isinstance(part, Apply):
                known[part] = step(part.function, *map(result, part.operands))
            else:
                known[part] = leaf(part)
        return known[part]

    return result(formula)


def substitute(formula: Formula, replacement: Callable[[Any], Formula]) -> Formula:
    """Returns the formula with each leaf replaced."""
    if not isinstance(formula, Apply):
        return replacement(formula)
    return apply(formula.function, *(substitute(part, replacement) for part in formula.operands))


def as_steps(formula: Formula, ordered_leaves: Iterable[Any]) -> tuple[Step, ...]:
    numbers = {leaf: number for number, leaf in enumerate(ordered_leaves)}
    steps: list[Step] = []

    def add_step(function: str, *arguments: int) -> int:
        steps.append((function, arguments))
        return len(numbers) + len(steps) - 1

    evaluate(formula, numbers.__getitem__, add_step)
    return tuple(steps)
