"""The part of a tiled template that NNFusion can take."""

from functools import cached_property

import numpy as np

from autosched.backends.cuda.templates.tiled.space import Tiled
from autosched.devices.machine import Machine
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns
from autosched.workloads.base import Workload


class Portable(Tiled):
    """Its schedules are records of the whole template, and are timed against the same default."""

    def __init__(self, whole: Tiled) -> None:
        super().__init__(whole.workload, whole.machine)
        self.template, self.version = whole.template, whole.version
        self.default = whole.default

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return False

    @cached_property
    def starting_points(self) -> list[Schedule]:
        """The default may need a split reduction to fill the GPU, so the tiles are chosen anew."""
        return [self.refit(self._heuristic())]

    def _valid(self, knobs: Columns) -> np.ndarray:
        return super()._valid(knobs) & (knobs["portable"] == 1)

    def _repaired(self, points: np.ndarray) -> np.ndarray:
        knobs = self._columns(points)
        knobs["split"][:] = 1
        knobs["portable"][:] = 1
        return super()._repaired(points)
