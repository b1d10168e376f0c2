"""Settles by timing whether a fusion earns its place."""

from collections.abc import Iterable, Sequence

import numpy as np

from autosched.backends.models import ModelRuntime, Scheduled
from autosched.compile.rewrite import fusion_key
from autosched.db.decisions import recall_decision, record_decision
from autosched.lookup.choose import Lookup
from autosched.measure.timing import interleave
from autosched.workloads.base import Workload
from autosched.workloads.unfused import unfused

_MARGIN = 1.03
_FUSION_S = 0.1
_LEAST_ROUNDS = 9


def clearly_slower(samples: Sequence[float], others: Sequence[float]) -> bool:
    """Tells whether `samples` lose by a margin in the median round, and lose 3 rounds out of 4."""
    quartile, middle = np.percentile(np.divide(samples, others), [25, 50])
    return bool(quartile > 1 and middle > _MARGIN)


def settle_fusions(workloads: Iterable[Workload], lookup: Lookup, runtime: ModelRuntime) -> None:
    """Times each fused kernel that has no stored decision beside its two parts.

    A race that other work disturbed settles nothing, so the next compile holds it again.
    """
    store, machine = lookup.store, lookup.machine
    assert store

    def choose(workload: Workload) -> Scheduled:
        choice = lookup.choose(workload)
        return choice.space, choice.schedule

    for workload in filter(unfused, workloads):
        key = fusion_key(lookup.choose(workload))
        if recall_decision(store, machine, key) is not None:
            continue
        timers = runtime.fusion_timers(workload, choose)
        if not timers:
            continue
        rounds = interleave(timers, _FUSION_S, _LEAST_ROUNDS)
        if not rounds.busy:
            samples = {name: times.sum(axis=1).tolist() for name, times in rounds.items()}
            slower = clearly_slower(samples["fused"], samples["apart"])
            record_decision(store, machine, key, slower, samples)
