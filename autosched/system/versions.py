"""Finds the version of TVM without loading it."""

from functools import cache
from importlib.metadata import version


@cache
def installed_tvm() -> str:
    return version("apache-tvm")
