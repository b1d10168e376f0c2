"""Defines the requests that a runner sends to a worker, on this machine or across a cluster."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from typing import Any, Self

from autosched.measure.runner import Runner
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload
from autosched.workloads.expression.workload import Expression
from autosched.workloads.lines import parse_line


class Action(StrEnum):
    PREPARE = "prepare"
    MEASURE = "measure"
    FINALS = "finals"
    LIMITS = "limits"


@dataclass(frozen=True)
class Request:
    """Describes one call of a `Runner`'s method."""

    action: Action
    workload: Workload | None = None
    schedules: Sequence[Schedule] = ()
    best_ratio: float | None = None
    seconds: float = 0

    def as_dict(self) -> dict[str, Any]:
        return {
            "action": self.action.value,
            "workload": self.workload and self.workload.line,
            "given": self.workload.given if isinstance(self.workload, Expression) else "",
            "schedules": [schedule.as_dict() for schedule in self.schedules],
            "best_ratio": self.best_ratio,
            "seconds": self.seconds,
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        workload = values["workload"] and parse_line(values["workload"])
        if isinstance(workload, Expression):
            workload = replace(workload, given=values["given"])
        return cls(
            action=Action(values["action"]),
            workload=workload,
            schedules=[Schedule.of(**schedule) for schedule in values["schedules"]],
            best_ratio=values["best_ratio"],
            seconds=values["seconds"],
        )

    def reply_of(self, runner: Runner) -> dict[str, Any]:
        """Makes the call, and returns its result as plain data, which is empty for None."""
        if self.action is Action.LIMITS:
            limits = runner.limits()
            return asdict(limits) if limits else {}
        assert self.workload
        if self.action is Action.MEASURE:
            return runner.measure(self.workload, self.schedules[0], self.best_ratio).as_dict()
        if self.action is Action.FINALS:
            return runner.finals(self.workload, self.schedules, self.seconds).as_dict()
        runner.prepare(self.workload, self.schedules)
        return {}
