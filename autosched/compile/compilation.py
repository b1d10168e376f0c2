"""Holds what a compile finds out. These values pass from the compiler to the reports."""

from dataclasses import dataclass, field
from typing import Any

from autosched.devices.limits import Limits
from autosched.serving.signature import Signature


@dataclass(frozen=True)
class KernelCoverage:
    """Describes one distinct kernel of a compiled model. Its share and time cover all its calls."""

    workload: str
    name: str
    count: int
    source: str
    tunable: bool
    share: float | None  # Measured if `time_ms` is there, and predicted if not.
    time_ms: float | None
    record: str | None = None  # The workload whose record it uses, if not its own.
    schedule: dict[str, Any] | None = None
    other_tvm: str | None = None  # The version that timed its record, if not the installed one.
    busy: bool = False  # Whether its record won on a busy machine.
    precision: str = "float32"  # That of its products, or for other kernels of its tensors.
    is_product: bool = False
    is_smaller_stand_in: bool = False  # A larger one has the same calls, and their time.

    @property
    def is_generic(self) -> bool:
        """Tells whether no template serves it, so that tuning cannot help."""
        return self.schedule is None


@dataclass(frozen=True)
class Accuracy:
    """Compares a low-precision model with a reference. An error is a norm over the reference's."""

    reference: str
    error: float
    library_error: float | None  # The vendor library's on the same file, if it is finite.
    faithful_error: float  # The library's in float, with rounding just where the precision has it.
    # These are shares of real samples whose largest score is at the reference's class.
    top1_agreement: float | None
    library_top1_agreement: float | None


@dataclass(frozen=True)
class Check:
    """Says what the guard compared with the reference, and what it could not."""

    samples: int = 0
    inputs: str | None = None  # `random` or `real`.
    values: int = 0  # The finite values that matched.
    used_float64: bool = False  # Whether a sum was nearer to float64 than the reference's was.
    not_checked: list[str] = field(default_factory=list)
    accuracy: Accuracy | None = None
    reference: str | None = None  # The library that ran the model beside ours.


@dataclass(frozen=True)
class ModelTimes:
    compiled_ms: float  # Whichever of the next two was kept.
    tuned_ms: float
    default_ms: float
    kernels_ms: float  # The kept model's kernels, without what lies between them.
    library: str
    library_ms: float
    relative_error: float
    library_relative_error: float | None = None  # It has none if it is the check's reference.


@dataclass(frozen=True)
class Bundle:
    folder: str
    build_command: str  # It builds the example, in that folder.


@dataclass(frozen=True)
class Compilation:
    kernels: list[KernelCoverage]
    device: str
    threads: int
    kept: str  # `tuned`, or `default` if the default schedules measured faster.
    dropped_fusions: list[str]
    environment: dict[str, str]  # The variables to set before the library is loaded.
    how_to_run: str
    times: ModelTimes | None = None
    check: Check = field(default_factory=Check)
    busy: bool = False  # Whether other work disturbed `times`.
    precision: str = "float32"  # `int8` for a quantized model, and else that of its products.
    # These are known once the library is written.
    library: str = ""
    signature: Signature | None = None
    bundle: Bundle | None = None
    uncompared: str | None = None  # Why `times.library` did not run on the model's own device.
    is_graphed: bool = False  # Whether a call replays a graph of its launches.
    graph_obstacle: str | None = None  # Why it does not, on a device that has graphs.

    @property
    def products(self) -> list[KernelCoverage]:
        """Returns one entry for each product, however many stand-ins it has."""
        return [k for k in self.kernels if k.is_product and not k.is_smaller_stand_in]

    @property
    def float_fallbacks(self) -> list[KernelCoverage]:
        """Returns the products of a low-precision model that run in float32 all the same."""
        in_float = [k for k in self.products if k.precision == "float32"]
        return [] if self.precision == "float32" else in_float

    @property
    def checked(self) -> bool:
        return self.check.values > 0

    @property
    def generic_ms(self) -> float | None:
        """Returns the time in kernels that no template serves, if the model was timed."""
        if not self.times:
            return None
        return sum(kernel.time_ms or 0.0 for kernel in self.kernels if kernel.is_generic)

    @property
    def generic_share(self) -> float | None:
        if not self.times:
            return None
        return sum(kernel.share or 0.0 for kernel in self.kernels if kernel.is_generic)


@dataclass(frozen=True)
class ProfiledKernel:
    """Describes one kernel of a profiled model. Its times are for one call."""

    workload: str
    name: str
    count: int
    source: str
    schedule: dict[str, Any] | None
    model_ms: float
    tuned_ms: float | None
    limit_ms: float | None
    bound: str | None


@dataclass(frozen=True)
class ModelProfile:
    kernels: list[ProfiledKernel]
    device: str
    threads: int
    model_ms: float
    kernels_ms: float
    limits: Limits
