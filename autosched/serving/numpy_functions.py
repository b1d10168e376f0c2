"""Stands in for the operators that TVM runs in Python, and registers along with its compiler."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from autosched.serving.arrays import as_tensor
from autosched.serving.tvm_runtime import tvm_ffi


def _nonzero(tensor: Any) -> Any:
    return as_tensor(np.array(np.atleast_1d(np.from_dlpack(tensor)).nonzero(), np.int64))


def _unique(
    tensor: Any, is_sorted: int, index: int, inverse: int, counts: int, axis: int | None = None
) -> Any:
    values, firsts, places, repeats = np.unique(
        np.from_dlpack(tensor),
        return_index=True,
        return_inverse=True,
        return_counts=True,
        axis=axis,
    )
    if not is_sorted:
        order = np.argsort(firsts)
        values, firsts, repeats = values.take(order, axis), firsts[order], repeats[order]
        places = np.argsort(order)[places]
    optional = ((index, firsts), (inverse, places.ravel()), (counts, repeats))
    others = [as_tensor(array) for is_wanted, array in optional if is_wanted]
    return (as_tensor(values), *others) if others else as_tensor(values)


def _shape_to_tensor(shape: Any) -> Any:
    return as_tensor(np.array(shape, np.int64))


# Each with the ONNX operators that need it.
NUMPY_FUNCTIONS = {
    "relax.run.nonzero": (_nonzero, "NonZero or Compress"),
    "relax.run.unique": (_unique, "Unique"),
    "relax.run.shape_to_tensor": (_shape_to_tensor, "Shape"),
}
_registering = threading.Lock()


@contextmanager
def numpy_functions(names: Iterable[str]) -> Iterator[None]:
    """Registers those that TVM lacks, for a moment only, or importing `tvm` would fail later."""
    with _registering, ExitStack() as registered:
        for name in NUMPY_FUNCTIONS.keys() & set(names):
            if tvm_ffi.get_global_func(name, allow_missing=True) is None:
                tvm_ffi.register_global_func(name, NUMPY_FUNCTIONS[name][0])
                registered.callback(tvm_ffi.remove_global_func, name)
        yield
