"""Reads a machine's records from the DB, in the form that the cost model learns from."""

import logging
import math
from collections.abc import Iterator, Sequence

import numpy as np

from autosched.backends.registry import SpacesFor, spaces_for
from autosched.costmodel.examples import Examples
from autosched.costmodel.features import featurize
from autosched.costmodel.training import TrainingGroup
from autosched.db.store import IMPORTED, Store
from autosched.devices.machine import Machine
from autosched.devices.precision import LOOSEST
from autosched.measure.records import COLD, WARM
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space
from autosched.workloads.base import Workload

_LEAST_TIMED = 4
# Cards run a little above their stated clocks.
_BEYOND_PEAK = 1.15

Ratios = Sequence[tuple[Schedule, float | None]]

_log = logging.getLogger(__name__)


def examples_of(family: Sequence[Space], ratios: Ratios) -> Examples | None:
    features = []
    speeds = []
    for space in family:
        if own := [pair for pair in ratios if pair[0].template == space.template]:
            features.append(featurize(space, space.points(schedule for schedule, _ in own)))
            speeds += [1 / (ratio or math.inf) for _, ratio in own]
    return Examples(np.vstack(features), np.array(speeds)) if features else None


def training_groups(
    store: Store,
    machine: Machine,
    workload: Workload,
    kernel: int,
    most: int,
    weight: float = 1,
    spaces: SpacesFor = spaces_for,
    *,
    nests: bool = False,
) -> Iterator[TrainingGroup]:
    """Yields a group each for the warm, cold and imported trials, whose scales differ.

    They are the trials of templates, or with `nests` those of TVM's sketches.
    """
    logs = store.of_origin(IMPORTED)
    for source in (store.in_mode(WARM), store.in_mode(COLD), logs):
        ratios = source.ratios(kernel, most)
        if sum(ratio is not None for _, ratio in ratios) < _LEAST_TIMED:
            continue
        allowed = spaces(workload, machine.allowing(LOOSEST))
        examples = examples_of([s for s in allowed if s.has_nest_features == nests], ratios)
        if examples is None or not examples.speeds.any():
            continue
        # An imported speed is in runs for each millisecond.
        gflops = workload.flops * examples.speeds.max() / 1e6
        limits = machine.device.stated_limits
        if source is logs and limits and gflops > _BEYOND_PEAK * limits.gflops:
            _log.warning(
                "left out the imported records of %s: they exceed the peak of %s",
                workload.name,
                machine,
            )
        else:
            yield TrainingGroup(workload.base_op.line, examples, weight)
