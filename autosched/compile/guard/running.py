"""Runs a built model in TVM's virtual machine, and times its kernels there."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from statistics import median
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from autosched.backends.models import Stopwatch

# Without this, Ctrl-C inside the profiler's callback leaves TVM as a bare RuntimeError.
tvm_ffi.register_error(KeyboardInterrupt)


def as_arrays(results: Any) -> list[np.ndarray]:
    """Returns what the virtual machine gave as one array for each output."""
    if isinstance(results, tvm.runtime.Tensor):
        return [results.numpy()]
    if isinstance(results, tvm.runtime.ShapeTuple):
        return [np.array(results, np.int64)]
    if isinstance(results, Iterable):
        return [array for result in results for array in as_arrays(result)]
    return [np.array(results)]


class Running:
    """Holds a built model in TVM's virtual machine, with its inputs."""

    def __init__(
        self, executable: Any, inputs: Mapping[str, np.ndarray], device: Any = None
    ) -> None:
        self._executable = executable
        self._device = device or tvm.cpu()
        self._inputs = self._tensors(inputs)
        self._main = relax.VirtualMachine(executable, self._device)["main"]

    def run(self) -> Any:
        results = self._main(*self._inputs)
        self._device.sync()
        return results

    def outputs_for(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return as_arrays(self._main(*self._tensors(inputs)))

    def profiler(self, functions: Iterable[str], stopwatch: Stopwatch) -> "Profiler":
        with stopwatch.seeing_each_kernel():
            vm = relax.VirtualMachine(self._executable, self._device)
        return Profiler(vm, self._inputs, functions, stopwatch)

    def _tensors(self, inputs: Mapping[str, np.ndarray]) -> list[Any]:
        return [tvm.runtime.tensor(array, self._device) for array in inputs.values()]


class Profiler:
    """Times each function where it runs in the model, with the caches as it finds them there."""

    def __init__(
        self, vm: Any, inputs: list[Any], functions: Iterable[str], stopwatch: Stopwatch
    ) -> None:
        self._stopwatch = stopwatch
        self._run: Callable[[], object] = lambda: vm["main"](*inputs)
        self._functions = set(functions)
        self._rounds: list[defaultdict[str, float]] = []
        vm.set_instrument(self._around_call)

    def time(self, _: float) -> np.ndarray:
        """Times one run as a `Timer` does, but counts the kernels and nothing between them."""
        self._rounds.append(defaultdict(float))
        self._run()
        return np.array([sum(self._rounds[-1].values())])

    def function_ms(self, total_ms: float) -> dict[str, float]:
        """Returns each function's median share of `total_ms`."""
        medians = {name: median(times[name] for times in self._rounds) for name in self._rounds[0]}
        return {name: ms * total_ms / sum(medians.values()) for name, ms in medians.items()}

    def _around_call(self, _: Any, name: str, before: bool, *unused: Any) -> int:
        if name in self._functions and before:
            self._stopwatch.start()
        elif name in self._functions:
            self._rounds[-1][name] += self._stopwatch.stop()
        return 0
