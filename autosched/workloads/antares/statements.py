"""Reads one statement, such as `output0[N] +=! input0[N, K] where K in 8`, as a stage."""

import ast
import re
from collections.abc import Mapping

import numpy as np

from autosched.errors import InputError
from autosched.workloads.antares import values
from autosched.workloads.antares.call import TENSOR_NAME, tensor_of
from autosched.workloads.antares.syntax import parsed, unreadable
from autosched.workloads.antares.values import BOOL, Value
from autosched.workloads.expression.terms import (
    TYPE_NAMES,
    Index,
    Load,
    Partial,
    Stage,
    Term,
    call,
    constant,
    indices_in,
    is_within,
    substituted,
)
from autosched.workloads.expression.text import SYMBOLS
from autosched.workloads.fields import quote
from autosched.workloads.tensor import Tensor

_AXIS = r"[A-Z]\w{0,63}"
_STATEMENT = re.compile(rf"({TENSOR_NAME})\s*\[([\w\s,]*)\]\s*([+*<>&|]?)=!?(?![.=])(.*)", re.S)
_EXTENT = re.compile(rf"({_AXIS})\s+in\s+([0-9]{{1,12}})")
_REDUCERS = {"+": "+", "*": "*", ">": "max", "<": "min", "&": "min", "|": "max"}
_LOGICAL = {ast.BitAnd: "logical_and", ast.BitOr: "logical_or"}
_MERGES = {"all": "logical_and", "any": "logical_or"}
_MOST_PARTS = 4000
_MOST_DEPTH = 150


def read_statement(text: str, tensors: Mapping[str, Tensor]) -> tuple[Stage, Tensor]:
    """Returns the stage and its result. `tensors` are the inputs and the earlier results."""
    found = _STATEMENT.fullmatch(text)
    if not found and re.search(r"\]\s*[+<>]?=\.", text):
        raise InputError("it scatters in place with =. and no kernel of autosched's does that")
    if not found:
        raise InputError("write it as output0[N, M] = VALUE, or with +=!, >=! or <=! to reduce")
    name, listed, reducer, rest = found.groups()
    if name in tensors:
        raise InputError(f"{name} is an input or was written before; give it another name")
    source, *clauses = re.split(r"\bwhere\b", rest, maxsplit=1)
    reader = _Reader(tensors, _extents("".join(clauses)))
    # Python has no empty subscript, which stands for a scalar's.
    value = reader.stored(re.sub(r"(?<=\w)\[\s*\]", "[()]", source.replace("`", '"').strip()))
    kept = [axis.strip() for axis in listed.split(",") if axis.strip()]
    reader.extents["0"] = 1  # On the left side, it stands for an axis of one.
    if len(set(kept)) < len(kept):
        raise InputError("an axis comes twice on its left side; name each once")
    if reducer in ("&", "|"):
        value = Value(value.truth, BOOL).number
    if not is_within(value.term, _MOST_PARTS, _MOST_DEPTH):
        raise InputError(f"it has over {_MOST_PARTS:,} terms, or is too deep; split it")
    result = tensor_of(name, list(map(reader.extent, kept)), value.type)
    used = indices_in(value.term)
    others = [axis for axis in reader.extents if axis not in kept and (reducer or axis in used)]
    reduced = {axis: reader.extent(axis) for axis in others if reader.extent(axis) > 1}
    if reduced and not reducer:
        raise InputError(f"the axis {next(iter(reduced))} is not on its left side; reduce with +=!")
    indices: dict[str, Term] = dict.fromkeys(others, 0)
    indices |= {axis: Index(f"i{number}") for number, axis in enumerate(kept)}
    indices |= {axis: Index(f"k{number}") for number, axis in enumerate(reduced)}
    term = substituted(value.term, indices)
    if not reduced:
        return Stage((name,), result.shape, (term,)), result
    function = _REDUCERS[reducer]
    step = call(function, Partial(name), term)
    start = constant(_start(function, value.type), value.type)
    return Stage((name,), result.shape, (step,), tuple(reduced.values()), (start,)), result


def _extents(clause: str) -> dict[str, int]:
    extents = {}
    for item in filter(None, map(str.strip, clause.split(","))):
        found = _EXTENT.fullmatch(item)
        if not found or not int(found[2]):
            raise InputError(f"cannot read {quote(item)}; give a fixed extent, as in where N in 8")
        extents[found[1]] = int(found[2])
    return extents


def _start(function: str, type_name: str) -> float:
    if function in "+*":
        return int(function == "*")
    if type_name.startswith("float"):
        floats = np.finfo(type_name)
        return float(floats.min if function == "max" else floats.max)
    integers = np.iinfo(type_name)
    start = integers.min if function == "max" else integers.max
    return max(-values.LARGEST_INTEGER, min(start, values.LARGEST_INTEGER))


