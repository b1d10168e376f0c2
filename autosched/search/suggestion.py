"""Describes a schedule that was predicted, and never run."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Suggestion:
    workload: str
    name: str
    count: int
    schedule: dict[str, Any]
    predicted_gain: float  # Its speed over the default schedule's.
    origin: str
    portable: dict[str, Any] | None = None  # The best of the kind that NNFusion can take.
    portable_gain: float | None = None
