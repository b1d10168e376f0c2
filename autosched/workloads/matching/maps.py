"""Recognises elementwise formulas and concatenations."""

import math

from autosched.workloads.concat import Concat
from autosched.workloads.elementwise import MOST_AXES, Elementwise
from autosched.workloads.expression.operands import MOST_DEPTH, MOST_PARTS, NoOperatorError
from autosched.workloads.expression.simplify import simplified
from autosched.workloads.expression.terms import (
    GUARD,
    Call,
    Index,
    Load,
    Term,
    call,
    is_within,
)
from autosched.workloads.expression.workload import Expression
from autosched.workloads.matching.match import Match
from autosched.workloads.matching.views import views_of
from autosched.workloads.tensor import LARGEST_FLOAT32

_FUNCTIONS = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "div", "fabs": "abs"},
    **{name: name for name in ("max", "min", "sqrt", "exp", "log", "tanh", "sigmoid", "erf")},
}
_MOST_VISITS = 2000  # It bounds the work on stages that read each other many times.

_Value = tuple[str, int]  # A kind of value, and its number among those of that kind.


def as_elementwise(expression: Expression) -> Match:
    shapes = {tensor.shape for tensor in expression.outputs.values()}
    if len(shapes) > 1 or any(stage.reduced for stage in expression.stages):
        raise NoOperatorError
    formula = _Formula(expression)
    here = tuple(simplified(Index(axis), formula.axes) for axis in formula.axes)
    results = {name: formula.value(Load(name, here)) for name in expression.outputs}
    values = [*formula.loads.values(), *formula.literals.values(), *formula.steps.values()]
    numbers = {value: number for number, value in enumerate(values)}
    last, *further = sorted(results, key=lambda name: -numbers[results[name]])
    axes, views = views_of(list(formula.loads), formula.axes, expression)
    if not views or len(axes) > MOST_AXES or (len(values) > 1 and not formula.steps):
        raise NoOperatorError
    workload = Elementwise(
        shape=tuple(axes.values()),
        views=tuple(views),
        steps=tuple((name, tuple(numbers[v] for v in taken)) for name, taken in formula.steps),
        literals=tuple(formula.literals),
        further_results=tuple(numbers[results[name]] for name in further),
    )
    return Match(workload, tuple(load.tensor for load in formula.loads), (last, *further))


class _Formula:
    """Gathers the distinct loads, literals and steps behind terms, through any stages."""

    def __init__(self, expression: Expression) -> None:
        self._stages = {stage.name: stage for stage in expression.stages}
        self._through_stages: dict[Load, _Value] = {}
        self._visits = 0
        self.axes = self._stages["y0"].axes
        self.loads: dict[Load, _Value] = {}
        self.literals: dict[float, _Value] = {}
        self.steps: dict[tuple[str, tuple[_Value, ...]], _Value] = {}

    def value(self, term: Term, depth: int = 0) -> _Value:
        self._visits += 1
        if self._visits > _MOST_VISITS or depth > MOST_DEPTH:
            raise NoOperatorError
        match term:
            case float(number) if abs(number) <= LARGEST_FLOAT32:
                return self.literals.setdefault(number, ("literal", len(self.literals)))
            case Load(tensor) if tensor in self._stages:
                if term not in self._through_stages:
                    self._through_stages[term] = self.value(self._computed(term), depth + 1)
                return self._through_stages[term]
            case Load():
                return self.loads.setdefault(term, ("load", len(self.loads)))
        function, operands = _step_of(term)
        step = function, tuple(self.value(operand, depth + 1) for operand in operands)
        return self.steps.setdefault(step, ("step", len(self.steps)))

    def _computed(self, load: Load) -> Term:
        term = self._stages[load.tensor].value_at(load.indices)
        if not is_within(term, MOST_PARTS, MOST_DEPTH):
            raise NoOperatorError
        return simplified(term, self.axes)


def _step_of(term: Term) -> tuple[str, tuple[Term, ...]]:
    match term:
        case Call("/", (1.0, Call("+", (1.0, Call("exp", (Call("*", (x, -1.0)),)))))):
            return "sigmoid", (x,)
        case Call("*", (x, -1.0)):
            return "neg", (x,)
        case Call("pow", (x, 2.0)):
            return "mul", (x, x)
        case Call("rsqrt", (x,)):
            return "div", (1.0, call("sqrt", x))
        case Call(function, operands) if function in _FUNCTIONS:
            return _FUNCTIONS[function], operands
    raise NoOperatorError


def as_concat(expression: Expression) -> Match:
    stage, *others = expression.stages
    match stage.values[0]:
        case Call(guard, (Call("<", (Index(axis), _)), _, _)) if guard == GUARD and not others:
            place = list(stage.axes).index(axis)
        case _:
            raise NoOperatorError
    here: list[Term] = [simplified(Index(each), stage.axes) for each in stage.axes]
    before, (length, *after) = stage.shape[:place], stage.shape[place:]
    parts: list[str] = []
    widths: list[int] = []
    rest: Term = stage.values[0]
    start = 0
    while start < length:
        match rest:
            case Call(guard, (Call("<", (index, int(end))), part, rest)) if guard == GUARD:
                is_next = index == Index(axis) and start < end < length
            case part:
                is_next, end = True, length
        here[place] = simplified(call("-", Index(axis), start), stage.axes)
        if not (is_next and isinstance(part, Load) and part.indices == tuple(here)):
            raise NoOperatorError
        if expression.tensors[part.tensor].shape != (*before, end - start, *after):
            raise NoOperatorError
        parts.append(part.tensor)
        widths.append((end - start) * math.prod(after))
        start = end
    return Match(Concat(math.prod(before), tuple(widths)), tuple(parts))
