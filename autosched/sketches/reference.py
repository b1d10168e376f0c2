"""Runs an expression's unscheduled function, and judges candidates' outputs against it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from autosched.errors import AutoschedError
from autosched.workloads.elements import as_numbers
from autosched.workloads.expression.terms import (
    TYPE_NAMES,
    Index,
    Load,
    Partial,
    Stage,
    call,
    constant,
)
from autosched.workloads.expression.workload import Expression
from autosched.workloads.tensor import FLOAT64, Tensor

# Narrow floats round at every step of a sum, so the order of its terms shows.
_NARROW_TOLERANCES = {"float16": 2e-2, "bfloat16": 1e-1}
_FLOAT32_STEP = 2.0**-24
# Where floats decide an integer, a near tie may go the other way in so many of the results.
_UNDECIDED_SHARE = 1e-3


def unscheduled_outputs(
    expression: Expression, inputs: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Returns the outputs of plain loops on this machine's CPU, with sums of floats in float64."""
    from autosched.sketches.build import run_on_host
    from autosched.sketches.function import prim_func

    outputs = {name: np.zeros(t.shape, t.dtype.name) for name, t in expression.outputs.items()}
    arrays: list[Any] = [*(inputs[name] for name in expression.inputs), *outputs.values()]
    run_on_host(prim_func(_with_wide_sums(expression)), arrays)
    if not any(np.isfinite(as_numbers(output)).any() for output in outputs.values()):
        raise AutoschedError(
            "no result is finite on these inputs, so nothing could be checked; "
            "give others, with `inputs=` in Python"
        )
    return outputs


def _with_wide_sums(expression: Expression) -> Expression:
    tensors = dict(expression.tensors)
    stages = []
    for stage in expression.stages:
        type_name = TYPE_NAMES[tensors[stage.name].dtype]
        if stage.summand is None or "float" not in type_name:
            stages.append(stage)
            continue
        wide = next(name for number in range(1000) if (name := f"t{number}") not in tensors)
        tensors[wide] = Tensor(stage.shape, FLOAT64)
        step = call("+", Partial(wide), call("float64", stage.summand))
        total = Load(wide, tuple(map(Index, stage.spatial_axes)))
        stages += [
            replace(stage, results=(wide,), values=(step,), starts=(constant(0, "float64"),)),
            Stage(stage.results, stage.shape, (call(type_name, total),)),
        ]
    return Expression(tensors, tuple(stages))


def output_mismatch(
    expression: Expression, result: np.ndarray, expected: np.ndarray, tolerance: float
) -> str | None:
    """Says how one output is wrong, if it is. Integers must be exact."""
    result, expected = as_numbers(result), as_numbers(expected)
    types = {TYPE_NAMES[tensor.dtype] for tensor in expression.tensors.values()}
    if expected.dtype.kind != "f":
        differing = int(
            (result.view(f"u{result.itemsize}") != expected.view(f"u{result.itemsize}")).sum()
        )
        has_floats = any("float" in name for name in types)
        if differing <= has_floats * _UNDECIDED_SHARE * expected.size:
            return None
        return f"differs from the unscheduled function in {differing} of {expected.size} results"
    longest = max(stage.steps // np.prod(stage.shape, dtype=int) for stage in expression.stages)
    tolerance += _FLOAT32_STEP * np.sqrt(longest)
    tolerance = max([tolerance, *(_NARROW_TOLERANCES.get(name, 0) for name in types)])
    defined = np.isfinite(expected)
    wanted = expected[defined].astype(np.float64)
    error = float(np.abs(result[defined] - wanted).max(initial=0))
    allowed = tolerance * float(np.abs(wanted).max(initial=0))
    if error <= allowed:
        return None
    return f"differs from the unscheduled function by {error:.3g}, where {allowed:.3g} is allowed"
