"""Judges a library's outputs against ONNX Runtime's, on the model as the user gave it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import onnx

from autosched.compile.guard.comparison import describe_difference, form, relative_errors
from autosched.compile.guard.random_samples import random_inputs
from autosched.compile.guard.running import as_arrays
from autosched.compile.guard.sample import Arrays
from autosched.compile.guard.second_opinions import jittered_runs, run_precisely
from autosched.devices.precision import STRICTEST
from autosched.errors import AutoschedError
from autosched.system.onnx_runtime import open_session

_JITTERED_RUNS = 32
# Each is a jitter and the least move that counts, in tolerances. The first is about what right
# kernels round by. The second is more than they ever do, so it excuses only a value that jumps.
_JITTERS = ((0.1, 0.0), (1.0, 30.0))


class RefusedError(AutoschedError):
    """ONNX Runtime cannot run the model on these inputs."""


@dataclass
class Judgement:
    """Says what one run of a library showed."""

    error: float = 0.0  # The largest relative error of the values that were compared.
    mismatch: str | None = None
    undecided: dict[str, int] = field(default_factory=dict)  # Values that rounding decides.
    used_float64: bool = False
    undefined_at: onnx.NodeProto | None = None


class Reference:
    def __init__(self, model: onnx.ModelProto, threads: int) -> None:
        self.model = model
        self.names = [entry.name for entry in model.graph.output]
        self._session = open_session(model.SerializeToString(), threads, quiet=True)

    @cached_property
    def inputs(self) -> Arrays:
        return random_inputs(self.model)

    def run(self, inputs: Arrays | None = None) -> list[np.ndarray]:
        try:
            return list(self._session.run(None, inputs or self.inputs))
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise RefusedError(" ".join(str(error).split())[-300:]) from error

    def check(self, results: Any, tolerance: float = STRICTEST.model_tolerance) -> float:
        """Returns the largest relative error of a run on `inputs`, or raises if it is wrong."""
        judgement = self.judge(self.inputs, as_arrays(results), self.run(), tolerance)
        if judgement.mismatch:
            raise AutoschedError(judgement.mismatch)
        return judgement.error

    def judge(
        self,
        inputs: Arrays,
        results: Sequence[np.ndarray],
        expected: Sequence[np.ndarray],
        tolerance: float,
    ) -> Judgement:
        if len(results) != len(expected):
            return Judgement(mismatch=f"there are {len(results)} outputs for {len(expected)}")
        outputs = []
        for name, result, right in zip(self.names, results, expected, strict=True):
            if form(result) != form(right):
                problem = f"it is {form(result)} where {form(right)} is right"
                return Judgement(mismatch=_mismatch(name, problem))
            outputs.append(_Output(name, result, right, tolerance))

        judgement = Judgement()
        if any(output.is_wrong for output in outputs):
            self._allow_for_long_sums(inputs, outputs, judgement)
        for jitter, least_move in _JITTERS:
            if any(output.is_wrong for output in outputs):
                self._allow_for_rounding(
                    inputs, outputs, jitter * tolerance, least_move * tolerance
                )
        for output in outputs:
            if output.is_wrong:
                problem = describe_difference(output.result, output.expected, output.wrong)
                judgement.mismatch = _mismatch(output.name, problem)
                break
            undecided = output.undecided
            if undecided.any():
                judgement.undecided[output.name] = int(undecided.sum())
            judgement.error = max(judgement.error, float(output.errors[~undecided].max(initial=0)))
        return judgement

    def _allow_for_long_sums(
        self, inputs: Arrays, outputs: list["_Output"], judgement: Judgement
    ) -> None:
        # A second opinion that cannot be had leaves the mismatch standing.
        with suppress(Exception):
            run = run_precisely(self.model, inputs)
            judgement.undefined_at = run.undefined_at
            for output, precise in zip(outputs, run.outputs, strict=True):
                was_nearer = output.allow_nearer(precise)
                judgement.used_float64 |= was_nearer and run.has_long_sums

    def _allow_for_rounding(
        self, inputs: Arrays, outputs: list["_Output"], jitter: float, least_move: float
    ) -> None:
        with suppress(Exception):
            for run in islice(jittered_runs(self.model, inputs, jitter), _JITTERED_RUNS):
                for output, jittered in zip(outputs, run, strict=True):
                    output.allow_move(jittered, least_move)
                if not any(output.is_wrong for output in outputs):
                    return


class _Output:
    """Holds the errors of one output's values, and how much of them the second opinions excuse."""

    def __init__(
        self, name: str, result: np.ndarray, expected: np.ndarray, tolerance: float
    ) -> None:
        self.name = name
        self.result = result
        self.expected = expected
        self.errors = relative_errors(result, expected)
        self._tolerance = tolerance
        self.wrong = self.errors > tolerance
        self.undecided = np.zeros_like(self.wrong)

    @property
    def is_wrong(self) -> bool:
        return bool(self.wrong.any())

    def allow_nearer(self, precise: np.ndarray) -> bool:
        """Excuses the values that are nearer to `precise`, and returns whether there were any."""
        ours = relative_errors(self.result, precise)
        theirs = relative_errors(self.expected, precise)
        nearer = self.wrong & np.isfinite(ours) & (ours <= np.maximum(theirs, self._tolerance))
        self.errors = np.where(nearer, ours, self.errors)
        self.undecided |= nearer & (ours > self._tolerance)
        self.wrong &= ~nearer
        return bool(nearer.any())

    def allow_move(self, jittered: np.ndarray, least_move: float) -> None:
        """Excuses the values that jitter moved about as far as they are off."""
        if self.is_wrong and jittered.shape == self.expected.shape:
            moves = relative_errors(jittered, self.expected)
            as_far = (moves > least_move) & ((self.errors - self._tolerance) / 2 <= moves)
            self.undecided |= self.wrong & as_far
            self.wrong &= ~as_far


def _mismatch(name: str, problem: str) -> str:
    return f"output {name!r} does not match ONNX Runtime: {problem}"
