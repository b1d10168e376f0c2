"""Describes what an export wrote, and what it left out."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ExportedKernel:
    workload: str
    name: str
    count: int
    forms: list[str]  # The forms that were written. With none, it was left out.
    standing: str
    origin: str | None  # Where its time comes from.
    time_ms: float | None
    library_ms: float | None
    covered: int  # How many of its `count` layers will run an exported kernel.


@dataclass(frozen=True)
class ExportReport:
    device: str
    kernels: list[ExportedKernel]
    entries: int
    flags: str = ""  # NNFusion must be run with these.
    commands: list[str] = field(default_factory=list)  # They compile a model with the export.
    notes: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)  # What would export more.
