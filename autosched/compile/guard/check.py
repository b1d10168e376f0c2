"""Holds built models to ONNX Runtime on several samples, and says what that left unproven."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import cycle, islice

import numpy as np
import onnx

from autosched.compile.compilation import Accuracy, Check
from autosched.compile.guard.branches import Branches
from autosched.compile.guard.culprit import CompileAndRun, first_wrong_node
from autosched.compile.guard.random_samples import DISTRIBUTIONS, Distribution, RandomSamples
from autosched.compile.guard.reference import Judgement, Reference, RefusedError
from autosched.compile.guard.running import Running
from autosched.compile.guard.sample import Arrays, Sample
from autosched.compile.guard.sizes import Sizes, SizeSearch
from autosched.errors import AutoschedError, InputError
from autosched.graph.onnx.converters.node import describe
from autosched.graph.onnx.dimensions import ranges_of
from autosched.graph.onnx.walk import input_sources

Expected = list[np.ndarray]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    """Holds one build of the model, and what the guard needs to judge it."""

    running: Running
    tolerance: float
    rebuild: CompileAndRun  # Builds a part of the model in the same way.
    advice: str = ""  # This ends the message about a mismatch.


class Guard:
    def __init__(self, model: onnx.ModelProto, threads: int, real: Sequence[Sample] = ()) -> None:
        """Takes the real samples if there are any, and else makes some up.

        A model with ranges gets random ones as well, since each size may run other kernels.
        """
        self.model = model
        for entry in model.graph.output:
            if entry.type.WhichOneof("value") not in (None, "tensor_type"):
                raise AutoschedError(
                    f"output {entry.name!r} is not a tensor, so it cannot be checked; "
                    "pass --no-check"
                )
        try:
            self.reference = Reference(model, threads)
            self._branches = Branches(model)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise AutoschedError(
                "ONNX Runtime cannot load the model, so it cannot be checked; pass --no-check "
                f"({' '.join(str(error).split())[:300]})"
            ) from error
        self._maker = RandomSamples(model)
        self._search = SizeSearch(ranges_of(model), self._runs_at)
        self.samples = list(self._accepted(real) if real else self._random_samples())
        if real and ranges_of(model):
            self.samples += self._of_every_size(refusals=[])
        first, _ = self.samples[0]
        finite = (sample for sample, expected in self.samples if _all_finite(expected))
        self.timed_inputs: Arrays = next(finite, first).inputs

    def check(self, candidate: Candidate) -> tuple[Check, float]:
        """Returns what was proven and the largest relative error, or raises on a mismatch."""
        evidence = Evidence(self.model)
        for sample, expected in self.samples:
            results = outputs_on(sample, candidate)
            judgement = self.reference.judge(sample.inputs, results, expected, candidate.tolerance)
            if judgement.mismatch and judgement.undefined_at is None:
                raise AutoschedError(self._explain(judgement, sample, candidate))
            evidence.add(sample, expected, judgement)
        return evidence.conclusion(self.untested()), evidence.error

    def untested(self) -> list[str]:
        """Returns a sentence for each branch, and each part of a range, that no sample reached."""
        sizes = [sample.sizes for sample, _ in self.samples]
        return [*self._branches.untested(), *self._search.unreached(sizes)]

    def _accepted(self, real: Iterable[Sample]) -> Iterator[tuple[Sample, Expected]]:
        for sample in real:
            try:
                yield self._noted(sample, self.reference.run(sample.inputs))
            except RefusedError as error:
                raise InputError(
                    f"ONNX Runtime cannot run the model on {sample.label}: {error}"
                ) from error

    def _random_samples(self) -> Iterator[tuple[Sample, Expected]]:
        refusals: list[RefusedError] = []
        samples = self._of_every_size(refusals)
        if not samples:
            raise AutoschedError(
                "ONNX Runtime cannot run the model on random inputs, so it cannot be checked; "
                f"pass real ones with --inputs, or pass --no-check ({refusals[0]})"
            )
        yield from samples
        first, _ = samples[0]
        if special := self._maker.at(first.sizes).with_special_values():
            for sample, expected in self._best_of([special], refusals):
                if _all_finite(expected):
                    yield sample, expected
        for sample in self._branches.samples_for_the_rest(first.inputs):
            yield from self._best_of([replace(sample, sizes=first.sizes)], refusals)

    def _of_every_size(self, refusals: list[RefusedError]) -> list[tuple[Sample, Expected]]:
        """Returns a sample for each wanted size, and at least one of each distribution."""
        wanted = self._search.wanted(self.model.ByteSize())
        count = max(len(wanted), len(DISTRIBUTIONS))
        pairs = islice(zip(cycle(wanted), cycle(DISTRIBUTIONS)), count)
        return [found for pair in pairs for found in self._nearest(*pair, refusals)]

    def _nearest(
        self, wanted: Sizes, distribution: Distribution, refusals: list[RefusedError]
    ) -> list[tuple[Sample, Expected]]:
        for sizes in self._search.attempts(wanted):
            if found := self._best_of(self._maker.at(sizes).attempts(distribution), refusals):
                return found
        return []

    def _runs_at(self, sizes: Sizes) -> bool:
        for sample in self._maker.at(sizes).attempts(DISTRIBUTIONS[0]):
            with suppress(RefusedError):
                self.reference.run(sample.inputs)
                return True
        return False

    def _best_of(
        self, attempts: Iterable[Sample], refusals: list[RefusedError]
    ) -> list[tuple[Sample, Expected]]:
        """Returns the first attempt with finite outputs, else the first that runs, else none."""
        best: list[tuple[Sample, Expected]] = []
        for sample in attempts:
            try:
                expected = self.reference.run(sample.inputs)
            except RefusedError as error:
                refusals.append(error)
                continue
            if _all_finite(expected):
                best = [(sample, expected)]
                break
            best = best or [(sample, expected)]
        return [self._noted(*pair) for pair in best]

    def _noted(self, sample: Sample, expected: Expected) -> tuple[Sample, Expected]:
        is_finite = all(np.isfinite(array).any() for array in expected if array.size)
        self._branches.take(sample.inputs, is_finite=is_finite)
        return sample, expected

    def _explain(self, judgement: Judgement, sample: Sample, candidate: Candidate) -> str:
        _log.warning("the outputs differ; compiling parts of the model to find the cause")
        blame = "No single node could be blamed."
        with suppress(Exception):  # The mismatch matters more than a failed search for its cause.
            node = first_wrong_node(
                self.model, sample.inputs, candidate.rebuild, candidate.tolerance
            )
            if node is not None:
                blame = f"The first to differ is {describe(node)}."
        return (
            f"on {sample.label}, {judgement.mismatch}. {blame} "
            f"No library was written{candidate.advice}"
        )


def outputs_on(sample: Sample, candidate: Candidate) -> list[np.ndarray]:
    try:
        return candidate.running.outputs_for(sample.inputs)
    except MemoryError:
        raise
    except Exception as error:  # TVM raises the type that the failed check names.
        raise AutoschedError(
            f"the compiled model fails on {sample.label}, which ONNX Runtime accepts: "
            f"{' '.join(str(error).split())[:300]}. No library was written"
        ) from error


def _all_finite(arrays: Iterable[np.ndarray]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


@dataclass
class Evidence:
    """Gathers what the samples that passed have shown."""

    model: onnx.ModelProto
    error: float = 0.0
    _runs: list[Expected] = field(default_factory=list)
    _undecided: Counter[str] = field(default_factory=Counter)
    _set_aside: list[str] = field(default_factory=list)
    _is_real: bool = False
    _used_float64: bool = False

    def add(self, sample: Sample, expected: Expected, judgement: Judgement) -> None:
        if judgement.mismatch and judgement.undefined_at is not None:
            self.set_aside(
                f"the outputs differ on {sample.label}, where a NaN reaches "
                f"{describe(judgement.undefined_at)} and ONNX leaves the result open"
            )
            return
        self._runs.append(expected)
        self._undecided.update(judgement.undecided)
        self._is_real |= sample.is_real
        self._used_float64 |= judgement.used_float64
        self.error = max(self.error, judgement.error)

    def set_aside(self, reason: str) -> None:
        self._set_aside.append(reason)

    def conclusion(self, untested: list[str], accuracy: Accuracy | None = None) -> Check:
        gaps = [*untested, *self._set_aside]
        compared = 0
        varying = input_sources(self.model.graph)
        for number, entry in enumerate(self.model.graph.output if self._runs else []):
            name = entry.name
            values = [run[number] for run in self._runs]
            finite = sum(int(np.isfinite(array).sum()) for array in values)
            compared += max(0, finite - self._undecided[name])
            blind_spot = _blind_spot(values) if name in varying else None
            if blind_spot:
                gaps.append(f"output {name!r} {blind_spot}")
            if self._undecided[name]:
                gaps.append(
                    f"{self._undecided[name]} of the {sum(array.size for array in values)} values "
                    f"of output {name!r} differ where rounding decides, as at a tie or a boundary"
                )
        return Check(
            samples=len(self._runs),
            inputs="real" if self._is_real else "random",
            values=compared,
            used_float64=self._used_float64,
            not_checked=gaps,
            accuracy=accuracy,
        )


def _blind_spot(values: list[np.ndarray]) -> str | None:
    """Returns why an output's values, one array for each sample, prove little."""
    values = [array for array in values if array.size]
    if not values:
        return "was always empty"
    if not any(np.isfinite(array).any() for array in values):
        return "was never finite"
    if len({array.shape for array in values}) == 1:
        always_nan = np.logical_and.reduce([np.isnan(array) for array in values])
        if always_nan.any():
            return f"was never finite in {always_nan.sum()} of its {always_nan.size} places"
    first = values[0].flat[0]
    if len(values) > 1 and all((x == first).all() for x in values):
        return f"was {first!s} everywhere, on every input"
    return None
