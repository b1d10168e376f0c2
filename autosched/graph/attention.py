"""Finds a softmax between two batched products, and makes the three one kernel.

Apart, they would take the whole matrix of scores through memory seven times.
"""

import math
from collections.abc import Iterator
from itertools import permutations

from autosched.graph.builder import constant
from autosched.graph.nodes import KernelCall, Map, Node, Read, Value, use_counts, without_dead_nodes
from autosched.workloads.attention import Attention
from autosched.workloads.formula import Apply
from autosched.workloads.matmul import BatchMatmul
from autosched.workloads.reduction import Reduction
from autosched.workloads.tensor import FLOAT32, Shape


def fuse_attention(nodes: list[Node], kind: type[Attention]) -> list[Node]:
    """Returns the nodes with each attention as one. No map or epilogue may be fused yet."""
    finder = _Finder(nodes, kind)
    return without_dead_nodes([next(finder.ending_at(node), node) for node in nodes])


class _Finder:
    """Walks back from the second product to the first."""

    def __init__(self, nodes: list[Node], kind: type[Attention]) -> None:
        self._kind = kind
        self._makers = {node.output: node for node in nodes}
        self._uses = use_counts(nodes)

    def ending_at(self, node: Node) -> Iterator[Node]:
        if not (isinstance(node, KernelCall) and isinstance(node.workload, BatchMatmul)):
            return
        mixing, shares = node.workload, node.operands["data"]
        masked = self._before_softmax(shares)
        # A model that also returns the shares needs the scores in memory anyway.
        if masked is None or self._uses[shares] > 1:
            return
        for scaled, mask in [(masked, None), *permutations(self._operands(masked, "add"), 2)]:
            scores, scale = self._before_scaling(scaled)
            first = self._makers.get(scores)
            if not (isinstance(first, KernelCall) and isinstance(first.workload, BatchMatmul)):
                continue
            fits = scores.shape == shares.shape and scores.shape[-2:] == mixing.data.shape[-2:]
            mask_sizes = _mask_sizes(mask, shares.shape) if mask else (0, 0)
            if fits and mask_sizes and first.workload.output_shape == mixing.data.shape:
                operands = {
                    "queries": first.operands["data"],
                    "keys": first.operands["weights"],
                    "values": node.operands["weights"],
                    "scale": constant(scale),
                    **({"mask": mask} if mask else {}),
                }
                attention = self._kind.of(first.workload, mixing.columns, *mask_sizes)
                yield KernelCall(node.output, attention, operands)

    def _before_softmax(self, shares: Value) -> Value | None:
        """Returns what the shares are the softmax of, as `statistics.softmax` spells it."""
        match self._operands(shares, "div"):
            case [powers, total] if self._is_along_rows(total, "sum", powers):
                for shifted in self._operands(powers, "exp"):
                    match self._operands(shifted, "sub"):
                        case [x, largest] if self._is_along_rows(largest, "max", x):
                            return x
        return None

    def _before_scaling(self, scaled: Value) -> tuple[Value, float]:
        """Returns what was multiplied by a constant number, and that number, which may be 1."""
        for scores, factor in permutations(self._operands(scaled, "mul"), 2):
            if (number := _number(factor)) is not None:
                return scores, number
        match self._operands(scaled, "div"):
            case [scores, divisor] if number := _number(divisor):
                return scores, 1 / number
        return scaled, 1.0

    def _operands(self, value: Value, function: str) -> list[Value]:
        """Returns what the value is this function of, and nothing if it is not."""
        node = self._makers.get(value)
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

    def _is_along_rows(self, value: Value, function: str, source: Value) -> bool:
        node = self._makers.get(value)
        *lead, length = source.shape or (1,)
        return (
            isinstance(node, KernelCall)
            and node.workload == Reduction(function, math.prod(lead), length, inner=1)
            and node.operands["data"] is source
            and value.shape == (*lead, 1)
        )


def _number(value: Value) -> float | None:
    return value.constant.item() if value.constant is not None and value.size == 1 else None


def _mask_sizes(mask: Value, scores: Shape) -> tuple[int, int] | None:
    """Returns the count of masks and their rows, if only neighbouring heads share a mask."""
    if len(scores) < 2:
        return None
    *lead, rows, length = (1,) * (len(scores) - len(mask.shape)) + mask.shape
    while lead and lead[-1] == 1:
        lead.pop()
    is_shared_evenly = tuple(lead) == scores[: len(lead)]
    return (math.prod(lead), rows) if is_shared_evenly and length == scores[-1] else None
