"""Defines what the rest of autosched asks of a kind of device."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from autosched.backends.checks import Checks
from autosched.backends.models import ModelBuilder, ModelRuntime
from autosched.devices.machine import Device, Machine
from autosched.devices.precision import Products
from autosched.devices.target import Target
from autosched.measure.builder import Builder
from autosched.measure.local import LocalRunner
from autosched.measure.pool import LoneDevice, Pool
from autosched.spaces.constraint import Constraint
from autosched.spaces.program import Program
from autosched.spaces.space import Space


class CodeListing(NamedTuple):
    """Holds a stage's code as a person reads it, with any launch sizes."""

    language: str
    source: str
    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] | None = None


class RemoteBuilder(Protocol):
    """Builds candidates on one machine of a cluster, for another to run."""

    def is_available(self) -> bool: ...

    def sources(self, program: Program) -> Mapping[str, str]:
        """Returns the text of each stage, by the name that `LocalRunner.adopt` takes."""

    def build(self, source: str, arch: str) -> bytes: ...


class Backend(ABC):
    """Serves one kind of device.

    Its methods import TVM and vendor libraries when they are called, and not before.
    """

    kind: ClassVar[str]  # The kind of its devices, which is also its word for `--target`.
    device_noun: ClassVar[str]
    tvm_kind: ClassVar[str]
    is_numbered: ClassVar[bool]  # Whether a machine can have several, as in `cuda:1`.
    templates: Sequence[type[Space]]
    export_constraint: Constraint | None = None
    serves_ranges: ClassVar[bool] = False  # Whether its kernels take sizes that a run gives them.
    imports_products: ClassVar[bool] = False  # Whether TVM's logs of them fit its templates.
    # Whether a listed product still takes and gives float32 under `--precision`, as it does
    # where the library that it is compared with has nothing narrower.
    lists_keep_float32: ClassVar[bool] = True
    profile_note: ClassVar[str] = ""  # What a reader of `autosched profile` has to allow for.
    remote_builder: RemoteBuilder | None = None
    # A borrowed schedule has won somewhere, so the estimate must favour the default by this factor.
    borrowing_margin: ClassVar[float]
    finals_set_up_s: ClassVar[float]  # The usual time to get one kernel's finals ready.
    # Whether its vendor library may be installed later, so that finals without it are held again.
    library_is_optional: ClassVar[bool]

    # Schedules.

    @abstractmethod
    def features(self, space: Space, points: np.ndarray) -> dict[str, Any]:
        """Returns its feature columns by name, with `cycles` in the place of `estimated_gain`."""

    @abstractmethod
    def listing(self, code: Any) -> CodeListing: ...

    @abstractmethod
    def layout_rule(self, device: Any) -> str:
        """Returns what blocked layouts need, for a message."""

    @abstractmethod
    def other_tvm(self, recorded: str | None) -> str | None:
        """Returns a record's version of TVM, if it built the trial and is not the installed one."""

    def is_faster_in(self, device: Any, products: Products) -> bool:
        """Tells whether its templates multiply in this format, and faster than in float32."""
        return False

    @abstractmethod
    def precision_rule(self, device: Any) -> str:
        """Returns what kernels in less than float32 need, for a message."""

    # Finding a machine.

    @abstractmethod
    def check_threads(self, threads: int | None) -> None:
        """Refuses a value of `--threads` that no such device can take."""

    @abstractmethod
    def detect(self, ordinal: int | None) -> Device | None: ...

    @abstractmethod
    def local_target(self, ordinal: int | None = None, threads: int | None = None) -> Target: ...

    @abstractmethod
    def free_targets(self) -> list[str]:
        """Returns the `--target` of each such device here that no other work is using."""

    @abstractmethod
    def named_target(
        self, device: Any, ordinal: int | None, threads: int | None, tuned: Sequence[Machine]
    ) -> Target:
        """Returns the target for a device that may be elsewhere. `tuned` is what the DB holds."""

    @abstractmethod
    def machine_for_tvm(
        self, target: Any, threads: int | None, tuned: Sequence[Machine]
    ) -> Machine:
        """Returns the machine that a TVM target of `tvm_kind` means. None names only the kind."""

    def lacking_instructions(self, target: Any, machine: Machine) -> str | None:
        """Says why a TVM target cannot build the machine's low-precision kernels, if it cannot."""
        return None

    # Building, which needs no such device.

    @abstractmethod
    def open_builder(self, machine: Machine) -> AbstractContextManager[Builder]: ...

    @abstractmethod
    def model_builder(self, machine: Machine) -> ModelBuilder: ...

    # Loading and running, on a device of this machine.

    @abstractmethod
    def lock_name(self, target: Target) -> str:
        """Returns the name under which processes take turns on the device."""

    @abstractmethod
    def open_runner(
        self, target: Target, cold_bytes: int = 0
    ) -> AbstractContextManager[LocalRunner]:
        """Opens one device. `cold_bytes` of other weights pass between two timed runs."""

    @contextmanager
    def open_pool(self, target: Target, cold_bytes: int, deadline: float) -> Iterator[Pool]:
        """Opens every device that a tune may measure on until the monotonic `deadline`."""
        with self.open_runner(target, cold_bytes) as runner:
            runner.budget_ends = deadline
            yield LoneDevice(runner)

    @abstractmethod
    def model_runtime(self, target: Target) -> ModelRuntime:
        """Opens the device for TVM, or raises an error that says why TVM cannot use it."""

    @abstractmethod
    def checks(self, ordinal: int | None, *, required: bool) -> Checks:
        """Returns its checks for `doctor`. A missing device fails only if it is required."""
