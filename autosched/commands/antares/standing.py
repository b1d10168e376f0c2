"""Decides what a server says of a kernel: how far it has come, and what to send or why not to."""

from dataclasses import dataclass, replace

from autosched.backends.registry import CUDA, spaces_for
from autosched.commands.antares.setup import Setup
from autosched.commands.inputs import refuse_impossible
from autosched.db import requests
from autosched.db.store import Store
from autosched.errors import InputError
from autosched.measure.records import NO_LIBRARY_KERNEL, Verdict
from autosched.search.settings import MOST_TRIALS
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space
from autosched.workloads.antares.translation import Translation
from autosched.workloads.base import Workload
from autosched.workloads.kernel_list import ListedKernel
from autosched.workloads.transposed import Transposed

_RUNNERS_UP = 16
_UNTUNED = "it was never tuned, so it has its default schedule, which was never timed"
_PREDICTED = "its schedule is predicted, and has never run"
_BY_RULE = "nothing is predicted for TVM's spaces, so it has their default, which has never run"


@dataclass(frozen=True, kw_only=True)
class Standing:
    planned_steps: int = 0  # NNFusion submits a kernel that has fewer than it wants.
    is_done: bool = False
    refusal: str = ""
    schedule: Schedule | None = None  # It is None if none was measured.
    time_ms: float | None = None
    best_step: int = 0
    doubt: str = ""  # What the user should know of the kernel that is sent.


def refused(cause: str) -> Standing:
    """Returns a standing that is final, so that NNFusion goes on to fetch it and falls back."""
    return Standing(planned_steps=MOST_TRIALS, is_done=True, refusal=cause)


def standing_of(translation: Translation, store: Store, setup: Setup) -> Standing:
    workload = translation.workload
    try:
        spaces = spaces_for(workload, setup.machine)
        if setup.tune:
            refuse_impossible([ListedKernel(workload, 1, workload.name)], setup.most_tensor_bytes)
    except InputError as error:
        return refused(str(error))
    kernel = store.find_kernel(setup.machine, workload.line)
    job = requests.job_of(store.connection, kernel) if kernel else requests.Job()
    if job.failure:
        return refused(f"it could not be tuned: {job.failure}")
    verdict, _ = (store.verdict(kernel) if kernel else None) or (None, 0)
    predicted = _BY_RULE if spaces[0].needs_measuring else _PREDICTED
    standing = Standing(doubt=predicted if setup.predicts else _UNTUNED)
    if kernel and verdict:
        standing = _judged(translation, spaces[0], verdict, store, kernel)
    elif kernel:
        standing = _best_so_far(store, kernel) or standing
    if not setup.tune:
        if not (standing.schedule or standing.refusal or setup.predicts):
            return refused("it is not tuned, and there is no GPU; add --include-predicted")
        return replace(standing, planned_steps=MOST_TRIALS, is_done=True)
    is_done = job.is_completed and verdict is not None
    planned_steps = job.steps if is_done or job.is_waiting else 0
    return replace(standing, planned_steps=planned_steps, is_done=is_done)


def _judged(
    translation: Translation, space: Space, verdict: Verdict, store: Store, kernel: int
) -> Standing:
    """Sets the kernel that would be sent against the library's call that it would replace."""
    schedule: Schedule | None = verdict.winner
    time_ms: float | None = verdict.tuned_ms
    # NNFusion gives a kernel a launch bound, and a portable one was timed without it.
    if CUDA.export_constraint.admits(verdict.winner):
        schedule, time_ms = verdict.bounded, verdict.bounded_ms
    if not schedule:  # The finals of an older release timed no other such kernel than the default.
        schedule, time_ms = space.default, verdict.default_ms
    standing = Standing(
        schedule=schedule, time_ms=time_ms, best_step=_step(store, kernel, schedule)
    )
    library_ms = _library_ms(translation.workload, verdict)
    if verdict.library == NO_LIBRARY_KERNEL:
        return standing
    if not (library_ms and time_ms) or verdict.busy:
        cause = "other work disturbed its times" if verdict.busy else f"that was {verdict.library}"
        return replace(standing, doubt=f"it was never compared with the library: {cause}")
    if time_ms < library_ms:
        return standing
    loss = f"it is slower than the library: {time_ms:.4f} ms against {library_ms:.4f} ms"
    if translation.is_fused:
        return replace(standing, doubt=f"{loss}, but NNFusion has no kernel for fused operators")
    return replace(standing, refusal=loss, schedule=None, time_ms=library_ms)


def _library_ms(workload: Workload, verdict: Verdict) -> float | None:
    # The library may read a transposed product as it lies, in a layout that is not the plain one.
    others = [verdict.library_ms] if isinstance(workload, Transposed) else []
    return min(filter(None, [verdict.replaced_ms, *others]), default=None)


def _best_so_far(store: Store, kernel: int) -> Standing | None:
    for trial in store.fastest(kernel, _RUNNERS_UP):
        if not CUDA.export_constraint.admits(trial.schedule):
            step = _step(store, kernel, trial.schedule)
            doubt = "its tuning has not ended, so it was never compared with the library"
            return Standing(
                schedule=trial.schedule, time_ms=trial.time_ms, best_step=step, doubt=doubt
            )
    return None


def _step(store: Store, kernel: int, schedule: Schedule) -> int:
    """Returns which trial a schedule was, or zero for one that ran only in the finals."""
    step, _ = store.step_and_count(kernel, store.winning_trial(kernel, schedule) or 0)
    return step
