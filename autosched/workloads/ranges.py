"""Describes sizes that only a run can tell: dimensions with bounds, and polynomials of them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

# These attributes of a Relax function give the bounds of its symbolic sizes, by their names.
LOWER_BOUNDS = "tir_var_lower_bound"
UPPER_BOUNDS = "tir_var_upper_bound"

# Each is a way from every dimension's least size to its largest, counted in doublings.
TYPICAL = 0.75  # A model is timed here, and this size decides how its weights are packed.
TUNED_PLACES = (0.0, 0.4, 0.58, TYPICAL)


@dataclass(frozen=True, order=True)
class Dimension:
    name: str
    low: int
    high: int
    symbol: Any = field(default=None, compare=False, repr=False)  # TVM's expression for it.
    # One that is a function of others gives its value at each place with this.
    follows: Callable[[float], int] | None = field(default=None, compare=False, repr=False)

    def at(self, place: float) -> int:
        """Returns the size that lies this share of the way from `low` to `high`."""
        if self.follows:
            return self.follows(place)
        least = max(1, self.low)
        return round(least * (self.high / least) ** place)


Term = tuple[Dimension, ...]  # A product of dimensions, in order.


@dataclass(frozen=True)
class Size:
    """Holds a sum of products of dimensions. Arithmetic that leaves none gives a plain integer.

    Two are equal if they are so at every size. Their order is that of their largest values.
    """

    terms: tuple[tuple[Term, int], ...]  # Each has its factor.

    @classmethod
    def of(cls, dimension: Dimension) -> "Size":
        return cls((((dimension,), 1),))

    @property
    def dimensions(self) -> set[Dimension]:
        return {dimension for term, _ in self.terms for dimension in term}

    @property
    def low(self) -> int:
        return -(-self).high

    @property
    def high(self) -> int:
        return sum(
            factor * math.prod(d.high if factor > 0 else d.low for d in term)
            for term, factor in self.terms
        )

    def given(self, values: Mapping[Dimension, Any]) -> Any:
        """Returns its value for these numbers, or these expressions."""
        return sum(factor * math.prod(values[d] for d in term) for term, factor in self.terms)

    def at(self, place: float) -> int:
        return self.given({dimension: dimension.at(place) for dimension in self.dimensions})

    def __add__(self, other: Any) -> Any:
        return _collected([*self.terms, *_terms(other)])

    def __mul__(self, other: Any) -> Any:
        return _collected(
            (tuple(sorted(term + other_term)), factor * other_factor)
            for term, factor in self.terms
            for other_term, other_factor in _terms(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, divisor: Any) -> Any:
        if (whole := quotient(self, divisor)) is None:
            raise UnknownSizeError(f"{self} is no multiple of {divisor}")
        return whole

    __truediv__ = __floordiv__

    def __mod__(self, divisor: Any) -> int:
        return self - self // divisor * divisor

    def __rfloordiv__(self, dividend: Any) -> int:
        raise UnknownSizeError(f"{dividend} is no multiple of {self}")

    __rmod__ = __rfloordiv__

    def __index__(self) -> int:
        raise UnknownSizeError(f"only a run can tell {self}")

    def __lt__(self, other: Any) -> bool:
        return self.high < largest(other)

    def __le__(self, other: Any) -> bool:
        return self.high <= largest(other)

    def __gt__(self, other: Any) -> bool:
        return self.high > largest(other)

    def __ge__(self, other: Any) -> bool:
        return self.high >= largest(other)

    def __str__(self) -> str:
        def spelled(term: Term, factor: int) -> str:
            names = [dimension.name for dimension in term]
            return "*".join(names if factor == 1 and names else [str(factor), *names])

        return "+".join(spelled(*pair) for pair in self.terms)


class UnknownSizeError(ArithmeticError):
    """The answer depends on a size that only a run can tell."""


def is_fixed(*sizes: Any) -> bool:
    return not any(isinstance(size, Size) for size in sizes)


def size_at(size: Any, place: float) -> int:
    return size.at(place) if isinstance(size, Size) else size


def smallest(size: Any) -> int:
    return size.low if isinstance(size, Size) else size


def largest(size: Any) -> int:
    return size.high if isinstance(size, Size) else size


def quotient(dividend: Any, divisor: Any) -> Any:
    """Returns what the divisor must be multiplied by to give the dividend, or else None."""
    if divisor == 0:
        return None
    whole: Any = 0
    lead, lead_factor = _terms(divisor)[-1]
    while dividend != 0:
        term, factor = _terms(dividend)[-1]
        if Counter(lead) - Counter(term) or factor % lead_factor:
            return None
        rest = tuple(sorted((Counter(term) - Counter(lead)).elements()))
        step = _collected([(rest, factor // lead_factor)])
        whole += step
        dividend -= step * divisor
    return whole


def _terms(size: Any) -> tuple[tuple[Term, int], ...]:
    return size.terms if isinstance(size, Size) else (((), int(size)),)


def _collected(terms: Iterable[tuple[Term, int]]) -> Any:
    """Adds up like terms, and puts those of the highest degree last."""
    factors = Counter[Term]()
    for term, factor in terms:
        factors[term] += factor
    kept = sorted((term for term in factors if factors[term]), key=lambda term: (len(term), term))
    return Size(tuple((term, factors[term]) for term in kept)) if any(kept) else factors[()]
