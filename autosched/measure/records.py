"""Holds what measuring finds out. These values pass from the runners to the search and the DB."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from statistics import median
from typing import Any, Self

from autosched.devices.precision import FP32
from autosched.spaces.schedule import Schedule

# A memory-bound kernel that takes less of a model's time than this is not worth a search.
NEGLIGIBLE_SHARE = 0.01
NO_LIBRARY_KERNEL = "not timed: it has no such kernel on its own"
PLAIN_LAYOUT = "plain"  # The layout that the kernel list's line states.
# Whether a kernel's weights are in the cache when it is timed.
WARM = "warm"
COLD = "cold"
BUSY = "timed on a busy machine"  # The `detail` of a trial that other work kept disturbing.
BATCH_RESULT_FORMAT = 1  # The version of the lines that a batch's timer writes.
# The median of so few pairs of samples does not outvote one that was disturbed.
FEW_PAIRS = 2

_VERDICT_SCHEDULES = "winner", "portable", "bounded"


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
    UNREACHED = "unreached"  # The run ended before its first trial.


class Status(StrEnum):
    SUBMITTED = "submitted"
    TUNING = "tuning"
    COMPLETED = "completed"
    FAILED = "failed"
    INTERRUPTED = "interrupted"
    IMPORTED = "imported"  # Known only from another tuner's log.


@dataclass(frozen=True)
class Trial:
    """Holds one measurement of one schedule. A failure has no samples."""

    schedule: Schedule
    outcome: Outcome
    detail: str = ""
    samples_ms: tuple[float, ...] = ()
    anchor_samples_ms: tuple[float, ...] = ()  # Each taken right beside its sample.
    stages_ms: Mapping[str, float] = field(default_factory=dict)
    workspace_bytes: int = 0
    cache_mode: str = WARM
    tvm_version: str = ""
    predicted_ratio: float | None = None  # What the cost model expected, before the measurement.

    @property
    def busy(self) -> bool:
        """Tells whether other work kept disturbing it, so that its ratio may be far off."""
        return self.detail == BUSY

    @property
    def time_ms(self) -> float | None:
        return median(self.samples_ms) if self.samples_ms else None

    @property
    def anchor_ms(self) -> float | None:
        return median(self.anchor_samples_ms) if self.anchor_samples_ms else None

    @property
    def ratio(self) -> float | None:
        """Returns its time over the anchor's, which holds still while the machine's speed drifts.

        An imported trial has no anchor, and is set against one millisecond.
        """
        if not self.anchor_samples_ms:
            return self.time_ms
        return anchored_ratio(self.samples_ms, self.anchor_samples_ms)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"schedule": self.schedule.as_dict()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        typed: dict[str, Any] = {
            name: tuple(values[name]) for name in ("samples_ms", "anchor_samples_ms")
        }
        typed |= {
            "schedule": Schedule.of(**values["schedule"]),
            "outcome": Outcome(values["outcome"]),
        }
        return cls(**{**values, **typed})


@dataclass(frozen=True)
class LibraryForm:
    """Describes one way of asking the vendor library for a kernel, and how it did."""

    library: str  # Its name and version.
    precision: str = FP32
    is_default_precision: bool = True
    layout: str = PLAIN_LAYOUT
    fused: bool = False
    ms: float | None = None
    failure: str = ""

    def __str__(self) -> str:
        fused = ", fused" if self.fused else ""
        return f"{self.library}, {self.layout}{fused}"


@dataclass(frozen=True)
class Verdict:
    """Holds the side-by-side times of a kernel's finalists, its default and the vendor library."""

    winner: Schedule
    tuned_ms: float
    default_ms: float | None  # None if the default failed its check.
    library: str  # Its name and version, or why it was not timed.
    library_ms: float | None  # The time of its fastest form in the winner's precision.
    stages_ms: Mapping[str, float] = field(default_factory=dict)
    samples_ms: Mapping[str, list[float]] = field(default_factory=dict)
    portable: Schedule | None = None  # The best that NNFusion can take.
    portable_ms: float | None = None
    # An older verdict has none. Its `library_ms` is of the plain layout and the default precision.
    library_forms: tuple[LibraryForm, ...] = ()
    cache_mode: str = ""  # The mode in which the winner was picked, or empty if it is not known.
    tvm_version: str = ""
    busy: bool = False  # Other work disturbed it, so it proves nothing and is timed again.
    stop_reason: StopReason | None = None  # Why the search before it ended, if that is known.
    created: float | None = field(default=None, compare=False)  # The DB sets it.
    # Beside a portable one, this is the best of the others. Its text has a launch bound.
    bounded: Schedule | None = None
    bounded_ms: float | None = None

    @property
    def library_default_ms(self) -> float | None:
        """Returns the library's best time in the precision that it uses unless told otherwise."""
        return self._fastest_ms(form for form in self.library_forms if form.is_default_precision)

    @property
    def replaced_ms(self) -> float | None:
        """Returns the time of the call that a float32 kernel on plain tensors replaces."""
        plain = [form for form in self.library_forms if form.layout == PLAIN_LAYOUT]
        return self._fastest_ms(f for f in plain if f.is_default_precision or f.precision == FP32)

    @property
    def gaps(self) -> list[str]:
        """Says what is missing from the comparison with the library."""
        if self.library_ms is None:
            return [] if self.library == NO_LIBRARY_KERNEL else [f"the library was {self.library}"]
        return [f"{f} was not timed: {f.failure}" for f in self.library_forms if f.failure]

    def _fastest_ms(self, forms: Iterable[LibraryForm]) -> float | None:
        if not self.library_forms:
            return self.library_ms
        return min((form.ms for form in forms if form.ms), default=None)

    def as_dict(self) -> dict[str, Any]:
        schedules = {name: getattr(self, name) for name in _VERDICT_SCHEDULES}
        return asdict(self) | {name: s and s.as_dict() for name, s in schedules.items()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        schedules = {
            name: values.get(name) and Schedule.of(**values[name]) for name in _VERDICT_SCHEDULES
        }
        forms = tuple(LibraryForm(**form) for form in values.get("library_forms", ()))
        return cls(**{**values, **schedules, "library_forms": forms})


def paired_ratio(samples: Sequence[float], others: Sequence[float]) -> float:
    return median(mine / theirs for mine, theirs in zip(samples, others, strict=True))


def anchored_ratio(samples: Sequence[float], anchor_samples: Sequence[float]) -> float:
    """Returns a trial's time over its anchor's, which no single slow sample can lower."""
    if len(samples) <= FEW_PAIRS:
        # A disturbance only ever adds time, so the best samples are the truest.
        return min(samples) / min(anchor_samples)
    return paired_ratio(samples, anchor_samples)
