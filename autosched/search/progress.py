"""Holds what a run tells its display."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """Describes where a run stands, after a trial or at the end of a kernel."""

    kernel: str
    kernel_trials: int
    finished: str | None  # Why this kernel ended, if it just did.
    kernels_done: int
    kernels: int
    trials_done: int
    trials_left: int  # An estimate, when kernels may stop early.
