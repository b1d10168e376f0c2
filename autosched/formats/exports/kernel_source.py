"""Describes what an export reads of a stage that is written as CUDA text."""

import hashlib
import re
from collections.abc import Sequence
from typing import Protocol, cast

from autosched.spaces.program import Program
from autosched.workloads.base import Workload
from autosched.workloads.tensor import DType

_LONGEST_STEM = 60


class KernelSource(Protocol):
    sizes: tuple[int, ...]  # The elements of each parameter.
    dtype: DType
    types: tuple[DType, ...]  # The type of each parameter.
    dynamic_shared_bytes: int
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


def identifier(workload: Workload) -> str:
    """Returns a name for its function or its file, which no other workload has."""
    words = dict.fromkeys([workload.op, *re.findall(r"[a-z0-9]+", workload.label.lower())])
    stem = "_".join(words)[:_LONGEST_STEM]
    digest = hashlib.sha256(workload.line.encode()).hexdigest()
    return f"{stem}_{digest[:8]}"
