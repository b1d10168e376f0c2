"""Holds one workload's buffers on a device, where its built programs are loaded and run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from autosched.measure.builder import Binary, Builder
from autosched.measure.reference import ReferenceData
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space, space_of


class Executable(Protocol):
    """Runs a program that is loaded onto a device and bound to its buffers."""

    program: Program
    cold_weights: Any  # What stands in for its weights while it is timed, or None.

    def run(self) -> None: ...

    def time_stages(self, seconds: float) -> np.ndarray:
        """Returns each stage's mean milliseconds, over runs that last at least `seconds`."""


class Harness(ReferenceData, ABC):
    def __init__(self, spaces: Sequence[Space], builder: Builder) -> None:
        super().__init__(spaces[0].workload)
        self.spaces = spaces
        self._builder = builder

    @abstractmethod
    def load(self, binary: Binary) -> Executable: ...

    @abstractmethod
    def _result(self, executable: Any) -> np.ndarray:
        """Returns the output of a run on buffers full of NaN, which shows any unwritten element."""

    @abstractmethod
    def _further_result(self, executable: Any, name: str) -> np.ndarray:
        """Returns the flat buffer of the workspace in which that run left a further output."""

    @property
    def default(self) -> Schedule:
        return self.spaces[0].default

    @cached_property
    def anchor(self) -> Executable:
        return self.executable(self.default)

    def space(self, schedule: Schedule) -> Space:
        space = space_of(schedule, self.spaces)
        assert space is not None
        return space

    def program(self, schedule: Schedule) -> Program:
        return self.space(schedule).program(schedule)

    def executable(self, schedule: Schedule) -> Executable:
        return self.load(self._builder.build(self.program(schedule)))

    def fault(self, schedule: Schedule, executable: Executable) -> str | None:
        """Runs a schedule's executable, and says how its result is wrong, if it is."""
        tolerance = self.space(schedule).tolerance(schedule)
        faults = [self.mismatch(self._result(executable), tolerance)]
        for name, tensor in self.workload.further_outputs.items():
            result = self._further_result(executable, name).reshape(tensor.shape)
            faults.append(self.mismatch(result, tolerance, name))
        return next(filter(None, faults), None)