class _Reader:
    """Reads values from left to right, and gives each axis the first extent that it meets."""

    def __init__(self, tensors: Mapping[str, Tensor], stated: Mapping[str, int]) -> None:
        self._tensors = tensors
        self.extents: dict[str, int | None] = dict(stated)

    def extent(self, axis: str) -> int:
        if not (extent := self.extents.get(axis)):
            raise InputError(f"the axis {quote(axis)} has no extent; add one, as in where N in 8")
        return extent

    def stored(self, source: str) -> Value:
        """Returns a statement's value, in the type of the tensor that holds it."""
        try:
            statements = parsed(source)
        except InputError as error:  # The call around it is sound, so it is not malformed.
            raise InputError(str(error)) from None
        match statements:
            case [ast.Expr(node)]:
                self._find_extents(node)
                return self._value(node, is_stored=True).number
        raise InputError("it needs one value on its right side")

    def _find_extents(self, node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            self._find_extents(child)
        match node:
            case ast.Name(name) if re.fullmatch(_AXIS, name):
                self.extents.setdefault(name, None)
            case ast.Subscript(ast.Name(name), indices) if name in self._tensors:
                for index, size in zip(_members(indices), self._tensors[name].shape, strict=False):
                    if (axis := _lone_name(index)) in self.extents and not self.extents[axis]:
                        self.extents[axis] = size

    def _value(self, node: ast.expr, *, is_stored: bool = False) -> Value:
        match node:
            case ast.Constant(int(number) | float(number)):
                return values.literal(number)
            case ast.Name("inf" | "nan" as word):
                return values.literal(float(word))
            case ast.Name(name) if name in self.extents:
                return Value(Index(name), "int32")
            case ast.Subscript(ast.Name(name), indices):
                return self._load(name, _members(indices))
            case ast.UnaryOp(ast.USub(), operand):
                return values.negated(self._value(operand))
            case ast.UnaryOp(ast.Invert(), operand):
                return values.inverted(self._value(operand))
            case ast.BinOp(left, op, right) if type(op) in _LOGICAL:
                return values.logical(_LOGICAL[type(op)], self._value(left), self._value(right))
            case ast.BinOp(left, op, right) if type(op) in SYMBOLS:
                symbol = SYMBOLS[type(op)].replace("//", "/")
                return values.arithmetic(symbol, self._value(left), self._value(right))
            case ast.Compare(left, [op], [right]) if type(op) in SYMBOLS:
                return values.compared(SYMBOLS[type(op)], self._value(left), self._value(right))
            case ast.Call(ast.Name("const"), [number], []):
                return self._value(number)
            case ast.Call(ast.Name("const"), [number, wanted], []) | ast.Call(
                ast.Attribute(number, "cast"), [wanted], []
            ):
                return values.cast(self._value(number), self._type(wanted))
            case ast.Call(ast.Attribute(ast.Name(axis), "val"), [], []):
                return values.literal(self.extent(axis))
            case ast.Call(ast.Attribute(value, "when"), [conditions, other], keywords):
                condition = self._condition(conditions, keywords)
                return values.chosen(condition, self._value(value), self._value(other))
            case ast.Call(ast.Attribute(first, "call"), [function, *rest], []) if len(rest) < 2:
                operands = [first, *(each for listed in rest for each in _members(listed))]
                result = values.called(_word(function), list(map(self._value, operands)))
                # These give integers, though a tensor of NNFusion's that holds them is of floats.
                gives_integers = _word(function) in ("floor", "ceil") and result.is_float
                return values.cast(result, "int32") if gives_integers and not is_stored else result
        raise unreadable(node, "use the operators and functions that docs/antares.md lists")

    def _tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise InputError(f"it reads {quote(name)}, which is no input or earlier result")
        return self._tensors[name]

    def _load(self, name: str, nodes: list[ast.expr]) -> Value:
        tensor = self._tensor(name)
        numbers = (self._value(node).number for node in nodes)
        indices = [values.cast(n, "int32").term if n.is_float else n.term for n in numbers]
        if tensor.size == 1 and not indices:
            indices = [0] * len(tensor.shape)
        if len(indices) != len(tensor.shape):
            raise InputError(f"it must read {name} with {len(tensor.shape)} indices")
        return Value(Load(name, tuple(indices)), TYPE_NAMES[tensor.dtype])

    def _type(self, node: ast.expr) -> str:
        match node:
            case ast.Call(ast.Attribute(value, "dtype"), [], []):
                match value:
                    case ast.Name(name) | ast.Subscript(ast.Name(name)) if name not in self.extents:
                        return TYPE_NAMES[self._tensor(name).dtype]
                return self._value(value).number.type
        return values.type_named(_word(node))

    def _condition(self, node: ast.expr, keywords: list[ast.keyword]) -> Value:
        merge = "all"
        for keyword in keywords:
            merge = _word(keyword.value)
            if keyword.arg != "merge_op" or merge not in _MERGES:
                raise unreadable(keyword, "give merge_op=`all` or merge_op=`any`")
        if not _members(node):
            raise InputError("one of its `when` has no condition; give it one")
        return values.logical(_MERGES[merge], *map(self._value, _members(node)))


def _members(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple | ast.List) else [node]


def _word(node: ast.expr) -> str:
    """Returns the name of a type or a function. A shell may have taken its single quotes."""
    match node:
        case ast.Constant(str(word)) | ast.Name(word):
            return word
    raise unreadable(node, "give a name in back quotes there")


def _lone_name(index: ast.expr) -> str:
    """Returns the name that an index is, once zeros that are added and factors of one are gone."""
    match index:
        case ast.Name(name):
            return name
        case (
            ast.BinOp(inner, ast.Add() | ast.Sub(), ast.Constant(0))
            | ast.BinOp(
                ast.Constant(0) | ast.UnaryOp(ast.USub(), ast.Constant(0)), ast.Add(), inner
            )
            | ast.BinOp(inner, ast.Mult() | ast.Div() | ast.FloorDiv(), ast.Constant(1))
            | ast.BinOp(ast.Constant(1), ast.Mult(), inner)
        ):
            return _lone_name(inner)
    return ""
