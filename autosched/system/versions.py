"""The version of TVM, found without loading it."""

from functools import cache
from importlib.metadata import version


@cache
def installed_tvm() -> str:
    return version("apache-tvm")
