"""What an export wrote, and what it left out."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ExportedKernel:
    workload: str
    name: str
    count: int
    forms: list[str]  # That were written. Empty means that it was left out.
    standing: str
    origin: str | None  # Of its time.
    time_ms: float | None
    library_ms: float | None
    covered: int  # Of its `count` layers, those that will run an exported kernel.


@dataclass(frozen=True)
class ExportReport:
    device: str
    kernels: list[ExportedKernel]
    entries: int
    flags: str = ""  # For NNFusion.
    commands: list[str] = field(default_factory=list)  # They compile a model with the export.
    notes: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)  # What would export more.
