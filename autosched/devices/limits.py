"""The roof of a roofline."""

from dataclasses import dataclass
from typing import Self

from autosched.devices.gpu import Gpu


@dataclass(frozen=True)
class Limits:
    """The most that a device can do."""

    gflops: float
    memory_gb_per_s: float
    cache_gb_per_s: float  # From its last cache.

    @classmethod
    def of_gpu(cls, gpu: Gpu) -> Self:
        """From its description. An SM reads 64 bytes of L2 a cycle at most."""
        cycles = gpu.sms * gpu.clock_mhz / 1e3
        return cls(gpu.gflops, gpu.memory_gb_per_s, 64 * cycles)
