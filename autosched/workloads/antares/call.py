"""Takes the statements, the inputs and the outputs out of a call of `einstein_v2`."""

import ast
import math
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from autosched.errors import InputError
from autosched.workloads.antares.syntax import MalformedError, parsed, unreadable
from autosched.workloads.antares.values import type_named
from autosched.workloads.expression.terms import TYPES
from autosched.workloads.fields import quote
from autosched.workloads.tensor import Tensor

MOST_CHARACTERS = 65_536
MOST_ELEMENTS = 2**36
MOST_AXES = 16
TENSOR_NAME = r"[a-z]\w{0,63}"

_FUNCTION = "einstein_v2"
_PARAMETERS = "exprss", "input_dict", "extra_outputs"
_EXAMPLE = (
    f'- {_FUNCTION}("output0[N] = input0[N] * 2", '
    'input_dict={"input0": {"dtype": "float32", "shape": [8]}})'
)
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


@dataclass(frozen=True)
class EinsteinCall:
    statements: list[str]
    inputs: dict[str, Tensor]
    extra_outputs: list[str]


def is_antares(line: str) -> bool:
    """Tells a line that is meant as an expression, however damaged, from any other."""
    return bool(re.search(rf"{_FUNCTION}|^\s*-\s*input\(", line.partition("#")[0]))


def read_call(text: str) -> EinsteinCall:
    if len(text) > MOST_CHARACTERS:
        raise MalformedError(f"the expression is over {MOST_CHARACTERS:,} characters; split it")
    text = " ".join(text.split())  # A web page's spaces are none to Python.
    *assignments, last = parsed(text.removeprefix("-").lstrip()) or [ast.Pass()]
    match last:
        case ast.Expr(ast.Call(ast.Name(name), positional, keywords)) if name == _FUNCTION:
            pass
        case ast.Expr(ast.Call(ast.Name("output"))):
            raise InputError(f"it is a program for TOPI, and only {_FUNCTION} is read")
        case _:
            raise MalformedError(f"{quote(text)} is no expression; write one as {_EXAMPLE}")
    data = _Data(assignments)
    arguments = dict(zip(_PARAMETERS, positional, strict=False))
    arguments |= {str(keyword.arg): keyword.value for keyword in keywords}
    values = {name: data.value(node) for name, node in arguments.items()}
    if len(values) < len(positional) + len(keywords) or not values.keys() <= set(_PARAMETERS):
        raise InputError(f"{_FUNCTION} takes {', '.join(_PARAMETERS)}, and each of them once")
    match {"extra_outputs": [], **values}:
        case {"exprss": str(body), "input_dict": dict(inputs), "extra_outputs": [*outputs]}:
            if all(isinstance(name, str) for name in outputs):
                statements = [part.strip() for part in body.split(";") if part.strip()]
                return EinsteinCall(statements, dict(map(_input, inputs.items())), outputs)
    raise InputError(f"the arguments of {_FUNCTION} should be as in {_EXAMPLE}")


def _input(entry: tuple[str, Any]) -> tuple[str, Tensor]:
    name, description = entry
    match description:
        case {"dtype": str(type_name), "shape": [*shape]} if re.fullmatch(TENSOR_NAME, name):
            return name, tensor_of(name, shape, type_named(type_name))
    raise InputError(
        f"the input {quote(name)} needs a name that starts in lower case, a dtype and a shape"
    )


def tensor_of(name: str, shape: list[Any], type_name: str) -> Tensor:
    """Returns a tensor within the limits. A scalar gets one axis."""
    if not all(type(size) is int and size > 0 for size in shape):
        raise InputError(f"the sizes of {name} must be fixed whole numbers, each at least 1")
    if len(shape) > MOST_AXES or math.prod(shape) > MOST_ELEMENTS:
        raise InputError(f"{name} has over {MOST_AXES} axes or 2^36 elements; make it smaller")
    return Tensor(tuple(shape) or (1,), TYPES[type_name])


class _Data:
    """Reads plain data, in which names stand for what was assigned to them before the call."""

    def __init__(self, assignments: list[ast.stmt]) -> None:
        self._names: dict[str, Any] = {}
        for statement in assignments:
            if not isinstance(statement, ast.Assign):
                raise unreadable(statement, f"only assignments may come before {_FUNCTION}")
            value = self.value(statement.value)
            for target in statement.targets:
                self._assign(target, value)

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target, value:
            case ast.Name(name), _:
                self._names[name] = value
            case ast.Tuple(targets), [*values] if len(targets) == len(values):
                for each in zip(targets, values, strict=True):
                    self._assign(*each)
            case _:
                raise unreadable(target, "assign to names, as in N, C = 1, 64")

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(str() | int() | float() as value):
                return value
            case ast.Name(name) if name in self._names:
                return self._names[name]
            case ast.List(items) | ast.Tuple(items):
                return list(map(self.value, items))
            case ast.Dict(keys, values) if all(keys):
                names = map(self._text, filter(None, keys))
                return dict(zip(names, map(self.value, values), strict=True))
            case ast.UnaryOp(ast.USub(), operand):
                return -self._size(operand)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                with suppress(ZeroDivisionError):
                    return _ARITHMETIC[type(op)](self._size(left), self._size(right))
            case ast.JoinedStr(parts):
                return self._joined(parts)
        raise unreadable(node, "give text, numbers, lists and dictionaries")

    def _size(self, node: ast.expr) -> int:
        value = self.value(node)
        if not isinstance(value, int) or abs(value) > MOST_ELEMENTS:
            raise unreadable(node, "give a whole number of at most 2^36 there")
        return value

    def _text(self, node: ast.expr) -> str:
        value = self.value(node)
        return str(value if isinstance(value, str | float) else self._size(node))

    def _joined(self, parts: list[ast.expr]) -> str:
        text = ""
        for part in parts:
            match part:
                case ast.FormattedValue(inner, format_spec=None) | (ast.Constant() as inner):
                    text += self._text(inner)
                case _:
                    raise unreadable(part, "leave out its format")
            if len(text) > MOST_CHARACTERS:
                raise InputError(f"its text is over {MOST_CHARACTERS:,} characters; split it")
        return text
