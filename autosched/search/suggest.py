"""Schedules for a machine that is not there, by the cost model alone."""

from collections.abc import Sequence

from autosched.db.store import PREDICTED, Store
from autosched.devices.machine import Machine
from autosched.results import Outcome, Suggestion, Trial
from autosched.search.costmodel_sampler import CostModelSampler
from autosched.search.experience import Experience
from autosched.search.history import History
from autosched.search.sources import Sources
from autosched.spaces.registry import space_of, spaces_for
from autosched.workloads.kernel_list import ListedKernel


def suggest_schedules(
    listed: Sequence[ListedKernel], machine: Machine, store: Store, sources: Sources, seed: int
) -> list[Suggestion]:
    """Stores them as predicted, in the place of any earlier predictions for these kernels."""
    experience, predicted, suggestions = Experience(seed, sources), store.of_origin(PREDICTED), []
    workloads = [kernel.workload for kernel in listed]
    experience.recall(store.allowed_on(machine), machine, workloads, resuming=False)
    for kernel in listed:
        workload, spaces = kernel.workload, spaces_for(kernel.workload, machine)
        sampler = CostModelSampler(spaces, History(), seed, experience.ranker)
        starts = [schedule for space in spaces for schedule in space.starting_points]
        ratios = sampler.predicted_ratios([*starts, *experience.hints(spaces), *sampler.diverse(4)])
        best = min(ratios, key=ratios.__getitem__)
        # NNFusion takes only a portable one.
        twins = (space.portable_twin(s) for s in ratios if (space := space_of(s, spaces)))
        portable = sampler.predicted_ratios(list(filter(None, twins)))
        kept = dict.fromkeys([best, *sorted(portable, key=portable.__getitem__)[:1]])
        with store.connection.transaction():
            predicted.forget(kernel_id := store.add_kernel(machine, workload.line))
            for schedule in kept:
                ratio = (portable | ratios)[schedule]
                predicted.add_trial(
                    kernel_id, None, Trial(schedule, Outcome.OK, predicted_ratio=ratio)
                )
        suggestions.append(
            Suggestion(
                workload.line,
                workload.name,
                kernel.count,
                best.as_dict(),
                1 / ratios[best],
                PREDICTED,
            )
        )
    return suggestions
