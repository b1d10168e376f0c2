"""Finds the evenly spaced zeros in a product's operand, which a transposed convolution has.

Where the stages that insert them are inlined and the loops over them are unrolled, TVM knows which
terms are zero, and drops them.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from autosched.workloads.expression.terms import (
    GUARD,
    Call,
    Load,
    Stage,
    Term,
    indices_in,
    parts_of,
)
from autosched.workloads.expression.workload import Expression


class Spacing(NamedTuple):
    period: int  # Only one step in so many has a value.
    axes: frozenset[str]  # Which step that is depends on these axes of the product.
    sources: tuple[str, ...]  # The stages that the zeros pass through.


def spacings_of(expression: Expression, product: Stage) -> Iterator[Spacing]:
    stages = {stage.name: stage for stage in expression.stages if not stage.reduced}

    def within(
        term: Term, moved_by: Mapping[str, frozenset[str]], sources: tuple[str, ...]
    ) -> Iterator[Spacing]:
        """Takes, for each index that the term may use, the product's axes that move it."""

        def axes_of(index: Term) -> frozenset[str]:
            return frozenset(axis for name in indices_in(index) for axis in moved_by[name])

        match term:
            case Load(tensor, indices) if source := stages.get(tensor):
                inner = dict(zip(source.spatial_axes, map(axes_of, indices), strict=True))
                yield from within(source.values[0], inner, (*sources, tensor))
            case Call(function, (condition, value, 0.0)) if function in (GUARD, "select"):
                for index, period in _periodic_tests(condition):
                    yield Spacing(period, axes_of(index), sources)
                yield from within(value, moved_by, sources)

    match product.summand:
        case Call("*", factors):
            for factor in factors:
                yield from within(factor, {axis: frozenset([axis]) for axis in product.axes}, ())


def _periodic_tests(condition: Term) -> Iterator[tuple[Term, int]]:
    """Yields the index and the period of each part of a condition such as `i2%2==0`."""
    for part in parts_of(condition):
        match part:
            case Call("==", (Call("%" | "truncmod", (index, int(period))), int())) if period > 1:
                yield index, period
