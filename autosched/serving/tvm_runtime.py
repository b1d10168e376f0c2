"""Loads TVM's runtime libraries without the `tvm` package, which would bring the compiler."""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from autosched.errors import AutoschedError

RUNTIME = "libtvm_runtime.so"
EXTRA_RUNTIME = "libtvm_runtime_extra.so"  # It holds the sorting functions.


class _NoTorch:
    """Refuses PyTorch to the thread that made it, as a finder of modules."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, *_: Any) -> None:
        if name == "torch" and threading.get_ident() == self._thread:
            raise ModuleNotFoundError(name, name=name)


@contextmanager
def _without_torch() -> Iterator[None]:
    finder: Any = _NoTorch()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


# It would import any PyTorch that is installed, which takes seconds and hundreds of megabytes.
with _without_torch():
    import tvm_ffi


def package_folder(name: str) -> Path:
    spec = find_spec(name)
    if spec is None or spec.origin is None:
        raise AutoschedError(f"the package {name} is missing; run pip install apache-tvm")
    return Path(spec.origin).parent


@cache
def load_runtime(name: str) -> None:
    try:
        ctypes.CDLL(str(package_folder("tvm") / "lib" / name), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise AutoschedError(f"cannot load TVM's {name}: {error}") from None


@cache
def runtime_function(name: str) -> Any:
    load_runtime(RUNTIME)
    return tvm_ffi.get_global_func(name)


@cache
def quick_function(name: str) -> Any:
    """Returns a function that keeps the GIL, which a busy thread would hold for milliseconds."""
    function = runtime_function(name)
    function.release_gil = False
    return function
