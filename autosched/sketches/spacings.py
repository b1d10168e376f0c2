"""Finds the evenly spaced zeros in a product's operand, which a transposed convolution has.

Where the stages that insert them are inlined and the loops over them are unrolled, TVM knows which
terms are zero, and drops them.
"""

from collections.abc import Iterator
from typing import NamedTuple

from autosched.workloads.expression.terms import (
    GUARD,
    Call,
    Load,
    Stage,
    Term,
    indices_in,
    parts_of,
    substituted,
)
from autosched.workloads.expression.workload import Expression


class Spacing(NamedTuple):
    period: int  # Only one step in so many has a value.
    axes: frozenset[str]  # Which step that is depends on these axes of the product.
    sources: tuple[str, ...]  # The stages that the zeros pass through.


def spacings_of(expression: Expression, stage: Stage) -> Iterator[Spacing]:
    match stage.summand:
        case Call("*", factors):
            for factor in factors:
                yield from _spacings(expression, factor, ())


def _spacings(expression: Expression, term: Term, sources: tuple[str, ...]) -> Iterator[Spacing]:
    stages = {stage.name: stage for stage in expression.stages if not stage.reduced}
    match term:
        case Load(tensor, indices) if source := stages.get(tensor):
            places = dict(zip(source.spatial_axes, indices, strict=True))
            inlined = substituted(source.values[0], places)
            yield from _spacings(expression, inlined, (*sources, tensor))
        case Call(function, (condition, value, 0.0)) if function in (GUARD, "select"):
            for part in parts_of(condition):
                match part:
                    case Call("==", (Call("%" | "truncmod", (place, int(period))), int())):
                        yield Spacing(period, frozenset(indices_in(place)), sources)
            yield from _spacings(expression, value, sources)
