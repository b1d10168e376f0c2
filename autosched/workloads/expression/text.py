"""Writes stages as text, and reads them back. The text is parsed, and never run.

A stage reads `y0=sqrt(t0[i0])`, `t0=sum(x0[i0,k0],k0=64)` or `t0=reduce(STEP,START,k0=64)`.
"""

import ast
from collections.abc import Mapping, Sequence

from autosched.errors import InputError
from autosched.workloads.expression.terms import (
    INFIX,
    OPERAND_COUNTS,
    TYPE_NAMES,
    Call,
    Index,
    Load,
    Partial,
    Stage,
    Term,
    call,
    constant,
)
from autosched.workloads.fields import quote
from autosched.workloads.tensor import Tensor

SYMBOLS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="},
}
_LARGEST_INTEGER = 2**63 - 1


def stage_text(stage: Stage) -> str:
    extents = "".join(f",{name}={size}" for name, size in stage.reduced_axes.items())
    if stage.summand is not None:
        value = f"sum({_text(stage.summand)}{extents})"
    elif stage.starts:
        value = f"reduce({_grouped(stage.values)},{_grouped(stage.starts)}{extents})"
    else:
        value = _grouped(stage.values)
    return f"{','.join(stage.results)}={value}"


def _grouped(terms: Sequence[Term]) -> str:
    return _listed(terms) if len(terms) == 1 else f"({_listed(terms)})"


def _listed(terms: Sequence[Term]) -> str:
    return ",".join(map(_text, terms))


def _text(term: Term, least_binding: int = 0) -> str:
    match term:
        case Index(name) | Partial(name) | Load(name, ()):
            return name
        case Load(tensor, indices):
            return f"{tensor}[{_listed(indices)}]"
        case Call(symbol, (left, right)) if symbol in INFIX:
            binding = INFIX[symbol]
            # Python would read two comparisons in a row as a chain.
            text = f"{_text(left, max(2, binding))}{symbol}{_text(right, binding + 1)}"
            return text if binding >= least_binding else f"({text})"
        case Call(function, operands):
            return f"{function}({_listed(operands)})"
    return repr(term)


def parse_stages(text: str, tensors: Mapping[str, Tensor]) -> tuple[Stage, ...]:
    try:
        statements = ast.parse(text.replace("\0", "?")).body
        return tuple(_stage(statement, tensors) for statement in statements)
    except SyntaxError as error:
        place = max(0, (error.offset or 1) - 1)
        raise InputError(f"field 'f' cannot be read at {quote(text[place:])}") from None
    except (RecursionError, MemoryError):
        raise InputError("field 'f' is nested too deeply; split it into stages") from None


def _stage(statement: ast.stmt, tensors: Mapping[str, Tensor]) -> Stage:
    if not isinstance(statement, ast.Assign) or len(statement.targets) != 1:
        raise _unreadable(statement, "write each stage as in y0=x0[i0]*2.0")
    results = tuple(map(ast.unparse, _members(statement.targets[0])))
    if not results or not tensors.keys() >= set(results):
        raise _unreadable(statement.targets[0], "declare it, as in y0+float32_8_8")
    shape = tensors[results[0]].shape
    match statement.value:
        case ast.Call(ast.Name("sum"), [summand], [_, *_] as extents):
            values = [call("+", Partial(results[0]), _term(summand, ()))]
            starts = [constant(0, TYPE_NAMES[tensors[results[0]].dtype])]
        case ast.Call(ast.Name("reduce"), [steps, firsts], [_, *_] as extents):
            values = [_term(step, results) for step in _members(steps)]  # type: ignore[misc]
            starts = [_term(first, ()) for first in _members(firsts)]
        case value:
            values = [_term(member, ()) for member in _members(value)]  # type: ignore[misc]
            starts, extents = [], []
    if len(values) != len(results) or (extents and len(starts) != len(results)):
        raise _unreadable(statement, "give one value for each result")
    return Stage(results, shape, tuple(values), _extents(extents), tuple(starts))


def _extents(keywords: Sequence[ast.keyword]) -> tuple[int, ...]:
    sizes = []
    for number, keyword in enumerate(keywords):
        size = getattr(keyword.value, "value", None)
        if keyword.arg != f"k{number}" or type(size) is not int or size < 1:
            raise _unreadable(keyword, f"give the size of k{number} here, as in k{number}=64")
        sizes.append(size)
    return tuple(sizes)


def _members(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [node]


def _term(node: ast.expr, partials: Sequence[str]) -> Term:
    def terms(*nodes: ast.expr) -> tuple[Term, ...]:
        return tuple(_term(each, partials) for each in nodes)

    match node:
        case ast.Constant(int(number)) if abs(number) <= _LARGEST_INTEGER:
            return int(number)
        case ast.Constant(float(fraction)):
            return fraction
        case ast.Name("inf" | "nan" as word):
            return float(word)
        case ast.Name(name) if name.startswith(("i", "k")):
            return Index(name)
        case ast.Name(name):
            return Partial(name) if name in partials else Load(name, ())
        case ast.Subscript(ast.Name(name), indices):
            return Load(name, terms(*_members(indices)))
        case ast.UnaryOp(ast.USub(), operand):
            (inner,) = terms(operand)
            return -inner if isinstance(inner, int | float) else call("*", inner, -1)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in SYMBOLS:
            return Call(SYMBOLS[type(op)], terms(left, right))
        case ast.Call(ast.Name(name), operands, []) if OPERAND_COUNTS.get(name) == len(operands):
            return Call(name, terms(*operands))
    raise _unreadable(node, "use the operators and functions that docs/any-operator.md lists")


def _unreadable(node: ast.AST, fix: str) -> InputError:
    return InputError(f"field 'f' cannot have {quote(ast.unparse(node))}; {fix}")
