"""Evaluates an Antares expression as Antares does: by running it as Python, here over NumPy.

It shares nothing with the reader. Only the tests' own expressions ever reach it.
"""

import math
import operator
import re

import numpy as np

_RANKED = ["float64", "float32", "float16", "int32", "int16", "int8"]
_erf = np.vectorize(math.erf, otypes=[float])
_FUNCTIONS = {
    "max": np.maximum,
    "min": np.minimum,
    "erf": _erf,
    "normcdf": lambda x: (1 + _erf(x / math.sqrt(2))) / 2,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rfloor": np.floor,
    "rceil": np.ceil,
    "remainder": lambda x: x - np.floor(x),
}
_REDUCTIONS = {"+": np.sum, "*": np.prod, ">": np.max, "<": np.min}


def _divide(left, right):
    quotient = np.true_divide(left, right)
    return quotient if left.dtype.kind == "f" else np.trunc(quotient)


def _arithmetic(function, swapped=False):
    def method(self, other):
        left, right = (_value(other), self) if swapped else (self, _value(other))
        types = left.dtype(), right.dtype()
        common = next((name for name in _RANKED if name in types), types[0])
        return Value(function(left.array.astype(common), right.array.astype(common)), common)

    return method


def _test(function):
    return lambda self, other: Value(function(self.array, _value(other).array), "int8")


class Value:
    def __init__(self, array, dtype):
        self.array = np.asarray(array).astype({"float": "float32"}.get(dtype, dtype))

    __add__, __radd__ = _arithmetic(np.add), _arithmetic(np.add, True)
    __sub__, __rsub__ = _arithmetic(np.subtract), _arithmetic(np.subtract, True)
    __mul__, __rmul__ = _arithmetic(np.multiply), _arithmetic(np.multiply, True)
    __truediv__ = __floordiv__ = _arithmetic(_divide)
    __rtruediv__ = __rfloordiv__ = _arithmetic(_divide, True)
    __mod__, __rmod__ = _arithmetic(np.mod), _arithmetic(np.mod, True)
    __lt__, __le__, __eq__ = map(_test, (operator.lt, operator.le, operator.eq))
    __gt__, __ge__, __ne__ = map(_test, (operator.gt, operator.ge, operator.ne))
    __and__, __or__ = _test(np.logical_and), _test(np.logical_or)

    def __neg__(self):
        return Value(-self.array, self.dtype())

    def __invert__(self):
        return self == 0

    def dtype(self):
        return self.array.dtype.name

    def cast(self, dtype):
        return Value(self.array, dtype)

    def when(self, conditions, other, merge_op="all"):
        held = np.broadcast_arrays(*(condition.array != 0 for condition in _listed(conditions)))
        picked = np.where(getattr(np, merge_op)(held, axis=0), self.array, _value(other).array)
        return Value(picked, self.dtype())

    def call(self, name, others=()):
        operands = [value.array.astype(np.float64) for value in [self, *_listed(others)]]
        result = Value((_FUNCTIONS.get(name) or getattr(np, name))(*operands), self.dtype())
        if name not in ("floor", "ceil"):
            return result
        rounded = result.cast("int32")
        rounded.stored = result
        return rounded


def _value(given):
    if isinstance(given, Value):
        return given
    return Value(given, "int32" if isinstance(given, int) else "float32")


def _listed(given):
    return list(map(_value, given if isinstance(given, list | tuple) else [given]))


class _Tensor:
    def __init__(self, array, extents):
        self._array, self._extents = array, extents

    def dtype(self):
        return self._array.dtype.name

    def __getitem__(self, indices):
        indices = _listed(indices)
        for index, size in zip(indices, self._array.shape, strict=False):
            if hasattr(index, "axis"):
                self._extents.setdefault(index.axis, size)
        # A guarded read may be out of bounds where its value is not used.
        places = zip(indices, self._array.shape, strict=False)
        return Value(
            self._array[tuple(np.clip(i.array, 0, n - 1) for i, n in places)], self.dtype()
        )


def _statement(text, tensors):
    text, _, clause = text.replace("`", "'").replace("[]", "[0]").partition(" where ")
    name, listed, sign, source = re.match(r"\s*(\w+)\[(.*?)\]\s*([+*<>]?)=!?(.*)", text).groups()
    source = re.sub(r"\b([A-Z]\w*) (?:[+-] 0|\* 1)(?=[,\]])", r"\1", source)
    extents = {axis: int(size) for axis, size in re.findall(r"(\w+) in (\d+)", clause)}
    kept = re.findall(r"[A-Z]\w*", listed)
    axes = list(dict.fromkeys([*kept, *re.findall(r"\b[A-Z]\w*", source), *extents]))
    for _ in range(2):  # The first time finds the extents.
        names = {name: _Tensor(array, extents) for name, array in tensors.items()}
        shape = [extents.get(axis, 1) for axis in axes]
        for axis, size, indices in zip(axes, shape, np.indices(shape, sparse=True), strict=True):
            names[axis] = Value(indices, "int32")
            names[axis].axis, names[axis].val = axis, lambda size=size: _value(size)
        names["const"] = lambda number, dtype=None: (
            Value(number, dtype) if dtype else _value(number)
        )
        with np.errstate(all="ignore"):
            value = _value(eval(source.strip(), names))
    array = np.broadcast_to(getattr(value, "stored", value).array, shape)
    wide = array.astype(np.float64) if array.dtype.kind == "f" else array
    result = _REDUCTIONS[sign or "+"](wide, axis=tuple(range(len(kept), len(axes))))
    return name, np.atleast_1d(result).astype(array.dtype)


def _call(expression):
    def einstein_v2(exprss, input_dict, extra_outputs=()):
        return exprss, input_dict, list(extra_outputs)

    return eval(expression.strip().removeprefix("-").strip(), {"einstein_v2": einstein_v2})


def random_inputs(expression, seed=0):
    """Returns inputs in the order of `input_dict`. Integers are small enough to index with."""
    rng = np.random.default_rng(seed)
    least = 0.25 if re.search("`(r?sqrt|log|pow)`", expression) else -1
    inputs = {}
    for name, described in _call(expression)[1].items():
        shape, dtype = described["shape"] or [1], described["dtype"]
        drawn = rng.uniform(least, 1, shape) if "float" in dtype else rng.integers(-3, 4, shape)
        inputs[name] = drawn.astype(dtype)
    return inputs


def evaluate(expression, inputs):
    statements, _, outputs = _call(expression)
    tensors = dict(inputs)
    for text in filter(str.strip, statements.split(";")):
        name, result = _statement(text, tensors)
        tensors[name] = result
    return {output: tensors[output] for output in [*outputs, name]}


def assert_matches(results, expression, inputs, tolerance=1e-4):
    expected = evaluate(expression, inputs)
    assert len(results) == len(expected)
    for result, wanted in zip(results, expected.values(), strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        is_defined = np.isfinite(wanted)
        assert is_defined.any()
        allowed = tolerance * np.abs(wanted[is_defined]).max() if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(result[is_defined], wanted[is_defined], rtol=0, atol=allowed)
