"""Looks back through a graph's nodes, for the passes that make one kernel of several."""

import math
from collections.abc import Iterator
from itertools import permutations

from autosched.graph.nodes import KernelCall, Map, Node, Read, Value, use_counts
from autosched.workloads.formula import Apply
from autosched.workloads.reduction import Reduction
from autosched.workloads.tensor import FLOAT32


class Patterns:
    """No map or epilogue of its nodes may be fused yet."""

    def __init__(self, nodes: list[Node]) -> None:
        self.makers = {node.output: node for node in nodes}
        self.uses = use_counts(nodes)

    def operands(self, value: Value, function: str) -> list[Value]:
        """Returns what the value is this function of, and nothing if it is not."""
        node = self.makers.get(value)
        if not (isinstance(node, Map) and isinstance(node.formula, Apply)):
            return []
        reads = node.formula.operands
        is_plain = all(
            isinstance(read, Read)
            and read.value.dtype == FLOAT32
            and read == Read.broadcast(read.value, value.shape)
            for read in reads
        )
        return [r.value for r in reads] if is_plain and node.formula.function == function else []

    def either_way(self, value: Value, function: str) -> Iterator[tuple[Value, Value]]:
        """Yields the two operands of a sum or a product, in each order."""
        return permutations(self.operands(value, function), 2)

    def unscaled(self, value: Value) -> tuple[Value, float] | None:
        """Returns what was multiplied by a constant number to give the value, and that number."""
        found = [(x, number(factor)) for x, factor in self.either_way(value, "mul")]
        match self.operands(value, "div"):
            case [x, divisor] if size := number(divisor):
                found.append((x, 1 / size))
        return next(((x, n) for x, n in found if n is not None and x.shape == value.shape), None)

    def rows_reduced(self, value: Value, function: str) -> Value | None:
        """Returns what the value is this reduction of, if that is over the last axes."""
        node = self.makers.get(value)
        if not (isinstance(node, KernelCall) and isinstance(node.workload, Reduction)):
            return None
        source, workload = node.operands["data"], node.workload
        axes = list(zip(value.shape, source.shape, strict=False))
        while axes and axes[-1][0] == 1:
            axes.pop()
        keeps_the_rest = len(value.shape) == len(source.shape) and all(a == b for a, b in axes)
        is_along_rows = workload.function == function and workload.inner == 1
        return source if keeps_the_rest and is_along_rows else None

    def before_softmax(self, shares: Value) -> tuple[Value, Value] | None:
        """Returns what the shares are the softmax of, as `statistics` spells it, and their sums."""
        match self.operands(shares, "div"):
            case [powers, total] if self.rows_reduced(total, "sum") is powers:
                for shifted in self.operands(powers, "exp"):
                    match self.operands(shifted, "sub"):
                        case [x, most] if self.rows_reduced(most, "max") is x:
                            return (x, total) if most.shape == total.shape else None
        return None


def number(value: Value) -> float | None:
    """Returns the one number of a constant, if it is finite."""
    if value.constant is None or value.size != 1:
        return None
    return value.constant.item() if math.isfinite(value.constant.item()) else None
