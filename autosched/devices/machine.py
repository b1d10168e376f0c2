"""Describes where a kernel runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

from autosched.devices.cpu import Cpu
from autosched.devices.gpu import Gpu
from autosched.devices.precision import Precision

Device = Cpu | Gpu
Kind = TypeVar("Kind", Cpu, Gpu)


@dataclass(frozen=True)
class Machine(Generic[Kind]):
    """Pairs a device with the CPU threads that kernels get. Results hold for one such pair."""

    device: Kind
    threads: int = 0  # Zero on a GPU.
    precision: Precision = field(default_factory=Precision)  # It is no part of `key`.

    @property
    def key(self) -> tuple[str, str, int]:
        """Returns what its records are filed under."""
        return *self.device.key, self.threads

    def allowing(self, precision: Precision) -> Self:
        return replace(self, precision=precision)

    def __str__(self) -> str:
        return with_threads(f"{self.device.name} ({self.device.arch})", self.threads)


def with_threads(label: str, threads: int) -> str:
    noun = "threads" if threads > 1 else "thread"
    return f"{label}, {threads} {noun}" if threads else label


def short_label(device_name: str, threads: int) -> str:
    """Returns what tells one of a user's machines from the others."""
    return f"threads={threads}" if threads else device_name


def smallest_machine(device: Device) -> Machine:
    return Machine(device, 1) if isinstance(device, Cpu) else Machine(device)


def device_of(description: Mapping[str, Any]) -> Any:
    """Returns the device of either kind that has this `description`."""
    kind = Gpu if "sms" in description else Cpu
    return kind.from_description(description)
