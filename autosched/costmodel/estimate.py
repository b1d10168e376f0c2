"""Gives the analytical estimate of a schedule's time, which needs no measurement."""

from functools import lru_cache

import numpy as np

from autosched.backends.registry import spaces_for
from autosched.devices.machine import Machine
from autosched.spaces.space import Space
from autosched.workloads.base import Workload


def estimated_cycles(space: Space, points: np.ndarray) -> np.ndarray:
    return np.broadcast_to(space.cost(points).cycles, len(points))


@lru_cache(maxsize=1024)
def default_cycles(workload: Workload, machine: Machine) -> float:
    space = spaces_for(workload, machine)[0]
    return float(estimated_cycles(space, space.points([space.default]))[0])
