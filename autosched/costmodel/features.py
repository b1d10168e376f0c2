"""Turns points of a space into the rows that the cost model sees."""

from functools import singledispatch

import numpy as np

from autosched.backends.registry import backend_of
from autosched.costmodel.estimate import default_cycles
from autosched.costmodel.feature_sets import feature_set
from autosched.spaces.space import Space


@singledispatch
def featurize(space: Space, points: np.ndarray) -> np.ndarray:
    """Returns a row for each point. A space that has its rows at hand registers its own."""
    machine = space.machine
    columns = backend_of(machine).features(space, points)
    columns["estimated_gain"] = default_cycles(space.workload, machine) / columns["cycles"]
    return feature_set(machine.device.kind).table(columns, len(points))
