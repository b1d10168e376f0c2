"""What a compile finds out. These values pass from the compiler to the reports."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class KernelCoverage:
    """One distinct kernel of a compiled model. Its share and time are of all its calls."""

    workload: str
    name: str
    count: int
    source: str
    tunable: bool
    share: float | None  # Measured if `time_ms` is there, and predicted if not.
    time_ms: float | None
    record: str | None = None  # The workload whose record it uses, if not its own.
    schedule: dict[str, Any] | None = None


@dataclass(frozen=True)
class ModelTimes:
    compiled_ms: float  # Whichever of the next two was kept.
    tuned_ms: float
    default_ms: float
    kernels_ms: float  # The kept model's kernels, without what lies between them.
    library: str
    library_ms: float
    relative_error: float


@dataclass(frozen=True)
class Compilation:
    kernels: list[KernelCoverage]
    device: str
    threads: int
    kept: str  # `tuned`, or `default` if the default schedules measured faster.
    dropped_fusions: list[str]
    times: ModelTimes | None = None
