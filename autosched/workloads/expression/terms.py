"""Defines the parts of an index expression: terms, and the stages that fill tensors with them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from autosched.workloads.tensor import BFLOAT16, BUFFER_DTYPES, Shape

# The types of tensors and casts, as TVM spells them.
TYPES = {"bfloat16" if t == BFLOAT16 else t.name: t for t in BUFFER_DTYPES.values()}
TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
DIVISIONS = ("/", "//", "%")
# These are written between their operands. A higher number binds more tightly.
INFIX = dict.fromkeys(COMPARISONS, 1) | {"+": 2, "-": 2} | dict.fromkeys(("*", "/", "//", "%"), 3)
# TVM's intrinsics, with how many operands each takes. No other function can be called.
MATH = {
    **dict.fromkeys(("exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "sqrt", "rsqrt"), 1),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "erf", "sigmoid"), 1),
    **dict.fromkeys(("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"), 1),
    **dict.fromkeys(("pow", "atan2", "hypot", "fmod", "copysign"), 2),
}
_ROUNDING = ("fabs", "floor", "ceil", "trunc", "round", "nearbyint", "isnan", "popcount")
INTRINSICS = MATH | dict.fromkeys(_ROUNDING, 1)
GUARD = "if_then_else"  # Unlike `select`, it works out only the operand that it picks.
OPERAND_COUNTS = {
    **INTRINSICS,
    **dict.fromkeys((*TYPES, "logical_not", "bitwise_not"), 1),
    **dict.fromkeys((*INFIX, "min", "max", "truncmod", "logical_and", "logical_or"), 2),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor", "shift_left", "shift_right"), 2),
    **dict.fromkeys((GUARD, "select"), 3),
}


@dataclass(frozen=True)
class Index:
    name: str  # `i0` and on run over a stage's results, and `k0` and on are reduced.


@dataclass(frozen=True)
class Load:
    tensor: str
    indices: tuple["Term", ...]


@dataclass(frozen=True)
class Partial:
    """Stands for what a reduction has gathered so far in one of its results."""

    tensor: str


@dataclass(frozen=True)
class Call:
    function: str  # A key of OPERAND_COUNTS.
    operands: tuple["Term", ...]


# A float is a float32. An integer takes the type of the operand beside it, as an index does.
Term = Index | Load | Partial | Call | int | float


@dataclass(frozen=True)
class Stage:
    """Computes tensors of one shape, an element at a time.

    In a reduction each result begins as its start, and becomes its value at every step.
    """

    results: tuple[str, ...]
    shape: Shape
    values: tuple[Term, ...]
    reduced: Shape = ()
    starts: tuple[Term, ...] = ()

    @property
    def name(self) -> str:
        return self.results[0]

    @property
    def spatial_axes(self) -> dict[str, int]:
        return {f"i{number}": size for number, size in enumerate(self.shape)}

    @property
    def reduced_axes(self) -> dict[str, int]:
        return {f"k{number}": size for number, size in enumerate(self.reduced)}

    @property
    def axes(self) -> dict[str, int]:
        return self.spatial_axes | self.reduced_axes

    @property
    def steps(self) -> int:
        return math.prod(self.axes.values())

    @property
    def parts(self) -> list[Term]:
        return [part for term in (*self.values, *self.starts) for part in parts_of(term)]

    @property
    def loads(self) -> list[Load]:
        return list(dict.fromkeys(part for part in self.parts if isinstance(part, Load)))

    def value_at(self, indices: Sequence[Term]) -> Term:
        """Returns the term for one element of its result, for a stage that reduces nothing."""
        return substituted(self.values[0], dict(zip(self.spatial_axes, indices, strict=True)))

    @property
    def summand(self) -> Term | None:
        """Returns the term that it adds up, if it is a plain sum from zero."""
        match self.values, self.starts:
            case [Call("+", (Partial(), term))], [0 | Call(_, (0,)) as start]:
                is_zero = not isinstance(start, Call) or start.function in TYPES
                is_plain = not any(isinstance(part, Partial) for part in parts_of(term))
                return term if is_zero and is_plain else None
        return None


def call(function: str, *operands: Term) -> Call:
    return Call(function, operands)


def constant(value: float, type_name: str) -> Term:
    """Returns a number of that type."""
    number = float(value) if "float" in type_name else int(value)
    return number if type_name in ("float32", "int32", "int64") else call(type_name, number)


def children(term: Term) -> tuple[Term, ...]:
    if isinstance(term, Load):
        return term.indices
    return term.operands if isinstance(term, Call) else ()


def parts_of(term: Term) -> Iterator[Term]:
    """Yields the term and all that it is made of, from left to right."""
    yield term
    for child in children(term):
        yield from parts_of(child)


def is_within(term: Term, most_parts: int, most_depth: int) -> bool:
    """Tells whether a term is so small, without walking all of one that is not."""
    level = [term]
    for _ in range(most_depth):
        most_parts -= len(level)
        level = [child for part in level for child in children(part)]
        if most_parts < len(level) or not level:
            break
    return not level


def operands_of(function: str, term: Term) -> list[Term]:
    """Returns the terms that a chain of one function joins, or else the term alone."""
    if isinstance(term, Call) and term.function == function:
        return [each for operand in term.operands for each in operands_of(function, operand)]
    return [term]


def indices_in(term: Term) -> set[str]:
    return {part.name for part in parts_of(term) if isinstance(part, Index)}


def is_position(term: Term) -> bool:
    """Tells whether a term is integer arithmetic on indices, which depends on no tensor."""
    if isinstance(term, Call):
        keeps_type = term.function not in (*TYPES, *INTRINSICS)
        return keeps_type and all(map(is_position, term.operands))
    return isinstance(term, Index | int)


def operations_of(term: Term) -> list[str]:
    """Returns the functions that a term applies to values, without the arithmetic of indices."""
    if not isinstance(term, Call) or is_position(term):
        return []
    distinct = dict.fromkeys(term.operands)
    return [term.function, *(name for operand in distinct for name in operations_of(operand))]


def with_children(term: Term, change: Callable[[Term], Term]) -> Term:
    """Returns the term with each of its children changed."""
    match term:
        case Load(tensor, indices):
            return Load(tensor, tuple(map(change, indices)))
        case Call(function, operands):
            return Call(function, tuple(map(change, operands)))
    return term


def substituted(term: Term, indices: Mapping[str, Term]) -> Term:
    """Returns the term with other terms in the place of its indices."""
    if isinstance(term, Index):
        return indices[term.name]
    return with_children(term, lambda child: substituted(child, indices))
