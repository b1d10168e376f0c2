"""Defines what compiling a whole model needs of a back end. Building needs no such device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from autosched.devices.cpu import Cpu
from autosched.devices.limits import Limits
from autosched.devices.machine import Machine
from autosched.measure.timing import Timer
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space
from autosched.workloads.base import Workload

Scheduled = tuple[Space, Schedule]


class ModelBuilder(ABC):
    runs_serial_functions: ClassVar[bool]  # Some ONNX operators have only such a function.
    reductions_keep_nans: ClassVar[bool]  # A GPU's threads share only reductions that TVM knows.

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    @property
    @abstractmethod
    def host(self) -> Cpu:
        """Returns the CPU that the library is linked for."""

    @property
    @abstractmethod
    def environment(self) -> dict[str, str]:
        """Returns the variables that a process should set before it loads the library."""

    @property
    @abstractmethod
    def how_to_run(self) -> str:
        """Returns the words that follow "in plain TVM"."""

    @abstractmethod
    def expect_toolchain(self) -> None:
        """Raises an error that names the fix, if this machine cannot build for the device."""

    @abstractmethod
    def schedule_generically(self, function: Any) -> Any:
        """Returns a PrimFunc that no template serves, scheduled by rule."""

    def ranged_program(
        self, workload: Workload, choose: Callable[[Workload], Scheduled]
    ) -> Program:
        """Returns one program for all of a workload's sizes, from the schedules of its stand-ins.

        Its one stage takes the value of each dimension first. Only some back ends serve ranges.
        """
        raise NotImplementedError

    @abstractmethod
    def generic_cycles(self, function: Any) -> float:
        """Returns an optimistic estimate for a function that was scheduled by rule."""

    @abstractmethod
    def build(self, module: Any) -> Any:
        """Returns the Relax executable of a module whose every function is scheduled."""

    @abstractmethod
    def finish_machine_code(self, executable: Any) -> None:
        """Generates any machine code that TVM would put off until the first call."""

    @abstractmethod
    def export_library(
        self, executable: Any, path: str, *, linker: str, workspace: str
    ) -> None: ...

    def caveats(self) -> Iterator[str]:
        """Yields what may keep the library from running."""
        yield from ()


class ModelRuntime(ABC):
    """Runs built models on a device of this machine."""

    device: Any  # TVM's handle.
    reference_threads: int  # ONNX Runtime takes these to check the outputs on the CPU.
    reference_name: str

    @abstractmethod
    def limits(self) -> Limits: ...

    @abstractmethod
    def caches_weights(self, size_bytes: float) -> bool:
        """Tells whether so many bytes of weights stay in the last cache from run to run."""

    @abstractmethod
    def fusion_timers(
        self, workload: Workload, choose: Callable[[Workload], Scheduled]
    ) -> Mapping[str, Timer] | None:
        """Returns timers of a kernel `fused` and `apart`, or None where fusing always pays."""
