"""Turns TVM's symbolic sizes into ranged ones, and back."""

import operator
from typing import Any

import tvm
from tvm import relax, tirx

from autosched.workloads.ranges import (
    LOWER_BOUNDS,
    UPPER_BOUNDS,
    Dimension,
    Size,
    UnknownSizeError,
    largest,
    quotient,
    smallest,
)

_POLYNOMIAL = {tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul}


class SizeReader:
    """Reads sizes by the bounds that a function's attributes give its variables."""

    def __init__(self, function: Any = None) -> None:
        attributes = (function.attrs if function else None) or {}
        self._highs = {str(n): int(v) for n, v in attributes.get(UPPER_BOUNDS, {}).items()}
        self._lows = {str(n): int(v) for n, v in attributes.get(LOWER_BOUNDS, {}).items()}

    def read(self, size: Any) -> Any:
        """Returns an integer or a `Size`, or raises if the size has no bounds."""
        if isinstance(size, tirx.IntImm):
            return size.value
        if isinstance(size, tirx.Cast):
            return self.read(size.value)
        if type(size) in _POLYNOMIAL:
            return _POLYNOMIAL[type(size)](self.read(size.a), self.read(size.b))
        if isinstance(size, tirx.FloorDiv):
            return self._divided(size, self.read(size.a), self.read(size.b))
        if isinstance(size, tvm.ir.Var) and size.name in self._highs:
            low, high = self._lows.get(size.name, 0), self._highs[size.name]
            return Size.of(Dimension(size.name, low, high, size))
        raise UnknownSizeError(f"{size} has no bounds")

    def _divided(self, size: Any, dividend: Any, divisor: Any) -> Any:
        """Returns the quotient, which is a dimension of its own unless it is exact."""
        if (exact := quotient(dividend, divisor)) is not None:
            return exact
        if not (isinstance(divisor, int) and divisor > 0 and smallest(dividend) >= 0):
            raise UnknownSizeError(f"{size} has no bounds")
        low, high = smallest(dividend) // divisor, largest(dividend) // divisor
        return Size.of(Dimension(f"({dividend})/{divisor}", low, high, size))

    def within(self, argument: Any) -> Any:
        """Returns an operator's argument that is no tensor, with its symbolic sizes read."""
        if isinstance(argument, relax.Tuple):
            return tuple(map(self.within, argument.fields))
        if isinstance(argument, relax.ShapeExpr):
            return tuple(map(self.read, argument.values))
        is_symbolic = tvm.ir.is_prim_expr(argument) and tirx.analysis.undefined_vars(argument)
        if is_symbolic or relax.analysis.free_vars(argument):
            return self.read(argument)
        return argument


def as_expression(size: Any) -> Any:
    if isinstance(size, Size):
        return size.given({dimension: dimension.symbol for dimension in size.dimensions})
    return size
