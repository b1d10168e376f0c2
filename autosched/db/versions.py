"""Tells a record of the installed TVM from one of another version."""

from functools import cache
from importlib.metadata import version


@cache
def installed_tvm() -> str:
    return version("apache-tvm")


def other_tvm(recorded: str | None, *, on_gpu: bool) -> str | None:
    """Returns the version if it is not the installed one. TVM does not build a GPU's trials."""
    return recorded if recorded and not on_gpu and recorded != installed_tvm() else None
