"""Tunes TVM kernels in minutes, and says whether they beat the vendor library.

The names in `__all__` are the whole Python interface. Subpackages are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from autosched.errors import AutoschedError, InputError

if TYPE_CHECKING:
    from autosched.commands.compile import compile_model
    from autosched.commands.load_kernel import load_kernel
    from autosched.commands.study import load_study
    from autosched.commands.tune import tune
    from autosched.compile.apply import ApplyTunedKernels
    from autosched.serving.model import load_model

__all__ = [
    "ApplyTunedKernels",
    "AutoschedError",
    "InputError",
    "compile_model",
    "load_kernel",
    "load_model",
    "load_study",
    "tune",
]

# Imported on first use: TVM and LightGBM take seconds to load, and `--help` needs neither.
_HOMES = {
    "ApplyTunedKernels": "autosched.compile.apply",
    "compile_model": "autosched.commands.compile",
    "tune": "autosched.commands.tune",
    "load_kernel": "autosched.commands.load_kernel",
    "load_model": "autosched.serving.model",
    "load_study": "autosched.commands.study",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autosched' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
