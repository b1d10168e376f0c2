"""Describes what an export reads of a stage that is written as CUDA text."""

from collections.abc import Sequence
from typing import Protocol, cast

from autosched.spaces.program import Program
from autosched.workloads.tensor import DType


class KernelSource(Protocol):
    sizes: tuple[int, ...]  # The elements of each parameter.
    dtype: DType
    shared: tuple[tuple[str, int], ...]  # The name and the elements of each shared array.
    statements: str
    body: str
    parameters: list[str]
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    threads: int
    barriers: int
    portable: bool  # Whether it was timed without a launch bound.

    def source(self, name: str, order: Sequence[str] = ()) -> str: ...


def sources_of(program: Program) -> list[KernelSource]:
    """Returns the kernel of each stage of a GPU's program."""
    return [cast(KernelSource, stage.code) for stage in program.stages]
