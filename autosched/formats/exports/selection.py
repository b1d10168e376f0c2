"""Decides what may be exported. Any kernel that NNFusion finds replaces the library's unasked."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum

from autosched.db.lookup import Lookup
from autosched.db.store import IMPORTED, MEASURED, PREDICTED, Store
from autosched.devices.gpu import MOST_BLOCK_REGISTERS, MOST_THREAD_REGISTERS
from autosched.errors import AutoschedError
from autosched.measure.cuda.cubins import kernels_of
from autosched.measure.cuda.nvrtc import compile_cubin
from autosched.spaces.program import Program
from autosched.spaces.registry import space_of, spaces_for
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload

_RUNNERS_UP = 64


class Standing(StrEnum):
    WINNER = "beats the library"
    UNVERIFIED = "never compared with the library"
    PREDICTED = "predicted, never run"
    LOSER = "slower than the library"
    UNTUNED = "not tuned"
    INEXPRESSIBLE = "NNFusion has no such operator"


@dataclass(frozen=True)
class Selected:
    workload: Workload
    standing: Standing
    schedule: Schedule | None = None
    program: Program | None = None
    origin: str | None = None  # Of the time.
    time_ms: float | None = None
    library_ms: float | None = None


class Selector:
    def __init__(self, lookup: Lookup, *, portable: bool) -> None:
        assert lookup.store
        self._lookup, self._portable = lookup, portable
        # A verdict's portable schedule is plain float32, whichever algorithm won.
        self._store = Store(lookup.store.connection) if portable else lookup.store

    def select(self, workload: Workload) -> Selected:
        """From its own records, or those of the same product with another epilogue."""
        found = Selected(workload, Standing.UNTUNED)
        twins = sorted(
            self._lookup.twins(workload), key=lambda w: w not in (workload, workload.bare)
        )
        for twin in twins:
            judged = self._judged(workload, twin)
            if judged and judged.standing is not Standing.UNVERIFIED:
                return judged
            found = judged if judged and not found.program else found
        return found if found.program else next(self._unjudged(workload, twins), found)

    def _judged(self, workload: Workload, twin: Workload) -> Selected | None:
        verdict, _ = self._store.verdict(self._lookup.records[twin]) or (None, 0)
        if not verdict:
            return None
        schedule, ms = (
            (verdict.portable, verdict.portable_ms)
            if self._portable
            else (verdict.winner, verdict.tuned_ms)
        )
        library_ms, standing = verdict.library_ms, Standing.UNVERIFIED
        if library_ms and (ms or verdict.tuned_ms) >= library_ms:
            return Selected(
                workload, Standing.LOSER, None, None, MEASURED, ms or verdict.tuned_ms, library_ms
            )
        # The library pays for an epilogue with more kernels, so a plain win holds for every fused
        # form. A fused win says nothing of the others.
        if library_ms and twin in (workload, workload.bare):
            standing = Standing.WINNER
        if schedule and (program := self._program(workload, schedule)):
            return Selected(workload, standing, schedule, program, MEASURED, ms, library_ms)
        return None

    def _unjudged(self, workload: Workload, twins: list[Workload]) -> Iterator[Selected]:
        predicted = [PREDICTED] * self._lookup.takes_predicted
        for origin in (MEASURED, IMPORTED, *predicted):
            store = self._store.of_origin(origin)
            standing = Standing.PREDICTED if origin == PREDICTED else Standing.UNVERIFIED
            for kernel in map(self._lookup.records.__getitem__, twins):
                best = (
                    store.trials(kernel).values()
                    if origin == PREDICTED
                    else store.fastest(kernel, _RUNNERS_UP)
                )
                for trial in best:
                    usable = trial.schedule.portable or not self._portable
                    if usable and (program := self._program(workload, trial.schedule)):
                        yield Selected(
                            workload, standing, trial.schedule, program, origin, trial.time_ms
                        )

    def _program(self, workload: Workload, schedule: Schedule) -> Program | None:
        """None if it could not be launched."""
        space = space_of(schedule, spaces_for(workload, self._lookup.machine))
        with suppress(AutoschedError):
            if space and self._registers_fit(program := space.program(schedule)):
                return program
        return None

    def _registers_fit(self, program: Program) -> bool:
        """With no launch bound, nothing holds the compiler to what a large block can afford."""
        gpu = self._lookup.machine.device
        for kernel in kernels_of(program):
            slots = -(-kernel.threads // (4 * gpu.lanes)) * 4 * gpu.lanes
            if kernel.portable and slots * MOST_THREAD_REGISTERS > MOST_BLOCK_REGISTERS:
                try:
                    registers = compile_cubin(kernel.source(), gpu.arch).registers
                except AutoschedError:  # With no NVRTC for this card, the log is trusted.
                    continue
                if slots * -(-registers // 8) * 8 > MOST_BLOCK_REGISTERS:
                    return False
        return True
