"""Applies Antares' operators and functions to terms, by its rules for types."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from autosched.errors import InputError
from autosched.workloads.expression.terms import (
    GUARD,
    INTRINSICS,
    TYPES,
    Term,
    call,
    constant,
    is_position,
)
from autosched.workloads.fields import quote

BOOL = "bool"  # The type of a comparison, which is int8 once it is used as a number.
LARGEST_INTEGER = 2**63 - 1

# Arithmetic on two types gives the first of these that either has, and else the left one.
_PREFERRED = "float64", "float32", "float16", "int32", "int16", "int8"
_WIDEST_FIRST = "float64", "float32", "float16", "int64", "uint64", "uint32", "int32", "int16"
_C_TYPES = {"half": "float16", "float": "float32", "double": "float64", "int": "int32"}
_OTHER_NAMES = {"abs": "fabs", "rfloor": "floor", "rceil": "ceil", "fmax": "max", "fmin": "min"}
_OPERAND_COUNTS = INTRINSICS | {"max": 2, "min": 2, "normcdf": 1, "remainder": 1}
# The first gives no number, and the second takes integers alone.
del _OPERAND_COUNTS["isnan"], _OPERAND_COUNTS["popcount"]


class Value(NamedTuple):
    term: Term
    type: str

    @property
    def is_float(self) -> bool:
        return self.type.startswith("float")

    @property
    def number(self) -> "Value":
        return cast(self, "int8") if self.type == BOOL else self

    @property
    def truth(self) -> Term:
        return self.term if self.type == BOOL else call("!=", self.term, constant(0, self.type))


def type_named(name: str) -> str:
    name = _C_TYPES.get(name, name)
    if name not in TYPES or name in (BOOL, "bfloat16"):
        raise InputError(f"the type {quote(name)} is unknown; use one such as float32 or int64")
    return name


def literal(number: float) -> Value:
    if isinstance(number, float):
        return Value(number, "float32")
    if abs(number) > LARGEST_INTEGER:
        raise InputError("one of its whole numbers does not fit in 64 bits; write it as a float")
    return Value(int(number), "int32" if abs(number) <= 2**31 else "int64")


def cast(value: Value, type_name: str) -> Value:
    term = value.term
    if value.type == type_name:
        return value
    if isinstance(term, int | float) and abs(term) <= LARGEST_INTEGER:
        return Value(constant(term, type_name), type_name)
    # An index takes the type of the integer beside it.
    needs_no_cast = type_name in ("int32", "int64") and value.type != BOOL and is_position(term)
    return Value(term if needs_no_cast else call(type_name, term), type_name)


def _alike(values: Sequence[Value], ranking: Sequence[str]) -> tuple[list[Term], str]:
    """Returns the terms in the one type that ranks first, and that type."""
    types = [value.number.type for value in values]
    common = next((name for name in ranking if name in types), types[0])
    return [cast(value, common).term for value in values], common


def arithmetic(symbol: str, left: Value, right: Value) -> Value:
    terms, type_name = _alike([left, right], _PREFERRED)
    if symbol in "/%" and terms[1] == 0:
        raise InputError("it divides by zero; correct the divisor")
    return Value(call(symbol, *terms), type_name)


def negated(value: Value) -> Value:
    if isinstance(value.term, int | float):
        return Value(-value.term, value.type)
    return arithmetic("*", value, cast(literal(-1), value.number.type))


def compared(symbol: str, left: Value, right: Value) -> Value:
    terms, _ = _alike([left, right], _WIDEST_FIRST)
    return Value(call(symbol, *terms), BOOL)


def logical(function: str, *values: Value) -> Value:
    """Joins any number of conditions with `logical_and` or `logical_or`."""
    return Value(reduce(partial(call, function), (value.truth for value in values)), BOOL)


def inverted(value: Value) -> Value:
    return Value(call("logical_not", value.truth), BOOL)


def chosen(condition: Value, value: Value, other: Value) -> Value:
    if isinstance(other.term, int | float) and value.is_float >= other.is_float:
        other = cast(other, value.number.type)
    terms, type_name = _alike([value, other], _WIDEST_FIRST)
    return Value(call(GUARD, condition.truth, *terms), type_name)


def called(name: str, values: Sequence[Value]) -> Value:
    """Returns a C function of the values, in the type of the first."""
    known = _OTHER_NAMES.keys() | _OPERAND_COUNTS.keys()
    name = name if name in known else name.removesuffix("f")
    function = _OTHER_NAMES.get(name, name)
    if _OPERAND_COUNTS.get(function) != len(values):
        raise InputError(f"there is no function {quote(name)} that takes {len(values)} operands")
    first = values[0].number
    if function not in ("max", "min") and not first.is_float:
        values = [cast(first, "float64"), *values[1:]]
    terms, type_name = _alike(values, _WIDEST_FIRST)
    return cast(Value(_applied(function, terms, type_name), type_name), first.type)


def _applied(function: str, terms: Sequence[Term], type_name: str) -> Term:
    number = partial(constant, type_name=type_name)
    if function == "remainder":
        return call("%", *terms, number(1))
    if function == "normcdf":
        error_function = call("erf", call("*", *terms, number(math.sqrt(0.5))))
        return call("*", call("+", error_function, number(1)), number(0.5))
    return call(function, *terms)
