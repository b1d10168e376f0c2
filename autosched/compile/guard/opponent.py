"""Chooses the library that a compiled model is timed beside, and checks that it is right."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from autosched.backends.models import ModelRuntime
from autosched.compile.guard.check import Guard
from autosched.compile.guard.closeness import norm_error
from autosched.errors import AutoschedError
from autosched.graph.onnx.file import simplified, upgraded
from autosched.measure.measurer import describe

_OPSET = 18  # From here on, each operator takes its axes as an input.
_MOST_ERROR = 0.2  # A library may keep all its tensors in BF16.


class Rival(NamedTuple):
    name: str
    run: Callable[[], object]
    error: float | None = None  # Its error from the reference, unless it is the reference.
    gap: str | None = None  # Why the reference stands in for a library on the model's device.


def find_rival(path: Path, guard: Guard, runtime: ModelRuntime) -> Rival:
    inputs = guard.timed_inputs
    reference = Rival(runtime.reference_name, partial(guard.reference.run, inputs))
    try:
        opponent = runtime.opponent(
            lambda: simplified(path, upgraded(path, guard.model, _OPSET)), inputs
        )
        if opponent is None:
            return reference
        pairs = zip(opponent.outputs, guard.reference.run(inputs), strict=True)
        error = max(norm_error(theirs.astype(right.dtype), right) for theirs, right in pairs)
        if not error <= _MOST_ERROR:
            raise AutoschedError(f"{opponent.name} has an error of {error:.2g}")
    except Exception as failure:  # The library may raise anything, and the model is still right.
        return reference._replace(gap=describe(failure))
    return Rival(opponent.name, opponent.run, error)
