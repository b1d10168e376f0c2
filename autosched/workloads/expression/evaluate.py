"""Works out terms and stages with NumPy, which shares nothing with TVM's reading of them."""

from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

import numpy as np

from autosched.workloads.elements import as_elements, as_numbers
from autosched.workloads.expression.terms import (
    GUARD,
    TYPES,
    Call,
    Index,
    Load,
    Partial,
    Stage,
    Term,
)
from autosched.workloads.formula import UNARY
from autosched.workloads.tensor import BFLOAT16, DType, Tensor

LinearForm = tuple[int, dict[str, int]]  # An offset, and a step along each axis.


def _divide(left: Any, right: Any) -> Any:
    if np.result_type(left, right).kind == "f":
        return np.divide(left, right)
    return (left - np.fmod(left, right)) // right  # Integers round towards zero.


# Any other function has the same name in NumPy.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "/": _divide},
    **{"//": np.floor_divide, "%": np.mod, "truncmod": np.fmod},
    **{"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal},
    **{"==": np.equal, "!=": np.not_equal, "min": np.minimum, "max": np.maximum},
    **{"shift_left": np.left_shift, "shift_right": np.right_shift, "popcount": np.bitwise_count},
    **{"erf": UNARY["erf"], "sigmoid": UNARY["sigmoid"], "nearbyint": np.rint},
    **{GUARD: np.where, "select": np.where},
    "exp10": lambda x: 10**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def value_of(term: Term, known: Mapping[str, Any]) -> Any:
    """Returns a term's values, given those of its indices and tensors by name."""
    match term:
        case Index(name) | Partial(name):
            return known[name]
        case Load(tensor, indices):
            array = known[tensor]
            # A guarded load may be out of bounds where its value is not used.
            places = zip((value_of(index, known) for index in indices), array.shape, strict=True)
            return array[tuple(np.clip(place, 0, size - 1) for place, size in places)]
        case Call(function, operands):
            values = [value_of(operand, known) for operand in operands]
            if function in TYPES:
                return _cast(values[0], TYPES[function])
            with np.errstate(all="ignore"):
                return (_FUNCTIONS.get(function) or getattr(np, function))(*values)
    return term


def results_of(
    stage: Stage, known: Mapping[str, np.ndarray], tensors: Mapping[str, Tensor]
) -> dict[str, np.ndarray]:
    """Returns a stage's results. A reduction takes one NumPy step for each of its own."""

    def filled(terms: tuple[Term, ...], values: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return {
            name: np.broadcast_to(_cast(value_of(term, values), tensors[name].dtype), stage.shape)
            for name, term in zip(stage.results, terms, strict=True)
        }

    places = dict(zip(stage.spatial_axes, np.indices(stage.shape, sparse=True), strict=True))
    results = filled(stage.starts, {**known, **places}) if stage.starts else {}
    for step in product(*map(range, stage.reduced)):
        places |= zip(stage.reduced_axes, map(np.array, step), strict=True)
        results = filled(stage.values, {**known, **places, **results})
    return results


def linear_form(index: Term, axes: Mapping[str, int]) -> LinearForm | None:
    """Returns an index's offset and its step along each axis that moves it, if it is linear."""
    match index:
        case int(offset):
            return offset, {}
        case Index(name):
            return 0, {name: 1} if axes[name] > 1 else {}
        case Call("+" | "-" | "*" as symbol, operands):
            left, right = (linear_form(operand, axes) for operand in operands)
            if left is None or right is None:
                return None
            if symbol != "*":
                return _added(left, _scaled(right, 1 if symbol == "+" else -1))
            varying, (factor, steps) = sorted((left, right), key=lambda form: not form[1])
            return None if steps else _scaled(varying, factor)
    return None


def _scaled(form: LinearForm, factor: int) -> LinearForm:
    offset, steps = form
    return offset * factor, {axis: step * factor for axis, step in steps.items() if factor}


def _added(left: LinearForm, right: LinearForm) -> LinearForm:
    steps = {axis: left[1].get(axis, 0) + right[1].get(axis, 0) for axis in left[1] | right[1]}
    return left[0] + right[0], {axis: step for axis, step in steps.items() if step}


def index_range(form: LinearForm, axes: Mapping[str, int]) -> tuple[int, int]:
    """Returns the least and the greatest value of a linear index."""
    offset, steps = form
    reaches = [step * (axes[axis] - 1) for axis, step in steps.items()]
    below = sum(reach for reach in reaches if reach < 0)
    return offset + below, offset + sum(reaches) - below


def _cast(values: Any, dtype: DType) -> np.ndarray:
    if dtype == BFLOAT16:
        return as_numbers(as_elements(np.asarray(values), dtype))
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype.name)
