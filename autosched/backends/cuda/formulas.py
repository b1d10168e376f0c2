"""Writes scalar formulas as CUDA expressions, in float32."""

import math
from collections.abc import Mapping

from autosched.workloads.epilogue import SUM, Epilogue
from autosched.workloads.formula import Apply, Formula

C_FUNCTIONS = {
    "neg": "-{0}",
    "abs": "fabsf({0})",
    "sqrt": "sqrtf({0})",
    "exp": "expf({0})",
    "log": "logf({0})",
    "tanh": "tanhf({0})",
    "sigmoid": "1.0f / (1.0f + expf(-{0}))",
    "erf": "erff({0})",
    "round": "rintf({0})",
    "saturate": "fminf(fmaxf({0}, 0.0f), 255.0f)",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    # These keep a NaN from either side, which fmaxf and fminf would drop.
    "max": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "min": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "ifnan": "{0} != {0} ? {1} : {0}",
}
_LARGEST_FLOAT = 3.4028235e38


def finished(value: str, epilogue: Epilogue, *, first_input: int, channel: str, place: str) -> str:
    """Returns the expression that is stored at `place` of the output, for the sum `value`.

    The epilogue's operands are the kernel's parameters from the number `first_input` on.
    """
    elements = {SUM: value}
    for number, name in enumerate(epilogue.operands, start=first_input):
        elements[name] = f"input{number}[{channel if name == 'bias' else place}]"
    return expression(epilogue.formula, elements)


def operand_sizes(epilogue: Epilogue, *, channels: int, results: int) -> list[int]:
    return [channels if name == "bias" else results for name in epilogue.operands]


def expression(formula: Formula, elements: Mapping[str, str]) -> str:
    """Returns an expression that binds at least as tightly as a sum does."""
    match formula:
        case Apply("min", (Apply("max", (inner, float(low))), float(high))) if low < high:
            return _clipped(expression(inner, elements), low, high)
        case Apply("max", (inner, float(low))):
            return _clipped(expression(inner, elements), low, math.inf)
        case Apply("min", (inner, float(high))):
            return _clipped(expression(inner, elements), -math.inf, high)
        case Apply("add", (first, second)):
            return f"{expression(first, elements)} + {_operand(second, elements)}"
        case Apply(function, operands):
            enclosed = (_operand(operand, elements) for operand in operands)
            return f"({C_FUNCTIONS[function].format(*enclosed)})"
        case float(number):
            return f"{number!r}f"
    return elements[formula]


def _operand(formula: Formula, elements: Mapping[str, str]) -> str:
    written = expression(formula, elements)
    return written if isinstance(formula, str) else f"({written})"


def _clipped(value: str, low: float, high: float) -> str:
    # These comparisons keep a NaN, which fmaxf and fminf would turn into the bound.
    limits = [
        f"{value} {sign} {bound!r}f ? {bound!r}f : "
        for sign, bound in (("<", low), (">", high))
        if abs(bound) <= _LARGEST_FLOAT
    ]
    return f"({''.join(limits)}{value})" if limits else value
