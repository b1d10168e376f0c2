"""Judges a low-precision model by its error, since no two runtimes give it the same values.

One value that rounds the other way changes thousands in the layers after it. So the library's
error from a model without that rounding is held to the error of a faithful run with it.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from autosched.compile.compilation import Accuracy, Check
from autosched.compile.guard.check import Candidate, Evidence, Guard, outputs_on
from autosched.compile.guard.closeness import Runs, integer_slack, norm_error, top1_agreement
from autosched.compile.guard.comparison import form
from autosched.compile.guard.overflow import REMEDY, overflows
from autosched.compile.guard.reference import Judgement
from autosched.compile.guard.sample import Sample
from autosched.compile.guard.yardsticks import rounded_to, without_rounding
from autosched.devices.precision import allowed_model_error
from autosched.errors import AutoschedError
from autosched.graph.onnx import walk
from autosched.graph.onnx.dimensions import ranges_of
from autosched.graph.onnx.file import simplified, upgraded
from autosched.graph.onnx.qdq import as_qdq
from autosched.system.onnx_runtime import open_session
from autosched.workloads.elements import HALF_STEPS
from autosched.workloads.tensor import FLOAT16, DType

# The size of what these give depends on values, so rounding can change it.
_DATA_DEPENDENT = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}
_BFLOAT16_OPSET = 13
_BLINDING_ERROR = 0.3


class AccuracyGuard(Guard):
    def __init__(
        self,
        path: Path,
        model: onnx.ModelProto,
        threads: int,
        real: Sequence[Sample],
        *,
        quantized: bool,
        half: DType | None,
    ) -> None:
        """`half` is the type of any products that have 16 bits."""
        super().__init__(model, threads, real)
        self._threads = threads
        self._reference_name = (
            "the file with float activations" if quantized else "the float32 model"
        )
        self._path = path
        self._half = half
        # A faithful run may happen to round less than a right library, by one usual rounding.
        self._least_error = HALF_STEPS[half] / 4 if half else 0.0
        current = upgraded(path, model)
        self._faithful_model = as_qdq(current)
        self._is_rewritten = self._faithful_model is not current
        self._ideal_model = without_rounding(self._faithful_model)
        if half:
            newer = upgraded(path, self._faithful_model, _BFLOAT16_OPSET)
            self._faithful_model = rounded_to(newer, half)

    def check(self, candidate: Candidate) -> tuple[Check, float]:
        results = [outputs_on(sample, candidate) for sample, _ in self.samples]
        library = [expected for _, expected in self.samples]
        evidence = Evidence(self.model)
        kept = []
        for number, (sample, expected) in enumerate(self.samples):
            runs = (results, library, self._faithful, self._ideal)
            if self._are_alike(sample, [run[number] for run in runs]):
                kept.append(number)
                evidence.add(sample, expected, Judgement())
            else:
                evidence.set_aside(f"rounding changes the size of an output on {sample.label}")
        if not kept:
            return evidence.conclusion([]), 0.0
        # The random samples beside real ones are there only to cover the sizes.
        reported = [number for number in kept if self.samples[number][0].is_real] or kept
        figures = []
        for number, name in enumerate(self.reference.names):
            bar = _Bar(number, reported, self._faithful, self._ideal, self._least_error)
            self._expect_a_right_reading(name, bar, library)
            error = bar.error_of(results)
            if not error <= bar.allowed:
                raise AutoschedError(self._worse(name, error, bar))
            if bar.faithful_error > _BLINDING_ERROR:
                evidence.set_aside(
                    f"rounding alone gives output {name!r} an error of {bar.faithful_error:.2g}, "
                    "which could hide a fault"
                )
            if ranges_of(self.model):
                self._expect_each_size(name, number, kept, results)
            figures.append((error, bar.error_of(library), bar.faithful_error))
        error, library_error, faithful_error = max(figures)
        accuracy = Accuracy(
            reference=self._reference_name,
            error=error,
            library_error=library_error if math.isfinite(library_error) else None,
            faithful_error=faithful_error,
            top1_agreement=self._top1_agreement(results, reported),
            library_top1_agreement=self._top1_agreement(library, reported),
        )
        return evidence.conclusion(self.untested(), accuracy), error

    def _expect_each_size(self, name: str, output: int, kept: Sequence[int], results: Runs) -> None:
        """Judges each sample alone, since large ones would hide a fault at a small size."""
        overall = _Bar(output, kept, self._faithful, self._ideal, self._least_error)
        least_error = max(overall.faithful_error, self._least_error)
        for number in kept:
            bar = _Bar(output, [number], self._faithful, self._ideal, least_error)
            if not (error := bar.error_of(results)) <= bar.allowed:
                sample, _ = self.samples[number]
                raise AutoschedError(f"on {sample.label}, {self._worse(name, error, bar)}")

    def _worse(self, name: str, error: float, bar: "_Bar") -> str:
        if self._half == FLOAT16:
            samples = (sample for sample, _ in self.samples)
            for overflow in overflows(simplified(self._path, self.model), samples, self._threads):
                return f"output {name!r} is wrong: {overflow}. No library was written. {REMEDY}"
        return (
            f"output {name!r} is clearly worse than ONNX Runtime's: its error from "
            f"{self._reference_name} is {error:.2g}, where the same rounding gives "
            f"ONNX Runtime {bar.faithful_error:.2g}. No library was written"
        )

    def _are_alike(self, sample: Sample, run: Runs) -> bool:
        """Tells whether all runs gave outputs of the same forms, as they must for most models."""
        ours, *others = (", ".join(map(form, outputs)) for outputs in run)
        if set(others) == {ours}:
            return True
        if any(node.op_type in _DATA_DEPENDENT for node in walk.all_nodes(self.model.graph)):
            return False
        raise AutoschedError(
            f"on {sample.label}, the outputs are {ours} where {others[0]} is right. "
            "No library was written"
        )

    def _expect_a_right_reading(self, name: str, bar: "_Bar", library: Runs) -> None:
        """Raises unless the file's own operators give what their QDQ form does.

        The library and its yardsticks all start from that form, so they would share a fault in it.
        """
        if not self._is_rewritten or bar.error_of(library) <= bar.allowed:
            return
        error = min(map(bar.error_of, [library, *self._other_runs_of_the_file]))
        if not error <= bar.allowed:
            raise AutoschedError(
                f"output {name!r} does not match ONNX Runtime: its quantized operators give an "
                f"error of {error:.2g}, where their QDQ form gives {bar.faithful_error:.2g}. "
                "No library was written; quantize the float model with `autosched quantize`"
            )

    def _top1_agreement(self, runs: Runs, kept: Sequence[int]) -> float | None:
        first, _ = self.samples[0]
        if not first.is_real:
            return None
        return top1_agreement([runs[n] for n in kept], [self._ideal[n] for n in kept])

    @cached_property
    def _ideal(self) -> Runs:
        return self._float_outputs_of(self._ideal_model)

    @cached_property
    def _faithful(self) -> Runs:
        return self._float_outputs_of(self._faithful_model)

    @cached_property
    def _other_runs_of_the_file(self) -> list[Runs]:
        """Returns runs whose products of bytes may not saturate, as the usual one's do on AVX2."""
        runs = []
        for option in ("exact_int8", "as_written"):
            with suppress(Exception):  # Its exact mode has no kernels for signed activations.
                runs.append(self._outputs_of(self.model, **{option: True}))
        return runs

    def _float_outputs_of(self, model: onnx.ModelProto) -> Runs:
        try:
            # Its optimizer would bring back integer kernels, which saturate on AVX2.
            return self._outputs_of(model, as_written=True)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise AutoschedError(
                "ONNX Runtime cannot run the model in float, so it cannot be checked; "
                f"pass --no-check ({' '.join(str(error).split())[:300]})"
            ) from error

    def _outputs_of(self, model: onnx.ModelProto, **options: bool) -> Runs:
        session = open_session(model.SerializeToString(), self._threads, quiet=True, **options)
        return [session.run(None, sample.inputs) for sample, _ in self.samples]


class _Bar:
    """Measures one output's error over the kept samples, and says how large it may be."""

    def __init__(
        self, output: int, kept: Sequence[int], faithful: Runs, ideal: Runs, least_error: float
    ) -> None:
        self._output = output
        self._kept = kept
        self._right = self._values(ideal)
        # Where a faithful run is not finite, nothing is known of the right value.
        self._known = np.isfinite(self._values(faithful)) == np.isfinite(self._right)
        self.faithful_error = self.error_of(faithful)
        usual_error = max(self.faithful_error, least_error)
        self.allowed = allowed_model_error(usual_error, self._right.size)
        self.allowed += integer_slack(self._right)

    def error_of(self, runs: Runs) -> float:
        values = self._values(runs)
        if values.shape != self._right.shape:
            return math.inf
        return norm_error(values[self._known], self._right[self._known])

    def _values(self, runs: Runs) -> np.ndarray:
        return np.concatenate([runs[number][self._output].ravel() for number in self._kept])
