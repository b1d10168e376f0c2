"""Defines what compiling a whole model needs of a back end. Building needs no such device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import Any, ClassVar, NamedTuple

import numpy as np

from autosched.devices.cpu import Cpu
from autosched.devices.limits import Limits
from autosched.devices.machine import Machine
from autosched.measure.timing import Timer
from autosched.spaces.program import Program, StageCode
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space
from autosched.workloads.base import Workload
from autosched.workloads.tensor import Tensor

Scheduled = tuple[Space, Schedule]


class ModelBuilder(ABC):
    runs_serial_functions: ClassVar[bool]  # Some ONNX operators have only such a function.
    reductions_keep_nans: ClassVar[bool]  # A GPU's threads share only reductions that TVM knows.
    has_graphs: ClassVar[bool] = False  # Whether a model's launches can be recorded and replayed.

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

    def copying_stage(self, tensor: Tensor) -> StageCode:
        """Returns a stage that copies a flat tensor. Only a back end with graphs needs one."""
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


class Stopwatch:
    """Times one kernel of a model at a time, by the host's clock."""

    def start(self) -> None:
        self._started = perf_counter()

    def stop(self) -> float:
        """Returns the milliseconds since `start`."""
        return (perf_counter() - self._started) * 1e3

    def seeing_each_kernel(self) -> AbstractContextManager[None]:
        """Opens a context whose new virtual machines call each kernel in every run."""
        return nullcontext()


class Opponent(NamedTuple):
    """Runs a model in another library, on the same device."""

    name: str
    run: Callable[[], None]  # It returns when the device has finished.
    outputs: list[np.ndarray]


class ModelRuntime(ABC):
    """Runs built models on a device of this machine."""

    device: Any  # TVM's handle.
    reference_threads: int  # ONNX Runtime takes these to check the outputs on the CPU.
    reference_name: str

    def stopwatch(self) -> Stopwatch:
        return Stopwatch()

    def opponent(
        self, model: Callable[[], Any], inputs: Mapping[str, np.ndarray]
    ) -> Opponent | None:
        """Returns what a user would run instead, or None if that is the reference.

        `model` gives the simplified ONNX model. An error says why there is no opponent.
        """
        return None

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
