"""Works out whatever in a term follows from the ranges of its indices."""

from collections.abc import Mapping
from functools import partial, reduce

from autosched.workloads.expression.evaluate import LinearForm, index_range, linear_form
from autosched.workloads.expression.terms import (
    GUARD,
    Call,
    Index,
    Term,
    call,
    operands_of,
    with_children,
)

Axes = Mapping[str, int]


def simplified(term: Term, axes: Axes) -> Term:
    """Returns an equal term, in which every linear index has one spelling."""
    term = with_children(term, partial(simplified, axes=axes))
    match term:
        case Call("/" | "//" | "%" as symbol, (dividend, int(divisor))) if divisor > 0:
            return _divided(symbol, dividend, divisor, axes)
        case Call("min" | "max" as function, (left, right)):
            for smaller, larger in ((left, right), (right, left)):
                if decided(call("<=", smaller, larger), axes):
                    return smaller if function == "min" else larger
        case Call("float32", (int(number),)):
            return float(number)
        case Call(guard, (condition, chosen, other)) if guard == GUARD:
            return _guarded(condition, chosen, other, axes)
    form = linear_form(term, axes)
    return _term_of(form) if form else term


def decided(condition: Term, axes: Axes) -> bool | None:
    """Returns what a comparison of linear indices always is, or None if that depends."""
    match condition:
        case Call(">" | ">=" as symbol, (left, right)):
            return decided(call(symbol.replace(">", "<"), right, left), axes)
        case Call("<" | "<=" as symbol, operands) if form := linear_form(Call("-", operands), axes):
            least, most = index_range(form, axes)
            limit = 0 if symbol == "<" else 1
            return most < limit if (least < limit) == (most < limit) else None
    return None


def _guarded(condition: Term, chosen: Term, other: Term, axes: Axes) -> Term:
    answers = {each: decided(each, axes) for each in operands_of("logical_and", condition)}
    if False in answers.values():
        return other
    undecided = [each for each, answer in answers.items() if answer is None]
    if not undecided:
        return chosen
    return call(GUARD, reduce(partial(call, "logical_and"), undecided), chosen, other)


def _divided(symbol: str, dividend: Term, divisor: int, axes: Axes) -> Term:
    """Takes the multiples of the divisor out of an index, if what is left stays below it."""
    form = linear_form(dividend, axes)
    if not form or (symbol == "/" and index_range(form, axes)[0] < 0):
        return call(symbol, dividend, divisor)
    offset, steps = form
    whole = {axis: step // divisor for axis, step in steps.items() if step % divisor == 0}
    rest = offset % divisor, {axis: step for axis, step in steps.items() if axis not in whole}
    least, most = index_range(rest, axes)
    if least < 0 or most >= divisor:
        # Rounding down and towards zero agree here, and TVM reasons better about the first.
        return call("%" if symbol == "%" else "//", dividend, divisor)
    return _term_of(rest if symbol == "%" else (offset // divisor, whole))


def _term_of(form: LinearForm) -> Term:
    offset, steps = form
    scaled = [
        Index(axis) if step == 1 else call("*", Index(axis), step)
        for axis, step in sorted(steps.items())
    ]
    if not scaled:
        return offset
    total: Term = reduce(partial(call, "+"), scaled)
    return call("+" if offset > 0 else "-", total, abs(offset)) if offset else total
