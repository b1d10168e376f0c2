"""Builds, checks and times schedules in this process. The worker is a loop around it."""

from collections.abc import Sequence
from statistics import median
from time import perf_counter

import numpy as np
import tvm

from autosched.devices.cpu import Machine
from autosched.measure.build import build_stages
from autosched.measure.executable import Executable
from autosched.measure.library import library_call, library_name
from autosched.measure.rig import Rig
from autosched.measure.runner import FinalsError
from autosched.measure.threads import use_threads
from autosched.measure.timing import Timer, interleave, steady_times, timer_of
from autosched.results import NOT_COMPARABLE, Outcome, Trial, Verdict, paired_ratio
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload

# After this many pairs of samples, a candidate this far behind the best gets no more.
_GIVE_UP = {1: 2.0, 2: 1.3, 4: 1.1, 7: 1.04}
_CUT_WITHIN_PAIRS = 2
_MOST_PAIRS = 11
_LONGEST_TRIAL_S = 0.5  # Once it has had four pairs.
_SAMPLE_S = 0.001
_KEPT_TENSOR_BYTES = 128 * 2**20
_KEPT_RIGS = 64


class Bench:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._rigs: dict[Workload, Rig] = {}
        use_threads(machine.threads)

    def prepare(self, workload: Workload, schedules: Sequence[Schedule]) -> None:
        """Builds on every core, and is done before any timing. `measure` reports failures."""
        build_stages(map(self._rig(workload).program, schedules), self.machine.device)

    def measure(self, workload: Workload, schedule: Schedule, best_ratio: float | None) -> Trial:
        rig = self._rig(workload)
        failure = Outcome.BUILD_ERROR
        try:
            candidate = rig.executable(schedule)
            failure = Outcome.RUN_ERROR
            if fault := rig.fault(candidate):
                return Trial(schedule, Outcome.WRONG, fault, tvm_version=tvm.__version__)
            return self._time(schedule, candidate, rig.anchor, best_ratio)
        except Exception as error:
            return Trial(schedule, failure, describe(error), tvm_version=tvm.__version__)

    def _time(
        self,
        schedule: Schedule,
        candidate: Executable,
        anchor: Executable,
        best_ratio: float | None,
    ) -> Trial:
        stages: list[np.ndarray] = []
        samples: list[float] = []
        anchor_samples: list[float] = []
        outcome, start = Outcome.OK, perf_counter()
        anchor.time_stages(_SAMPLE_S)
        for pairs in range(1, _MOST_PAIRS + 1):
            anchor_samples.append(float(anchor.time_stages(_SAMPLE_S).sum()))
            stages.append(candidate.time_stages(_SAMPLE_S))
            samples.append(float(stages[-1].sum()))
            early = pairs <= _CUT_WITHIN_PAIRS
            # A disturbance only ever adds time, so a first impression rests on the best samples.
            ratio = (
                min(samples) / min(anchor_samples)
                if early
                else paired_ratio(samples, anchor_samples)
            )
            if best_ratio and ratio > best_ratio * _GIVE_UP.get(pairs, np.inf):
                outcome = Outcome.CUT if early else Outcome.OK
                break
            if pairs >= 4 and perf_counter() - start > _LONGEST_TRIAL_S:
                break
        return Trial(
            schedule,
            outcome,
            samples_ms=tuple(samples),
            anchor_samples_ms=tuple(anchor_samples),
            stages_ms=_stage_times(candidate, np.array(stages), median(samples)),
            workspace_bytes=candidate.program.workspace_bytes,
            tvm_version=tvm.__version__,
        )

    def finals(self, workload: Workload, finalists: Sequence[Schedule], seconds: float) -> Verdict:
        """A first heat picks the winner and a second gives its time, which luck cannot shorten."""
        rig = self._rig(workload)
        self.prepare(workload, finalists)
        built = {schedule: rig.executable(schedule) for schedule in finalists}
        right = {schedule: run for schedule, run in built.items() if not rig.fault(run)}
        if not right:
            raise FinalsError("no finalist matches the reference")
        winner = next(iter(right))
        if len(right) > 1:
            heat = interleave({s: run.time_stages for s, run in right.items()}, 0.6 * seconds)
            times = steady_times(heat)
            winner = min(times, key=times.__getitem__)

        timers: dict[str, Timer] = {"tuned": right[winner].time_stages}
        if rig.default in right and winner != rig.default:
            timers["default"] = right[rig.default].time_stages
        library = NOT_COMPARABLE
        try:
            if workload.comparable:
                timers["library"], library = self._library_timer(rig), library_name()
        except Exception as error:
            library = f"not timed: {describe(error)}"
        samples = interleave(timers, 0.4 * seconds)
        final = steady_times(samples)
        role = "tuned"
        if final.get("default", np.inf) < final["tuned"]:
            winner, role = rig.default, "default"
        return Verdict(
            winner,
            tuned_ms=final[role],
            default_ms=final[role] if winner == rig.default else final.get("default"),
            library=library,
            library_ms=final.get("library"),
            stages_ms=_stage_times(right[winner], samples[role], final[role]),
            samples_ms={name: rounds.sum(axis=1).tolist() for name, rounds in samples.items()},
        )

    def _library_timer(self, rig: Rig) -> Timer:
        output = rig.output.reshape(rig.expected.shape)
        call = library_call(rig.workload, rig.tensors, output, self.machine.threads)
        output.fill(np.nan)
        call()
        if mismatch := rig.mismatch(output):
            raise FinalsError(f"the library {mismatch}")
        return timer_of(call)

    def _rig(self, workload: Workload) -> Rig:
        rig = self._rigs.pop(workload, None)
        while self._rigs and (
            len(self._rigs) >= _KEPT_RIGS
            or sum(kept.tensor_bytes for kept in (workload, *self._rigs)) > _KEPT_TENSOR_BYTES
        ):
            del self._rigs[next(iter(self._rigs))]
        self._rigs[workload] = rig or Rig(workload, self.machine)
        return self._rigs[workload]


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"


def _stage_times(executable: Executable, rounds: np.ndarray, total_ms: float) -> dict[str, float]:
    """Each stage's median, scaled so that they add up to the time that is reported."""
    medians = np.median(rounds, axis=0)
    names = (stage.name for stage in executable.program.stages)
    return dict(zip(names, (medians * total_ms / medians.sum()).tolist(), strict=True))
