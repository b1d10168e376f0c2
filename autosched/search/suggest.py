"""Suggests schedules for a machine that is not there, by the cost model alone."""

from collections.abc import Sequence
from typing import NamedTuple

from autosched.backends.registry import portable_spaces_for, spaces_for
from autosched.db.store import PREDICTED, Store
from autosched.devices.machine import Machine
from autosched.measure.records import Outcome, Trial
from autosched.search.costmodel_sampler import CostModelSampler
from autosched.search.history import History
from autosched.search.settings import Settings
from autosched.search.suggestion import Suggestion
from autosched.search.transfer import TransferSources
from autosched.search.warm_start import WarmStart
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space, families
from autosched.workloads.kernel_list import ListedKernel

_DIVERSE_PICKS = 4


def suggest_schedules(
    listed: Sequence[ListedKernel],
    machine: Machine,
    store: Store,
    sources: TransferSources,
    settings: Settings,
) -> list[Suggestion]:
    """Returns a suggestion for each kernel, and stores it in the place of earlier predictions."""
    warm_start = WarmStart(settings.seed, sources)
    predicted = store.of_origin(PREDICTED)
    workloads = [kernel.workload for kernel in listed]
    warm_start.recall(store.allowed_on(machine), machine, workloads, resuming=False)
    suggestions = []
    for kernel in listed:
        workload = kernel.workload
        portable = _best(portable_spaces_for(workload, machine), warm_start, settings.seed)
        best = portable
        if not settings.nnfusion:
            best = _best(spaces_for(workload, machine), warm_start, settings.seed)
        # Look-ups take the first that is stored.
        picks = sorted(dict.fromkeys(filter(None, [best, portable])), key=lambda pick: pick.ratio)
        with store.connection.transaction():
            kernel_id = store.add_kernel(machine, workload.line)
            predicted.forget(kernel_id)
            for schedule, ratio in picks:
                trial = Trial(schedule, Outcome.OK, predicted_ratio=ratio)
                predicted.add_trial(kernel_id, None, trial)
        suggestions.append(
            Suggestion(
                workload.line,
                workload.name,
                kernel.count,
                schedule=picks[0].schedule.as_dict(),
                predicted_gain=1 / picks[0].ratio,
                origin=PREDICTED,
                portable=portable.schedule.as_dict() if portable else None,
                portable_gain=1 / portable.ratio if portable else None,
            )
        )
    return suggestions


class _Pick(NamedTuple):
    schedule: Schedule
    ratio: float  # Its predicted time over the default's.


def _best(spaces: Sequence[Space], warm_start: WarmStart, seed: int) -> _Pick | None:
    if not spaces:
        return None
    spaces, *_ = families(spaces)  # Only a measurement can compare two families.
    sampler = CostModelSampler(spaces, History(), seed, warm_start.ranker_of)
    hints = warm_start.hints(spaces)
    starts = [schedule for space in spaces for schedule in space.starting_points]
    candidates = [*starts, *hints.leaders, *hints.neighbours, *sampler.diverse(_DIVERSE_PICKS)]
    ratios = sampler.predicted_ratios(candidates)
    best = min(ratios, key=ratios.__getitem__)
    return _Pick(best, ratios[best])
