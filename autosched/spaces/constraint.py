"""Describes the limits that another compiler puts on the kernels that are exported to it.

A schedule within them is called portable. Templates are free to go beyond them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import filterfalse

from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space


class Constraint(ABC):
    @abstractmethod
    def admits(self, schedule: Schedule) -> bool: ...

    @abstractmethod
    def admits_code(self, program: Program) -> bool:
        """Tells whether the other compiler can read the code of a schedule that is admitted."""

    @abstractmethod
    def narrowed(self, spaces: Sequence[Space]) -> list[Space]:
        """Returns the parts of a workload's spaces in which every schedule is admitted."""

    @abstractmethod
    def nearest(self, space: Space, schedule: Schedule) -> Schedule | None:
        """Returns the most similar schedule that is admitted, if the space has any."""


def first_admitted(constraint: Constraint | None, ranked: Iterable[Schedule]) -> Schedule | None:
    return next(filter(constraint.admits, ranked), None) if constraint else None


def first_refused(constraint: Constraint | None, ranked: Iterable[Schedule]) -> Schedule | None:
    return next(filterfalse(constraint.admits, ranked), None) if constraint else None
