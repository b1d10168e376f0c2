"""Runs a library in one of TVM's virtual machines, each of which serves one call at a time."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from autosched.serving.arrays import aligned_copy, as_tensor
from autosched.serving.library import HOST, Library
from autosched.serving.numpy_functions import numpy_functions
from autosched.serving.tvm_runtime import quick_function, runtime_function, tvm_ffi

_POOLED = 2  # TVM's number for the allocator that keeps its blocks.
_MOST_VIEWS = 2  # A decoder holds one result while it asks for the next.
_MOST_SIZE_CHANGES = 32


class VirtualMachine:
    def __init__(self, library: Library) -> None:
        self._record = library.record
        self._module = library.executable["vm_load_executable"]()
        # The host comes last, and computes shapes for any other device.
        devices = dict.fromkeys([library.device, HOST])
        with numpy_functions(self._record.functions):
            self._module["vm_initialization"](*(n for d in devices for n in (d.code, 0, _POOLED)))
        self._main = self._module["main"]
        self._names = [port.name for port in self._record.signature.outputs]
        self._views: dict[str, list[weakref.ref]] = {name: [] for name in self._names}
        self._last_shapes: list[tuple[int, ...]] = []
        self._size_changes = 0

    def run(self, arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        tensors = [self._input(array) for array in arrays]
        results = _flattened(self._main(*tensors))
        taken = {tensor.data_ptr() for tensor in tensors}
        outputs = {}
        for name, result in zip(self._names, results, strict=True):
            if isinstance(result, tvm_ffi.Tensor):
                outputs[name] = self._output(name, result, taken)
            else:
                outputs[name] = np.array(result)
        if not self._record.is_planned:
            self._limit_pool([array.shape for array in (*arrays, *outputs.values())])
        return outputs

    def _input(self, array: np.ndarray) -> Any:
        return as_tensor(array)

    def _output(self, name: str, tensor: Any, taken: set[int]) -> np.ndarray:
        """Returns an array that nothing else refers to. `taken` has the addresses in use.

        A view holds its whole block, which may be planned for the largest size or for a larger
        tensor. So a caller that keeps many results gets copies, which are of their own size.
        """
        view = np.from_dlpack(tensor)
        address = tensor.data_ptr()
        held = self._views[name] = [ref for ref in self._views[name] if ref() is not None]
        is_shared = address in taken or name in self._record.constant_outputs
        if is_shared or len(held) >= _MOST_VIEWS:
            return aligned_copy(view)
        taken.add(address)
        held.append(weakref.ref(view))
        return view

    def _limit_pool(self, shapes: list[tuple[int, ...]]) -> None:
        """Frees the pool's idle blocks now and then, since it keeps one of every size."""
        self._size_changes += shapes != self._last_shapes
        self._last_shapes = shapes
        if self._size_changes >= _MOST_SIZE_CHANGES:
            self._size_changes = 0
            runtime_function("vm.builtin.memory_manager.clear")()


class DeviceVirtualMachine(VirtualMachine):
    """Copies each input to a GPU, and each output back. It has never run on one."""

    def __init__(self, library: Library) -> None:
        super().__init__(library)
        self._device = library.device

    def _input(self, array: np.ndarray) -> Any:
        return _copied_to(self._device.code, as_tensor(array))

    def _output(self, name: str, tensor: Any, taken: set[int]) -> np.ndarray:
        return np.from_dlpack(_copied_to(HOST.code, tensor))


def _copied_to(device_code: int, tensor: Any) -> Any:
    """Returns a copy on the first device of a kind, once the GPU has finished."""
    return runtime_function("vm.builtin.to_device")(tensor, device_code, 0)


def _flattened(result: Any) -> Iterator[Any]:
    if isinstance(result, tvm_ffi.Array):
        for number in range(quick_function("ffi.ArraySize")(result)):
            yield from _flattened(quick_function("ffi.ArrayGetItem")(result, number))
    elif isinstance(result, tvm_ffi.Shape):
        yield np.array(result, np.int64)
    else:
        yield result
