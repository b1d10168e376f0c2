"""Describes the kernels that NNFusion can take.

Each is one launch of a tiled template, whose text is whole without a signature.
NNFusion's parser counts barriers by reading loops, and loses its place at any other nested brace.
"""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from autosched.backends.cuda.cubins import kernels_of
from autosched.backends.cuda.templates.tiled.space import Tiled
from autosched.devices.machine import Machine
from autosched.spaces.constraint import Constraint
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns, Space
from autosched.workloads.base import Workload
from autosched.workloads.uses import nnfusion_can_name

_COUNTED_LOOP = re.compile(r" *for \(int (\w+) = 0; \1 < [0-9]+; \+\+\1\) \{")


class NNFusionConstraint(Constraint):
    def admits(self, schedule: Schedule) -> bool:
        return schedule.knobs.get("portable") == 1

    def admits_code(self, program: Program) -> bool:
        kernel, *others = kernels_of(program)
        openings = [line for line in kernel.statements.splitlines() if "{" in line]
        return kernel.portable and not others and all(map(_COUNTED_LOOP.fullmatch, openings))

    def narrowed(self, spaces: Sequence[Space]) -> list[Space]:
        whole = spaces[0]
        if isinstance(whole, Tiled) and nnfusion_can_name(whole.workload):
            return [Portable(whole)]
        return []

    def nearest(self, space: Space, schedule: Schedule) -> Schedule | None:
        if not isinstance(space, Tiled) or space.algorithm:
            return None
        refitted = space.refit(schedule.knobs | {"portable": 1, "split": 1})
        return refitted if self.admits(refitted) else None

    def counterpart(self, space: Space, schedule: Schedule) -> Schedule | None:
        """Returns the nearest portable schedule, or for a portable one its like with a bound."""
        if self.admits(schedule):
            return space.refit(schedule.knobs | {"portable": 0})
        return self.nearest(space, schedule)


NNFUSION = NNFusionConstraint()


class Portable(Tiled):
    """Narrows a tiled space to its portable schedules.

    They are records of the whole template, and are timed against the same default.
    """

    def __init__(self, whole: Tiled) -> None:
        super().__init__(whole.workload, whole.machine)
        self.template, self.version = whole.template, whole.version
        self.default = whole.default

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return False

    @cached_property
    def starting_points(self) -> list[Schedule]:
        """Chooses the tiles anew, since the default may need a split reduction to fill the GPU."""
        return [self.refit(self._heuristic())]

    def _valid(self, knobs: Columns) -> np.ndarray:
        return super()._valid(knobs) & (knobs["portable"] == 1)

    def _repaired(self, points: np.ndarray) -> np.ndarray:
        knobs = self._columns(points)
        knobs["split"][:] = 1
        knobs["portable"][:] = 1
        return super()._repaired(points)
