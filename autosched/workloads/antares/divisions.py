"""Hides the divisions in indices from TVM's analysis of affine loops, which gets some wrong.

It turns `x[(i + 1) % 4, (j + 2) % 6]` into one shift of the flat tensor. A cast stops it, and
costs nothing once indices are 32 bits wide.
"""

from dataclasses import replace

from autosched.workloads.expression.evaluate import linear_form
from autosched.workloads.expression.terms import (
    DIVISIONS,
    Call,
    Load,
    Stage,
    Term,
    call,
    is_position,
    with_children,
)


def with_hidden_divisions(stage: Stage) -> Stage:
    def hidden(term: Term, *, is_index: bool) -> Term:
        inside = is_index or isinstance(term, Load)
        term = with_children(term, lambda child: hidden(child, is_index=inside))
        match term:
            case Call(symbol, (dividend, divisor)) if symbol in DIVISIONS and is_index:
                # A reduction is never inlined, so its digits stay digits, and can be tiled.
                if is_position(term) and not (stage.reduced and _is_digits(dividend, stage)):
                    return call(symbol, call("int32", dividend), divisor)
        return term

    return replace(stage, values=tuple(hidden(value, is_index=False) for value in stage.values))


def _is_digits(term: Term, stage: Stage) -> bool:
    """Tells whether it is an axis or some of its digits, as a reshape takes them."""
    if isinstance(term, Call) and term.function in ("//", "%"):
        return _is_digits(term.operands[0], stage)
    offset, steps = linear_form(term, stage.axes) or (1, {})
    return not offset and list(steps.values()) == [1]
