"""Wraps one tuned kernel as a Python function."""

import operator
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from autosched.backends.cpu.executable import CpuExecutable, aligned_copy, aligned_empty
from autosched.backends.cpu.threads import use_threads
from autosched.errors import InputError
from autosched.measure.builder import Binary
from autosched.spaces.program import OUTPUT
from autosched.spaces.space import Space
from autosched.workloads.antares.translation import Translation
from autosched.workloads.tensor import checked_array


class Kernel:
    """Runs a kernel on NCHW arrays. `source` is `tuned`, `borrowed`, `default` or `stale`."""

    def __init__(
        self, space: Space, binary: Binary, source: str, constants: Mapping[str, np.ndarray]
    ) -> None:
        self.source = source
        self._workload = space.workload
        self._threads = space.machine.threads
        self._inputs = self._workload.inputs
        self._output_shape = self._workload.output_shape
        self._program = program = binary.program
        self._executable = CpuExecutable(binary)
        self._executable.bind({name: aligned_empty(t) for name, t in program.workspace.items()})
        for name, tensor in constants.items():
            self._executable.bind({name: aligned_copy(program.packings[name].pack(tensor))})
        self._workspace_lock = threading.Lock()
        self._bound: tuple[np.ndarray, ...] = ()

    def __call__(self, *inputs: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Returns the result, in `out` if that is given.

        Calls that repeat the same inputs and `out` are the cheapest.
        """
        use_threads(self._threads)
        with self._workspace_lock:
            given = (*inputs, out)
            if len(given) == len(self._bound) and all(map(operator.is_, given, self._bound)):
                self._executable.run()
                assert out is not None
                return out
            output = self._bind(inputs, out)
            self._executable.run()
        return self._program.output.unpack(output, self._output_shape) if out is None else out

    def _bind(self, inputs: tuple[np.ndarray, ...], out: np.ndarray | None) -> np.ndarray:
        if len(inputs) != len(self._inputs):
            raise InputError(f"{self._workload.name} takes {' and '.join(self._inputs)}")
        self._bound = ()
        buffers = {}
        for (name, wanted), tensor in zip(self._inputs.items(), inputs, strict=True):
            buffers[name] = self._program.packings[name].pack(checked_array(name, tensor, wanted))
        if out is not None:
            needs_no_copy = checked_array("out", out, self._workload.output) is out
            in_place = needs_no_copy and self._program.output.block == 1
            if not in_place or any(np.may_share_memory(out, tensor) for tensor in inputs):
                raise InputError(
                    "out must be a writable C-contiguous array, apart from the inputs, "
                    "for a kernel with NCHW output"
                )
            if all(map(np.may_share_memory, inputs, buffers.values())):
                self._bound = (*inputs, out)
        buffers[OUTPUT] = aligned_empty(self._workload.output) if out is None else out.reshape(-1)
        self._executable.bind(buffers)
        return buffers[OUTPUT]


class AntaresKernel:
    """Runs an Antares expression. It copies and packs every input on each call."""

    def __init__(self, translation: Translation, space: Space, binary: Binary, source: str) -> None:
        self.source = source
        self._translation = translation
        self._threads = space.machine.threads
        self._binary = binary

    def __call__(self, *inputs: np.ndarray, out: np.ndarray | None = None) -> Any:
        """Takes the inputs in the order of `input_dict`, and returns the output or all of them."""
        translation, program = self._translation, self._binary.program
        workload = translation.workload
        if len(inputs) != len(translation.inputs) or out is not None:
            raise InputError(f"{workload.name} takes just {', '.join(translation.inputs)}")
        wanted = zip(translation.inputs.items(), inputs, strict=True)
        arrays = {name: checked_array(name, array, tensor) for (name, tensor), array in wanted}
        written = {OUTPUT: workload.output, **program.workspace}
        buffers = {name: aligned_empty(tensor) for name, tensor in written.items()}
        for name, tensor in workload.operands.items():
            array = arrays[translation.operands[name]].reshape(tensor.shape)
            buffers[name] = aligned_copy(program.packings[name].pack(array))
        executable = CpuExecutable(self._binary)
        executable.bind(buffers)
        use_threads(self._threads)
        executable.run()
        held = dict(zip(translation.results, (OUTPUT, *workload.further_outputs), strict=True))
        first, *further = (
            buffers[held[n]].reshape(t.shape) for n, t in translation.outputs.items()
        )
        return (first, *further) if further else first
