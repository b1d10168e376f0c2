"""Describes a machine, and how this process reaches it."""

from dataclasses import dataclass

from autosched.devices.machine import Machine


@dataclass(frozen=True)
class Target:
    machine: Machine
    is_local: bool = False  # Whether this process can run code on it.
    ordinal: int | None = None  # Its number among this machine's devices, if the user gave one.
    most_tensor_bytes: int = 0  # The size of the largest workload that can be tuned on it.

    @property
    def flags(self) -> list[str]:
        """Returns the flags that make `tune` measure on it."""
        if self.machine.threads:
            return ["--threads", str(self.machine.threads)]
        number = "" if self.ordinal is None else f":{self.ordinal}"
        return ["--target", self.machine.device.kind + number]
