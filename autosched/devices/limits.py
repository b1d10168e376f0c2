"""Describes the roof of a roofline."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """Holds the most that a device can do."""

    gflops: float
    memory_gb_per_s: float
    cache_gb_per_s: float  # The bandwidth of its last cache.
