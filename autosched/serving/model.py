"""Carries out `autosched.load_model`."""

import logging
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from autosched.devices.host import allowed_cores
from autosched.errors import AutoschedError, InputError
from autosched.serving.lanes import Lanes, own_threads, pool_threads
from autosched.serving.library import HOST, Library, load_library
from autosched.serving.signature import Signature
from autosched.serving.virtual_machine import DeviceVirtualMachine, VirtualMachine

# The library's own checks, such as of an index, put their message inside one of TVM's.
_REFUSAL = re.compile(r"Check failed: .*? : (.*?)\.? match_cast error")

_log = logging.getLogger(__name__)


def load_model(path: str | os.PathLike[str]) -> "Model":
    """Loads a library that `autosched compile` wrote. The result is called with arrays by name."""
    return Model(Path(path), load_library(Path(path)))


class Model:
    """Runs a compiled model. Any number of threads may call it at once."""

    def __init__(self, path: Path, library: Library) -> None:
        self.signature: Signature = library.record.signature
        self._path = path
        self._library = library
        self._cores = allowed_cores()
        self.threads = min(library.record.threads, self._cores.usable)
        if self.threads < library.record.threads:
            _log.warning(
                "%s was built for %d threads, and this process may use only %d; "
                "it would run faster if compiled with --threads %d",
                path,
                library.record.threads,
                self.threads,
                self.threads,
            )
        self._idle = [self._new_machine()]

    def __call__(
        self, inputs: Mapping[str, Any] | None = None, /, **named: Any
    ) -> dict[str, np.ndarray]:
        """Returns each output by its name. The arrays are the caller's to keep and to change."""
        if inputs is not None:
            named = self._merged(inputs, named)
        return self._lanes().run(partial(self._run, self.signature.checked(named)))

    def __repr__(self) -> str:
        record = self._library.record
        instructions = " ".join([record.instruction_set, *record.features])
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        return (
            f"{self._path}, for {record.device_name} ({instructions}, {threads})\n{self.signature}"
        )

    def _merged(self, inputs: Any, named: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            example = ", ".join(f"{port.name!r}: ..." for port in self.signature.inputs)
            raise InputError(f"pass the inputs by name, as keywords or as {{{example}}}")
        if twice := named.keys() & inputs.keys():
            raise InputError(f"the input {min(twice)!r} is given twice; pass it once")
        return {**inputs, **named}

    def _lanes(self) -> Lanes:
        if self._library.device is not HOST:
            return own_threads(1)  # Each virtual machine would put its own weights on the device.
        if self._library.record.threads == 1:
            return own_threads(self._cores.usable)
        return pool_threads(self.threads, self._cores)

    def _run(self, arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
        try:
            machine = self._idle.pop()
        except IndexError:
            machine = self._new_machine()
        try:
            return machine.run(arrays)
        except (RuntimeError, ValueError) as error:
            cause = " ".join(str(error).split())
            if refusal := _REFUSAL.search(cause):
                raise InputError(f"{self._path} refused these inputs: {refusal[1]}") from None
            raise AutoschedError(f"{self._path} failed: {cause}") from error
        finally:
            self._idle.append(machine)

    def _new_machine(self) -> VirtualMachine:
        kind = VirtualMachine if self._library.device is HOST else DeviceVirtualMachine
        try:
            return kind(self._library)
        except RuntimeError as error:
            raise AutoschedError(f"TVM cannot start {self._path}: {error}") from None
