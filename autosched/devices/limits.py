"""The roof of a roofline."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """The most that a device can do."""

    gflops: float
    memory_gb_per_s: float
    cache_gb_per_s: float  # From its last cache.
