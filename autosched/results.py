"""What measuring finds out. These values pass from the runners to the search and the DB."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import median
from typing import Any

from autosched.spaces.schedule import Schedule

# A light kernel that takes less of a model's time than this is not worth a search.
NEGLIGIBLE_SHARE = 0.01
NOT_COMPARABLE = "not timed: it has no such kernel on its own"


class Outcome(StrEnum):
    OK = "ok"
    CUT = "cut"  # Too slow to matter: timed briefly, and never a winner.
    BUILD_ERROR = "build_error"
    RUN_ERROR = "run_error"
    WRONG = "wrong"
    CRASH = "crash"
    TIMEOUT = "timeout"


class StopReason(StrEnum):
    CONVERGED = "converged"
    TRIALS = "trials"
    TIME = "time"
    EXHAUSTED = "exhausted"
    NEGLIGIBLE = "negligible"


class Status(StrEnum):
    SUBMITTED = "submitted"
    TUNING = "tuning"
    COMPLETED = "completed"
    FAILED = "failed"
    INTERRUPTED = "interrupted"


@dataclass(frozen=True)
class Trial:
    """One measurement of one schedule. A failure has no samples."""

    schedule: Schedule
    outcome: Outcome
    detail: str = ""
    samples_ms: tuple[float, ...] = ()
    anchor_samples_ms: tuple[float, ...] = ()  # Each taken right beside its sample.
    stages_ms: Mapping[str, float] = field(default_factory=dict)
    workspace_bytes: int = 0
    cache_mode: str = "warm"
    tvm_version: str = ""

    @property
    def time_ms(self) -> float | None:
        return median(self.samples_ms) if self.samples_ms else None

    @property
    def anchor_ms(self) -> float | None:
        return median(self.anchor_samples_ms) if self.anchor_samples_ms else None

    @property
    def ratio(self) -> float | None:
        """Time over the anchor's time, which holds still while the machine's speed drifts."""
        return paired_ratio(self.samples_ms, self.anchor_samples_ms) if self.samples_ms else None


@dataclass(frozen=True)
class Verdict:
    """A kernel's finalists, its default schedule and the vendor library, timed side by side."""

    winner: Schedule
    tuned_ms: float
    default_ms: float | None  # None if the default failed its check.
    library: str  # Its name and version, or why it was not timed.
    library_ms: float | None
    stages_ms: Mapping[str, float] = field(default_factory=dict)
    samples_ms: Mapping[str, list[float]] = field(default_factory=dict)


def paired_ratio(samples: Sequence[float], others: Sequence[float]) -> float:
    return median(mine / theirs for mine, theirs in zip(samples, others, strict=True))


@dataclass(frozen=True)
class Progress:
    """Where a run stands, after a trial or at the end of a kernel."""

    kernel: str
    kernel_trials: int
    finished: str | None  # Why this kernel ended, if it just did.
    kernels_done: int
    kernels: int
    trials_done: int
    trials_left: int  # An estimate, when kernels may stop early.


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
