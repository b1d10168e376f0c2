"""Decides what may be exported. Any kernel that NNFusion finds replaces the library's unasked."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum

from autosched.backends.registry import CUDA, spaces_for
from autosched.db.store import IMPORTED, MEASURED, PREDICTED, Store
from autosched.errors import AutoschedError
from autosched.lookup.choose import Lookup
from autosched.spaces.constraint import Constraint
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import space_of
from autosched.workloads.base import Workload

_RUNNERS_UP = 64


class Standing(StrEnum):
    WINNER = "beats the library"
    UNVERIFIED = "never compared with the library"
    PREDICTED = "predicted, never run"
    LOSER = "slower than the library"
    UNTUNED = "not tuned"
    INEXPRESSIBLE = "NNFusion has no such operator"
    UNUSED = "NNFusion would not look it up for this model"
    TRANSPOSABLE = "a transposed product would get it too"
    TRANSPOSED = "the model's transposed product would get it"
    AMBIGUOUS = "another kernel has its identifier"
    OTHER_FORM = "the model needs the other --add-form"
    CRASHES = "NNFusion crashes on the model's Relu(x + Conv)"


@dataclass(frozen=True)
class Selected:
    workload: Workload
    standing: Standing
    schedule: Schedule | None = None
    program: Program | None = None
    origin: str | None = None  # Where the time comes from.
    time_ms: float | None = None
    library_ms: float | None = None


class Selector:
    def __init__(self, lookup: Lookup, constraint: Constraint | None) -> None:
        assert lookup.store
        self._lookup = lookup
        self._constraint = constraint
        self._can_launch = CUDA.launch_check(lookup.machine.device)
        # A verdict's portable schedule is plain float32, whichever algorithm won.
        self._store = Store(lookup.store.connection) if constraint else lookup.store

    def select(self, workload: Workload) -> Selected:
        """Selects from its own records, or from those of its variants."""
        variants = sorted(
            self._lookup.variants(workload), key=lambda w: w not in (workload, workload.base_op)
        )
        judged = [found for variant in variants if (found := self._judged(workload, variant))]
        # In NNFusion the library fuses nothing, so there a plain win outweighs a fused loss.
        decisive = [Standing.WINNER] if self._constraint else [Standing.WINNER, Standing.LOSER]
        for standings in (decisive, [Standing.LOSER], [Standing.UNVERIFIED]):
            for selected in judged:
                if selected.standing in standings:
                    return selected
        return next(self._unjudged(workload, variants), Selected(workload, Standing.UNTUNED))

    def has_prediction(self, workload: Workload) -> bool:
        predicted = self._store.of_origin(PREDICTED)
        return any(map(predicted.trial_count, self._lookup.variants(workload).values()))

    def _judged(self, workload: Workload, variant: Workload) -> Selected | None:
        find = self._store.portable_verdict if self._constraint else self._store.verdict
        verdict, _ = find(self._lookup.records[variant]) or (None, 0)
        if not verdict:
            return None
        if self._constraint:
            schedule, time_ms = verdict.portable, verdict.portable_ms
        else:
            schedule, time_ms = verdict.winner, verdict.tuned_ms
        library_ms = verdict.replaced_ms
        if not self._constraint:  # Its user could call the library in any layout.
            library_ms = min(filter(None, [library_ms, verdict.library_ms]), default=None)
        if verdict.busy:  # Other work disturbed it, so it shows neither a win nor a loss.
            library_ms = None
        compared_ms = time_ms or verdict.tuned_ms
        if library_ms and compared_ms >= library_ms:
            return Selected(
                workload,
                Standing.LOSER,
                origin=MEASURED,
                time_ms=compared_ms,
                library_ms=library_ms,
            )
        # The library pays for an epilogue with more kernels, so a plain win holds for every fused
        # form. A fused win says nothing of the others.
        has_won = library_ms and variant in (workload, workload.base_op)
        if schedule and (program := self._program(workload, schedule)):
            return Selected(
                workload,
                Standing.WINNER if has_won else Standing.UNVERIFIED,
                schedule=schedule,
                program=program,
                origin=MEASURED,
                time_ms=time_ms,
                library_ms=library_ms,
            )
        return None

    def _unjudged(self, workload: Workload, variants: list[Workload]) -> Iterator[Selected]:
        origins = [MEASURED, IMPORTED]
        if self._lookup.takes_predicted:
            origins.append(PREDICTED)
        for origin in origins:
            store = self._store.of_origin(origin)
            standing = Standing.PREDICTED if origin == PREDICTED else Standing.UNVERIFIED
            for variant in variants:
                kernel = self._lookup.records[variant]
                best = (
                    store.trials(kernel).values()
                    if origin == PREDICTED
                    else store.fastest(kernel, _RUNNERS_UP)
                )
                for trial in best:
                    if program := self._program(workload, trial.schedule):
                        yield Selected(
                            workload,
                            standing,
                            schedule=trial.schedule,
                            program=program,
                            origin=origin,
                            time_ms=trial.time_ms,
                        )

    def _program(self, workload: Workload, schedule: Schedule) -> Program | None:
        """Returns the program, or None if it breaks the constraint or could not be launched."""
        constraint = self._constraint
        space = space_of(schedule, spaces_for(workload, self._lookup.machine))
        if space is None or (constraint and not constraint.admits(schedule)):
            return None
        with suppress(AutoschedError):
            program = space.program(schedule)
            if self._can_launch(program) and (not constraint or constraint.admits_code(program)):
                return program
        return None
