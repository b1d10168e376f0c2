"""Checks and times schedules in this process, on any device. The worker is a loop around it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median
from typing import Any, ClassVar

import numpy as np

from autosched.devices.limits import Limits
from autosched.devices.machine import Machine
from autosched.errors import AutoschedError
from autosched.measure.harness import Executable, Harness
from autosched.measure.pairs import time_pairs
from autosched.measure.records import (
    BUSY,
    COLD,
    NO_LIBRARY_KERNEL,
    WARM,
    LibraryForm,
    Outcome,
    Trial,
    Verdict,
)
from autosched.measure.runner import FinalsError
from autosched.measure.timing import Rounds, Timer, interleave, steady_times
from autosched.spaces.constraint import Constraint, first_admitted, first_refused
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload

_RANKING_SHARE = 0.6  # The comparison gets the rest of the time for finals.
_KEPT_TENSOR_BYTES = 128 * 2**20
_KEPT_HARNESSES = 64
_MOST_ERROR_CHARACTERS = 500

LibraryTimers = Mapping[LibraryForm, Timer | None]  # A form that failed has no timer.
Contender = str | LibraryForm  # One of our schedules, by its role, or one form of the library.


class Measurer(ABC):
    origin = "measured"
    # Whether the host's cores run the kernels, so that other work on them disturbs the times.
    on_host: ClassVar[bool]
    constraint: ClassVar[Constraint | None] = None  # Its best schedule is timed in every finals.

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._harnesses: dict[Workload, Harness] = {}

    @abstractmethod
    def prepare(self, workload: Workload, schedules: Sequence[Schedule]) -> None:
        """Does the work that must not run beside a timing. `measure` reports any failure."""

    @abstractmethod
    def limits(self) -> Limits: ...

    @abstractmethod
    def _new_harness(self, workload: Workload) -> Harness: ...

    @abstractmethod
    def _library(self, harness: Any) -> LibraryTimers:
        """Returns each form that the vendor library has of this kernel, already checked."""

    def measure(self, workload: Workload, schedule: Schedule, best_ratio: float | None) -> Trial:
        harness = self._harness(workload)
        _ = harness.expected  # If this fails, no schedule is to blame.
        failure = Outcome.BUILD_ERROR
        try:
            candidate = harness.executable(schedule)
            failure = Outcome.RUN_ERROR
            if fault := harness.fault(schedule, candidate):
                return Trial(schedule, Outcome.WRONG, fault)
            return self._timed(schedule, candidate, harness.anchor, best_ratio)
        except Exception as error:
            return Trial(schedule, failure, describe(error))

    def finals(self, workload: Workload, finalists: Sequence[Schedule], seconds: float) -> Verdict:
        """Ranks the finalists, and then times the first beside the default and the library."""
        harness = self._harness(workload)
        self.prepare(workload, finalists)
        correct = _correct_executables(harness, finalists)
        cache_mode = _cache_mode(next(iter(correct.values())))
        ranked, busy = self._ranked(correct, _RANKING_SHARE * seconds)
        portable = first_admitted(self.constraint, ranked)
        bounded = first_refused(self.constraint, ranked) if portable else None
        roles: dict[Schedule, str] = {}
        by_role = {
            "tuned": ranked[0],
            "default": harness.default,
            "portable": portable,
            "bounded": bounded,
        }
        for role, schedule in by_role.items():
            if schedule in correct:
                roles.setdefault(schedule, role)

        library = self._library_forms(harness)
        warmed = cache_mode == COLD and any(library.values())
        if warmed:
            for executable in correct.values():  # They meet the library on the same terms.
                executable.cold_weights = None
        ours = {role: correct[schedule].time_stages for schedule, role in roles.items()}
        samples, final = self._compared(ours, library, (1 - _RANKING_SHARE) * seconds)
        times = {schedule: final[role] for schedule, role in roles.items()}
        # A warm comparison must not overrule a cold ranking.
        winner = ranked[0] if warmed else min(times, key=times.__getitem__)

        precision = harness.space(winner).library_precision
        like_ours = [form for form in library if form.precision == precision]
        timed = [form for form in like_ours if form in final]
        opponent = min(timed, key=final.__getitem__, default=None)
        reported = {role: samples[role] for role in roles.values()}
        if opponent:
            reported["library"] = samples[opponent]
        return Verdict(
            winner,
            tuned_ms=times[winner],
            default_ms=times.get(harness.default),
            library=opponent.library if opponent else _why_untimed(like_ours or list(library)),
            library_ms=final[opponent] if opponent else None,
            stages_ms=_stage_times(correct[winner], samples[roles[winner]], times[winner]),
            samples_ms={name: rounds.sum(axis=1).tolist() for name, rounds in reported.items()},
            portable=portable,
            portable_ms=times[portable] if portable else None,
            bounded=bounded,
            bounded_ms=times[bounded] if bounded else None,
            library_forms=tuple(replace(form, ms=final.get(form)) for form in library),
            cache_mode=cache_mode,
            busy=busy or samples.busy,
        )

    def _ranked(
        self, finalists: Mapping[Schedule, Executable], seconds: float
    ) -> tuple[list[Schedule], bool]:
        """Returns the finalists, fastest first, and whether other work disturbed their times."""
        if len(finalists) == 1:
            return list(finalists), False
        timers = {schedule: executable.time_stages for schedule, executable in finalists.items()}
        rounds = interleave(timers, seconds, on_host=self.on_host)
        return sorted(finalists, key=steady_times(rounds).__getitem__), rounds.busy

    def _compared(
        self, ours: Mapping[str, Timer], library: LibraryTimers, seconds: float
    ) -> tuple[Rounds[Contender], dict[Contender, float]]:
        """Returns the samples and the time of each of our roles and of the library's forms."""
        timers: dict[Contender, Timer] = dict(ours.items())
        timers |= {form: timer for form, timer in library.items() if timer}
        samples = interleave(timers, seconds, on_host=self.on_host)
        times = steady_times(samples)
        if samples.busy:  # The library gets the benefit of the doubt, so no lead is overstated.
            for form in library.keys() & samples.keys():
                times[form] = samples.least_ms(form, self.machine.threads)
        return samples, times

    def _timed(
        self,
        schedule: Schedule,
        candidate: Executable,
        anchor: Executable,
        best_ratio: float | None,
    ) -> Trial:
        pairs = time_pairs(
            candidate.time_stages, anchor.time_stages, best_ratio, on_host=self.on_host
        )
        return Trial(
            schedule,
            Outcome.CUT if pairs.cut else Outcome.OK,
            BUSY if pairs.busy else "",
            samples_ms=tuple(pairs.samples_ms),
            anchor_samples_ms=tuple(pairs.anchor_ms),
            stages_ms=_stage_times(candidate, np.array(pairs.stages_ms), median(pairs.samples_ms)),
            workspace_bytes=candidate.program.workspace_bytes,
            cache_mode=_cache_mode(candidate),
        )

    def _library_forms(self, harness: Harness) -> LibraryTimers:
        try:
            return self._library(harness)
        except Exception as error:
            return {LibraryForm("the library", failure=describe(error)): None}

    def _harness(self, workload: Workload) -> Harness:
        """Returns the workload's harness. The least recently used ones make room before it."""
        harness = self._harnesses.pop(workload, None)
        while self._harnesses and (
            len(self._harnesses) >= _KEPT_HARNESSES
            or sum(kept.tensor_bytes for kept in (workload, *self._harnesses)) > _KEPT_TENSOR_BYTES
        ):
            del self._harnesses[next(iter(self._harnesses))]
        self._harnesses[workload] = harness or self._new_harness(workload)
        return self._harnesses[workload]


