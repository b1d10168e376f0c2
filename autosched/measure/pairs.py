"""Times one candidate in pairs with its anchor, with less care the further it is from the best."""

from dataclasses import dataclass, field
from time import perf_counter

import numpy as np

from autosched.measure.records import FEW_PAIRS, anchored_ratio
from autosched.measure.timing import Timer
from autosched.system.affinity import leave_workers_cores
from autosched.system.contention import CoreWatch, disturbed

# After this many pairs of samples, a candidate this far behind the best gets no more.
_GIVE_UP = {1: 2.0, 2: 1.3, 4: 1.1, 7: 1.04}
_MOST_PAIRS = 11
_LEAST_FULL_PAIRS = 4
_MOST_RETAKES = 6
_LONGEST_TRIAL_S = 0.5
_SAMPLE_S = 0.001


@dataclass
class Pairs:
    stages_ms: list[np.ndarray] = field(default_factory=list)
    anchor_ms: list[float] = field(default_factory=list)
    disturbed: int = 0  # How many pairs other work got into, whether kept or taken again.

    @property
    def samples_ms(self) -> list[float]:
        return [float(stages.sum()) for stages in self.stages_ms]

    @property
    def cut(self) -> bool:
        return len(self.anchor_ms) <= FEW_PAIRS

    @property
    def busy(self) -> bool:
        return self.disturbed > max(FEW_PAIRS, len(self.anchor_ms) / 3)


def time_pairs(
    candidate: Timer, anchor: Timer, best_ratio: float | None, *, on_host: bool = True
) -> Pairs:
    """Times the anchor and the candidate in turn, until more pairs would not matter.

    A disturbed pair is taken again a few times. After that it counts without its waits.
    """
    pairs = Pairs()
    start = perf_counter()
    anchor(_SAMPLE_S)
    with CoreWatch(enabled=on_host) as watch:
        while len(pairs.anchor_ms) < _MOST_PAIRS:
            leave_workers_cores()
            beside = watch.sample(lambda: anchor(_SAMPLE_S))
            own = watch.sample(lambda: candidate(_SAMPLE_S))
            overdue = perf_counter() - start > _LONGEST_TRIAL_S
            if disturbed([beside, own]):
                pairs.disturbed += 1
                if pairs.disturbed <= _MOST_RETAKES and not overdue:
                    continue
            pairs.anchor_ms.append(float(beside.net_ms.sum()))
            pairs.stages_ms.append(own.net_ms)

            taken = len(pairs.anchor_ms)
            ratio = anchored_ratio(pairs.samples_ms, pairs.anchor_ms)
            if best_ratio and ratio > best_ratio * _GIVE_UP.get(taken, np.inf):
                break
            if overdue and taken >= _LEAST_FULL_PAIRS:
                break
    return pairs
