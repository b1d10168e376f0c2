"""Turns points of a space into the rows that the cost model sees."""

from functools import singledispatch

import numpy as np

from autosched.backends.registry import backend_of
from autosched.costmodel.estimate import default_cycles
from autosched.costmodel.feature_sets import feature_set, nest_set_name
from autosched.sketches.space import ExpressionSpace
from autosched.spaces.space import Space


@singledispatch
def featurize(space: Space, points: np.ndarray) -> np.ndarray:
    """Returns a row for each point. A space that has its rows at hand registers its own."""
    machine = space.machine
    columns = backend_of(machine).features(space, points)
    columns["estimated_gain"] = default_cycles(space.workload, machine) / columns["cycles"]
    return feature_set(machine.device.kind).table(columns, len(points))


@featurize.register
def _nest_rows(space: ExpressionSpace, points: np.ndarray) -> np.ndarray:
    """Returns the features of loop nests. One that a sketch does not have is zero."""
    cost = space.cost(points)
    features = feature_set(nest_set_name(space.machine.device.kind))
    gain = default_cycles(space.workload, space.machine) / cost.cycles
    columns = dict.fromkeys(features.names, 0) | {**cost.features, "estimated_gain": gain}
    return features.table(columns, len(points))
