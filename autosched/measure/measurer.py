"""Checks and times schedules in this process, on any device. The worker is a loop around it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median
from typing import Any, Protocol

import numpy as np

from autosched.devices.limits import Limits
from autosched.devices.machine import Machine
from autosched.errors import AutoschedError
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
from autosched.measure.timing import Timer, interleave, steady_times
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload

_FIRST_HEAT_SHARE = 0.6
_KEPT_TENSOR_BYTES = 128 * 2**20
_KEPT_HARNESSES = 64

LibraryTimers = Mapping[LibraryForm, Timer | None]  # A form that failed has no timer.


class Built(Protocol):
    program: Program
    cold_weights: Any

    def time_stages(self, seconds: float) -> np.ndarray: ...


class Measurer(ABC):
    """A rig holds one workload's buffers. It has `default`, `anchor`, `executable` and `fault`."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._harnesses: dict[Workload, Any] = {}

    @abstractmethod
    def prepare(self, workload: Workload, schedules: Sequence[Schedule]) -> None:
        """Work that must not run beside a timing. `measure` reports any failure."""

    @abstractmethod
    def limits(self) -> Limits: ...

    @abstractmethod
    def _new_harness(self, workload: Workload) -> Any: ...

    @abstractmethod
    def _library(self, harness: Any) -> LibraryTimers:
        """Returns each form that the vendor library has of this kernel, already checked."""

    def measure(self, workload: Workload, schedule: Schedule, best_ratio: float | None) -> Trial:
        harness = self._harness(workload)
        failure = Outcome.BUILD_ERROR
        try:
            candidate = harness.executable(schedule)
            failure = Outcome.RUN_ERROR
            if fault := harness.fault(candidate, harness.tolerance(schedule)):
                return Trial(schedule, Outcome.WRONG, fault)
            return self._timed(schedule, candidate, harness.anchor, best_ratio)
        except Exception as error:
            return Trial(schedule, failure, describe(error))

    def finals(self, workload: Workload, finalists: Sequence[Schedule], seconds: float) -> Verdict:
        """A first heat ranks the finalists. A second times its winner, the default and library."""
        harness = self._harness(workload)
        self.prepare(workload, finalists)
        built = {schedule: harness.executable(schedule) for schedule in finalists}
        right = {s: run for s, run in built.items() if not harness.fault(run, harness.tolerance(s))}
        if not right:
            raise FinalsError("no finalist matches the reference")
        ranked, busy, on_cpu = list(right), False, not self.machine.on_gpu
        cache_mode = _cache_mode(right[ranked[0]])
        if len(right) > 1:
            entrants = {schedule: run.time_stages for schedule, run in right.items()}
            heat = interleave(entrants, _FIRST_HEAT_SHARE * seconds, on_cpu=on_cpu)
            ranked.sort(key=steady_times(heat).__getitem__)
            busy = heat.busy

        portable = next((schedule for schedule in ranked if schedule.portable), None)
        roles: dict[Schedule, str] = {}
        for role, schedule in (
            ("tuned", ranked[0]),
            ("default", harness.default),
            ("portable", portable),
        ):
            if schedule in right:
                roles.setdefault(schedule, role)
        library = self._library_forms(harness)
        warmed = cache_mode == COLD and any(library.values())
        if warmed:
            for run in right.values():  # On the same terms as the library.
                run.cold_weights = None
        timers: dict[str | LibraryForm, Timer] = {r: right[s].time_stages for s, r in roles.items()}
        timers |= {form: timer for form, timer in library.items() if timer}
        samples = interleave(timers, (1 - _FIRST_HEAT_SHARE) * seconds, on_cpu=on_cpu)
        final = steady_times(samples)
        if samples.busy:  # The library gets the benefit of the doubt, so no lead is overstated.
            for form in library.keys() & samples.keys():
                final[form] = samples.least_ms(form, self.machine.threads)
        times = {schedule: final[role] for schedule, role in roles.items()}
        # A warm heat must not overrule a cold one.
        winner = ranked[0] if warmed else min(times, key=times.__getitem__)

        precision = harness.space(winner).precision.label
        like_ours = [form for form in library if form.precision == precision]
        opponent = min((f for f in like_ours if f in final), key=final.__getitem__, default=None)
        reported = {role: samples[role] for role in roles.values()}
        if opponent:
            reported["library"] = samples[opponent]
        return Verdict(
            winner,
            tuned_ms=times[winner],
            default_ms=times.get(harness.default),
            library=opponent.library if opponent else _why_untimed(like_ours or list(library)),
            library_ms=final[opponent] if opponent else None,
            stages_ms=_stage_times(right[winner], samples[roles[winner]], times[winner]),
            samples_ms={name: rounds.sum(axis=1).tolist() for name, rounds in reported.items()},
            portable=portable,
            portable_ms=times[portable] if portable else None,
            library_forms=tuple(replace(form, ms=final.get(form)) for form in library),
            cache_mode=cache_mode,
            busy=busy or samples.busy,
        )

    def _timed(
        self, schedule: Schedule, candidate: Built, anchor: Built, best_ratio: float | None
    ) -> Trial:
        pairs = time_pairs(
            candidate.time_stages, anchor.time_stages, best_ratio, on_cpu=not self.machine.on_gpu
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

    def _library_forms(self, harness: Any) -> LibraryTimers:
        try:
            return self._library(harness) if harness.workload.has_library_kernel else {}
        except Exception as error:
            return {LibraryForm("the library", failure=describe(error)): None}

    def _harness(self, workload: Workload) -> Any:
        harness = self._harnesses.pop(workload, None)
        while self._harnesses and (
            len(self._harnesses) >= _KEPT_HARNESSES
            or sum(kept.tensor_bytes for kept in (workload, *self._harnesses)) > _KEPT_TENSOR_BYTES
        ):
            del self._harnesses[next(iter(self._harnesses))]
        self._harnesses[workload] = harness or self._new_harness(workload)
        return self._harnesses[workload]


def _why_untimed(forms: Sequence[LibraryForm]) -> str:
    return f"not timed: {forms[0].failure}" if forms else NO_LIBRARY_KERNEL


def _cache_mode(executable: Built) -> str:
    return COLD if executable.cold_weights else WARM


def describe(error: BaseException) -> str:
    text = " ".join(str(error).split())[:500]
    return text if type(error) is AutoschedError else f"{type(error).__name__}: {text}"


def _stage_times(executable: Built, rounds: np.ndarray, total_ms: float) -> dict[str, float]:
    """Each stage's median, scaled so that they add up to the time that is reported."""
    medians = np.median(rounds, axis=0)
    names = (stage.name for stage in executable.program.stages)
    return dict(zip(names, (medians * total_ms / medians.sum()).tolist(), strict=True))
