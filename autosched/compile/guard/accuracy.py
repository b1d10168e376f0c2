"""Judges an INT8 or BF16 model by its error, since no two runtimes give it the same values.

One value that rounds the other way changes thousands in the layers after it. So the library's
error from a model without that rounding is held to the error of a faithful run with it.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from autosched.compile.compilation import Accuracy, Check
from autosched.compile.guard.check import Candidate, Evidence, Expected, Guard, outputs_on
from autosched.compile.guard.closeness import integer_slack, norm_error, top1_agreement
from autosched.compile.guard.comparison import form
from autosched.compile.guard.reference import Judgement
from autosched.compile.guard.sample import Sample
from autosched.compile.guard.yardsticks import rounded_to_bfloat16, without_rounding
from autosched.devices.precision import allowed_model_error
from autosched.errors import AutoschedError
from autosched.graph.onnx import walk
from autosched.graph.onnx.file import upgraded
from autosched.graph.onnx.qdq import as_qdq
from autosched.system.onnx_runtime import open_session

# The size of what these give depends on values, so rounding can change it.
_DATA_DEPENDENT = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}
_BFLOAT16_OPSET = 13


class AccuracyGuard(Guard):
    def __init__(
        self,
        path: Path,
        model: onnx.ModelProto,
        threads: int,
        real: Sequence[Sample],
        *,
        quantized: bool,
        bfloat16: bool,
    ) -> None:
        super().__init__(model, threads, real)
        self._threads = threads
        self._quantized = quantized
        self._faithful_model = as_qdq(upgraded(path, model))
        self._ideal_model = without_rounding(self._faithful_model)
        if bfloat16:
            newer = upgraded(path, self._faithful_model, _BFLOAT16_OPSET)
            self._faithful_model = rounded_to_bfloat16(newer)

    def check(self, candidate: Candidate) -> tuple[Check, float]:
        results = [outputs_on(sample, candidate) for sample, _ in self.samples]
        evidence = Evidence(self.model)
        runs = []
        for number, (sample, expected) in enumerate(self.samples):
            run = results[number], expected, self._faithful[number], self._ideal[number]
            if self._are_alike(sample, run):
                runs.append(run)
                evidence.add(sample, expected, Judgement())
            else:
                evidence.set_aside(f"rounding changes the size of an output on {sample.label}")
        if not runs:
            return evidence.conclusion([]), 0.0
        accuracy = self._accuracy(*zip(*runs, strict=True))
        return evidence.conclusion(self.untested_branches(), accuracy), accuracy.error

    def _are_alike(self, sample: Sample, run: Sequence[Expected]) -> bool:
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

    def _accuracy(
        self,
        ours: Sequence[Expected],
        library: Sequence[Expected],
        faithful: Sequence[Expected],
        ideal: Sequence[Expected],
    ) -> Accuracy:
        """Returns the figures of the output that is furthest off, or raises if any is too far."""
        reference = "the file with float activations" if self._quantized else "the float32 model"
        figures = []
        for number, name in enumerate(self.reference.names):
            result, theirs, bar, right = (
                np.concatenate([outputs[number].ravel() for outputs in runs])
                for runs in (ours, library, faithful, ideal)
            )
            # Where a faithful run is not finite, nothing is known of the right value.
            known = np.isfinite(bar) == np.isfinite(right)
            errors = [norm_error(x[known], right[known]) for x in (result, theirs, bar)]
            allowed = allowed_model_error(errors[-1], right.size) + integer_slack(right)
            if not errors[0] <= allowed:
                raise AutoschedError(
                    f"output {name!r} is clearly worse than ONNX Runtime's: its error from "
                    f"{reference} is {errors[0]:.2g}, where the same rounding gives ONNX Runtime "
                    f"{errors[-1]:.2g}. No library was written"
                )
            figures.append(errors)
        error, library_error, faithful_error = max(figures)
        is_real = self.samples[0][0].is_real
        return Accuracy(
            reference=reference,
            error=error,
            library_error=library_error if math.isfinite(library_error) else None,
            faithful_error=faithful_error,
            top1_agreement=top1_agreement(ours, ideal) if is_real else None,
            library_top1_agreement=top1_agreement(library, ideal) if is_real else None,
        )

    @cached_property
    def _ideal(self) -> list[Expected]:
        return self._outputs_of(self._ideal_model)

    @cached_property
    def _faithful(self) -> list[Expected]:
        return self._outputs_of(self._faithful_model)

    def _outputs_of(self, model: onnx.ModelProto) -> list[Expected]:
        try:
            # Its optimizer would bring back integer kernels, which saturate on AVX2.
            session = open_session(
                model.SerializeToString(), self._threads, quiet=True, as_written=True
            )
            return [session.run(None, sample.inputs) for sample, _ in self.samples]
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise AutoschedError(
                "ONNX Runtime cannot run the model in float, so it cannot be checked; "
                f"pass --no-check ({' '.join(str(error).split())[:300]})"
            ) from error
