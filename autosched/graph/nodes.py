"""Describes a dataflow block as nodes in order of execution. Sizes are fixed or ranged."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autosched.workloads.base import Workload
from autosched.workloads.formula import Formula, leaves
from autosched.workloads.tensor import DType, Shape
from autosched.workloads.view import row_major

CALLS = "autosched.calls"  # The attribute of a loop's body that says how often it runs.


@dataclass(eq=False)
class Value:
    shape: Shape
    dtype: DType
    constant: np.ndarray | None = None
    variable: Any = None  # The Relax variable, if something outside the graph computes it.
    origin: Any = None  # The Relax variable whose binding it was made for.
    # For a constant that the model holds as bytes, this has the scale of each element.
    scales: np.ndarray | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Axis:
    """Gives a source's index on one axis.

    That is `start`, plus `step` times the output's index on the axis `follows`.
    """

    follows: int | None = None
    start: int = 0
    step: int = 1


@dataclass(frozen=True)
class Read:
    value: Value
    axes: tuple[Axis, ...]

    @classmethod
    def broadcast(cls, value: Value, shape: Shape) -> "Read":
        first = len(shape) - len(value.shape)
        axes = (Axis(first + n) if size > 1 else Axis() for n, size in enumerate(value.shape))
        return cls(value, tuple(axes))

    def is_whole(self, shape: Shape) -> bool:
        """Tells whether each output element reads the element at its own index."""
        return self.value.shape == shape and self == Read.broadcast(self.value, shape)

    def walk(self, rank: int) -> tuple[int, list[int]]:
        """Returns the offset into the row-major source, and a stride for each output axis."""
        offset = 0
        strides = [0] * rank
        for axis, stride in zip(self.axes, row_major(self.value.shape), strict=True):
            offset += axis.start * stride
            if axis.follows is not None:
                strides[axis.follows] += axis.step * stride
        return offset, strides


@dataclass(eq=False)
class Map:
    """Computes each element of its output alone. Maps fuse, and end as elementwise kernels."""

    output: Value
    formula: Formula  # Its leaves are each a `Read`.

    @property
    def inputs(self) -> list[Value]:
        return list(dict.fromkeys(read.value for read in leaves(self.formula)))


@dataclass(eq=False)
class KernelCall:
    output: Value
    workload: Workload
    operands: dict[str, Value]
    runs: int = 1  # How often it runs in one call of the model, which is more inside a loop.

    @property
    def inputs(self) -> list[Value]:
        return list(self.operands.values())


@dataclass(eq=False)
class Reshape:
    """Gives a value another shape. This is free, since buffers are flat."""

    output: Value
    source: Value

    @property
    def inputs(self) -> list[Value]:
        return [self.source]


@dataclass(eq=False)
class Export:
    """Gives a Relax variable its value back, for an output or for an operator that TVM keeps."""

    variable: Any
    values: Value | list[Value]
    output: None = None

    @property
    def inputs(self) -> list[Value]:
        return self.values if isinstance(self.values, list) else [self.values]


@dataclass(eq=False)
class Foreign:
    """Keeps, unchanged, a Relax binding that no template serves."""

    binding: Any
    output: None = None
    inputs: list[Value] = field(default_factory=list)


Node = Map | KernelCall | Reshape | Export | Foreign


def runs_of(function: Any) -> int:
    """Returns how often one call of the model runs a Relax function."""
    return int(function.attrs.get(CALLS, 1))


def use_counts(nodes: list[Node]) -> Counter[Value]:
    return Counter(value for node in nodes for value in node.inputs)


def without_dead_nodes(nodes: list[Node]) -> list[Node]:
    needed: set[Value] = set()
    alive = []
    for node in reversed(nodes):
        if node.output is None or node.output in needed:
            needed.update(node.inputs)
            alive.append(node)
    return alive[::-1]
