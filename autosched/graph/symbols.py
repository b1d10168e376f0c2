"""Translates between a model's `Size`s and TVM's expressions, and gathers what must hold of them.

A quotient, a minimum or a maximum that the bounds do not settle becomes a dimension of its own.
TVM gives bounds to variables by their names, so the names of our own start with an underscore.
"""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import tvm
from tvm import relax, tirx

from autosched.workloads.ranges import (
    LOWER_BOUNDS,
    UPPER_BOUNDS,
    Dimension,
    Size,
    UnknownSizeError,
    is_fixed,
    largest,
    quotient,
    size_at,
    smallest,
)


class Symbols:
    def __init__(self, dimensions: Iterable[Dimension]) -> None:
        self.dimensions = [
            replace(d, symbol=tirx.Var(d.name, "int64")) if d.symbol is None else d
            for d in dimensions
        ]
        self._expressions = {dimension: dimension.symbol for dimension in self.dimensions}
        # A run ends with the message, before any kernel, if the size is negative.
        self.conditions: dict[Size, str] = {}

    @classmethod
    def of_function(cls, function: Any) -> "Symbols":
        """Returns the dimensions that a function's attributes give an upper bound."""
        lows, highs = (function.attrs.get(name) or {} for name in (LOWER_BOUNDS, UPPER_BOUNDS))
        return cls(Dimension(str(n), int(lows.get(n, 0)), int(highs[n])) for n in highs)

    def __bool__(self) -> bool:
        return bool(self.dimensions)

    @property
    def bounds(self) -> dict[str, dict[str, int]]:
        """Returns the attributes by which TVM plans a function's memory for the largest sizes."""
        return {
            LOWER_BOUNDS: {d.name: d.low for d in self.dimensions},
            UPPER_BOUNDS: {d.name: d.high for d in self.dimensions},
        }

    def expression(self, size: Any) -> Any:
        if is_fixed(size):
            return tirx.IntImm("int64", int(size))
        ordered = sorted(size.terms, key=lambda pair: -len(pair[0]))
        terms = (
            reduce(operator.mul, [*map(self._expressions.get, term), self.expression(factor)])
            for term, factor in ordered
        )
        return reduce(operator.add, terms)

    def expressions(self, sizes: Iterable[Any]) -> list[Any]:
        return [self.expression(size) for size in sizes]

    def size(self, expression: Any) -> Any:
        """Returns an expression as an integer or a `Size`, unless a tensor's values decide it."""
        if isinstance(expression, int | tirx.IntImm):
            return int(expression)
        for dimension in self.dimensions if tvm.ir.is_prim_var(expression) else ():
            if dimension.name == expression.name:
                self._expressions[dimension] = expression
                return Size.of(replace(dimension, symbol=expression))
        combine = {
            tirx.Add: operator.add,
            tirx.Sub: operator.sub,
            tirx.Mul: operator.mul,
            tirx.FloorDiv: self.floor_divide,
            tirx.FloorMod: self.remainder,
            tirx.Min: self.minimum,
            tirx.Max: self.maximum,
        }.get(type(expression))
        if combine is None:
            raise UnknownSizeError(f"the size {expression} is known only at run time")
        return combine(self.size(expression.a), self.size(expression.b))

    def shape(self, tensor: Any) -> list[Any]:
        kind = getattr(tensor, "ty", None)
        if not (isinstance(kind, relax.TensorType) and isinstance(kind.shape, relax.ShapeExpr)):
            raise UnknownSizeError("a shape is known only at run time")
        return [self.size(expression) for expression in kind.shape.values]

    def minimum(self, one: Any, other: Any) -> Any:
        if largest(one - other) <= 0:
            return one
        if smallest(one - other) >= 0:
            return other
        return self._derived("min", tirx.min, min, one, other)

    def maximum(self, one: Any, other: Any) -> Any:
        if smallest(one - other) >= 0:
            return one
        if largest(one - other) <= 0:
            return other
        return self._derived("max", tirx.max, max, one, other)

    def floor_divide(self, dividend: Any, divisor: Any) -> Any:
        if (whole := quotient(dividend, divisor)) is not None:
            return whole
        if smallest(divisor) < 1:
            raise UnknownSizeError(f"{divisor} may be no positive divisor")
        if is_fixed(dividend, divisor):
            return dividend // divisor
        if is_fixed(divisor):
            constant = dict(dividend.terms).get((), 0)
            if (whole := quotient(dividend - constant, divisor)) is not None:
                return whole + constant // divisor

        def divided(above: Any, below: Any) -> Any:
            # TVM works out every size before the ranges are checked, so none may trap.
            return tirx.floordiv(above, tirx.max(below, self.expression(1)))

        return self._derived("floordiv", divided, operator.floordiv, dividend, divisor)

    def remainder(self, dividend: Any, divisor: Any) -> Any:
        return dividend - self.floor_divide(dividend, divisor) * divisor

    def _derived(self, name: str, symbolic: Any, numeric: Any, one: Any, other: Any) -> Any:
        """Returns a function of two sizes, whose extremes must lie at theirs."""
        corners = [
            numeric(first, second)
            for first in (smallest(one), largest(one))
            for second in (smallest(other), largest(other))
        ]
        low, high = min(corners), max(corners)
        if low == high:
            return low
        shift = min(low, 0)  # No dimension is negative.
        text = f"{name}({one}, {other})"
        dimension = Dimension(
            name=f"({text}+{-shift})" if shift else text,
            low=low - shift,
            high=high - shift,
            symbol=symbolic(*self.expressions([one, other])) - shift,
            follows=lambda place: numeric(size_at(one, place), size_at(other, place)) - shift,
        )
        self._expressions[dimension] = dimension.symbol
        return Size.of(dimension) + shift

    def require_at_least(self, size: Any, least: Any, message: str) -> None:
        if largest(size - least) < 0:
            raise ValueError(message)
        if smallest(size - least) < 0:
            self.conditions.setdefault(size - least, message)

    def require_equal(self, one: Any, other: Any, message: str) -> None:
        self.require_at_least(one, other, message)
        self.require_at_least(other, one, message)

    def simplest(self, sizes: Sequence[Any]) -> Any:
        """Returns the one of several equal sizes that tells the most, such as `past+length`."""

        def rank(size: Any) -> tuple[Any, ...]:
            if is_fixed(size):
                return (0,)
            is_derived = not size.dimensions <= set(self.dimensions)
            return (1, is_derived, -len(size.terms), str(size))

        return min(sizes, key=rank)

    def range_checks(self) -> list[tuple[Any, str]]:
        """Returns for each dimension how far it lies out of its range, and what to say then."""
        checks = []
        for d in self.dimensions:
            beyond = tirx.max(d.low - d.symbol, d.symbol - d.high)
            message = (
                f"the dimension {d.name!r} is out of the range {d.low}..{d.high} "
                "that this model was compiled for"
            )
            checks.append((tirx.max(beyond, self.expression(0)), message))
        return checks

    def condition_checks(self) -> list[tuple[Any, str]]:
        """Returns for each condition by how much it fails, and what to say then."""
        return [
            (tirx.max(self.expression(-size), self.expression(0)), message)
            for size, message in self.conditions.items()
        ]
