"""Holds Strassen's formulas, which take seven products of halved matrices for eight."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import product

import numpy as np

from autosched.backends.cpu.emitter import Emitter, Expr

# Each of the seven products has a row in these two, with its factor for each quarter of a matrix.
LEFT = np.array(
    [
        [1, 0, 0, 1],
        [0, 0, 1, 1],
        [1, 0, 0, 0],
        [0, 0, 0, 1],
        [1, 1, 0, 0],
        [-1, 0, 1, 0],
        [0, 1, 0, -1],
    ]
)
RIGHT = np.array(
    [
        [1, 0, 0, 1],
        [1, 0, 0, 0],
        [0, 1, 0, -1],
        [-1, 0, 1, 0],
        [0, 0, 0, 1],
        [1, 1, 0, 0],
        [0, 0, 1, 1],
    ]
)
# Each quarter of the result has a row here, with its factor for each product.
RESULT = np.array(
    [[1, 0, 0, 1, -1, 0, 1], [0, 0, 1, 0, 1, 0, 0], [0, 1, 0, 1, 0, 0, 0], [1, -1, 1, 0, 0, 1, 0]]
)


def places(levels: int) -> list[tuple[int, int]]:
    """Returns the row and the column of each part: the quarters of the first quarter come first."""
    found = [(0, 0)]
    for _ in range(levels):
        found = [(2 * i + a, 2 * j + b) for i, j in found for a, b in product((0, 1), repeat=2)]
    return found


def applied(
    code: Emitter, matrix: np.ndarray, levels: int, read: Callable[[int], Expr]
) -> Iterator[Expr]:
    """Yields each result of the matrix's Kronecker power. `read` gives the input of a number."""
    if not levels:
        yield read(0)
        return
    for factors in matrix.tolist():
        yield from applied(code, matrix, levels - 1, combined(code, factors, levels, read))


def combined(
    code: Emitter, factors: list[int], levels: int, read: Callable[[int], Expr]
) -> Callable[[int], Expr]:
    """Returns what reads the inputs of the next level, for one row of the outermost matrix."""
    inner = len(factors) ** (levels - 1)

    @cache
    def read_sum(number: int) -> Expr:
        terms = [(factor, read(n * inner + number)) for n, factor in enumerate(factors) if factor]
        (_, total), *others = sorted(terms, key=lambda term: -term[0])
        for factor, value in others:
            total = total + value if factor > 0 else total - value
        return code.let(total)

    return read_sum
