"""Settles by timing whether a fusion earns its place."""

from collections.abc import Iterable, Sequence

import numpy as np

from autosched.backends.cpu.build import build_stages
from autosched.backends.cpu.harness import CpuHarness
from autosched.compile.rewrite import fusion_key
from autosched.db.decisions import recall_decision, record_decision
from autosched.lookup.choose import Choice, Lookup
from autosched.measure.timing import Timer, interleave, timer_of
from autosched.workloads.base import Workload
from autosched.workloads.unfused import unfused

_MARGIN = 1.03
_FUSION_S = 0.1


def clearly_slower(samples: Sequence[float], others: Sequence[float]) -> bool:
    """Returns whether they lose by a margin in the median round, and lose 3 rounds out of 4."""
    quartile, middle = np.percentile(np.divide(samples, others), [25, 50])
    return bool(quartile > 1 and middle > _MARGIN)


def settle_fusions(workloads: Iterable[Workload], lookup: Lookup) -> None:
    """Times each fused kernel that has no stored answer beside its two parts.

    A race that other work disturbed settles nothing, so the next compile holds it again.
    """
    store, machine = lookup.store, lookup.machine
    assert store
    races = []
    for workload in workloads:
        if parts := unfused(workload):
            fused = lookup.choose(workload)
            if recall_decision(store, machine, fusion_key(fused)) is None:
                races.append((fused, lookup.choose(parts[0]), lookup.choose(parts[1])))
    for race in races:
        build_stages([choice.space.program(choice.schedule) for choice in race], machine.device)
        rounds = interleave(_fusion_timers(*race), _FUSION_S, least_rounds=9)
        if rounds.busy:
            continue
        samples = {name: times.sum(axis=1).tolist() for name, times in rounds.items()}
        slower = clearly_slower(samples["fused"], samples["apart"])
        record_decision(store, machine, fusion_key(race[0]), slower, samples)


def _fusion_timers(fused: Choice, product: Choice, tail: Choice) -> dict[str, Timer]:
    harnesses = [
        CpuHarness(choice.space.workload, choice.space.machine) for choice in (fused, product, tail)
    ]
    whole, first, second = (
        harness.executable(choice.schedule)
        for harness, choice in zip(harnesses, (fused, product, tail), strict=True)
    )
    second.bind({"x0": harnesses[1].output})

    def apart() -> None:
        first.run()
        second.run()

    return {"fused": timer_of(whole.run), "apart": timer_of(apart)}