def _correct_executables(
    harness: Harness, finalists: Sequence[Schedule]
) -> dict[Schedule, Executable]:
    """Loads the finalists, and returns those that match the reference. At least one must."""
    loaded = {schedule: harness.executable(schedule) for schedule in finalists}
    correct = {
        schedule: executable
        for schedule, executable in loaded.items()
        if not harness.fault(schedule, executable)
    }
    if not correct:
        raise FinalsError("no finalist matches the reference")
    return correct


def _why_untimed(forms: Sequence[LibraryForm]) -> str:
    return f"not timed: {forms[0].failure}" if forms else NO_LIBRARY_KERNEL


def _cache_mode(executable: Executable) -> str:
    return COLD if executable.cold_weights else WARM


def describe(error: BaseException) -> str:
    text = " ".join(str(error).split())[:_MOST_ERROR_CHARACTERS]
    return text if type(error) is AutoschedError else f"{type(error).__name__}: {text}"


def _stage_times(executable: Executable, rounds: np.ndarray, total_ms: float) -> dict[str, float]:
    """Returns each stage's median, scaled so that they add up to the time that is reported."""
    medians = np.median(rounds, axis=0)
    names = (stage.name for stage in executable.program.stages)
    return dict(zip(names, (medians * total_ms / medians.sum()).tolist(), strict=True))
