"""Finds the activations of `workloads.post_ops` among a graph's maps, by their formulas."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import permutations

import numpy as np

from autosched.graph.nodes import Map, Node, Value
from autosched.workloads.epilogue import SUM
from autosched.workloads.formula import COMMUTATIVE, Apply, Formula, count_steps
from autosched.workloads.post_ops import ACTIVATIONS, PostOp, activation_of

Bindings = Mapping[Formula, Value]  # The value that each part of a formula stands for.


class ActivationFinder:
    def __init__(self, nodes: list[Node], uses: Counter[Value]) -> None:
        self._maps = {node.output: node for node in nodes if isinstance(node, Map)}
        self._uses = uses

    def ending_at(self, node: Map) -> Iterator[tuple[PostOp, Value]]:
        """Yields each activation whose last step is this map, with the value that it takes."""
        for name, definition in ACTIVATIONS.items():
            formula = definition.formula(SUM, *definition.parameters)
            for bindings in self._matches(formula, node.output, {}):
                parameters = [_scalar(bindings[parameter]) for parameter in definition.parameters]
                activation = activation_of(name, *parameters)
                if activation and self._is_private(bindings, node.output):
                    yield activation, bindings[SUM]

    def _matches(self, part: Formula, value: Value, bindings: Bindings) -> Iterator[Bindings]:
        if isinstance(part, float):
            if _scalar(value) == np.array(part, value.dtype.name).item():
                yield bindings
        elif part in bindings:
            if bindings[part] is value:
                yield bindings
        elif not isinstance(part, Apply):
            yield {**bindings, part: value}
        elif (node := self._maps.get(value)) and _applies(node, part.function):
            sources = tuple(read.value for read in node.formula.operands)
            for order in permutations(sources) if part.function in COMMUTATIVE else [sources]:
                found: list[Bindings] = [{**bindings, part: value}]
                for operand, source in zip(part.operands, order, strict=True):
                    found = [
                        more for so_far in found for more in self._matches(operand, source, so_far)
                    ]
                yield from found

    def _is_private(self, bindings: Bindings, result: Value) -> bool:
        """Tells whether the activation keeps its input's shape, and alone reads its steps."""
        steps = {value for part, value in bindings.items() if isinstance(part, Apply)}
        inside = Counter(source for step in steps for source in self._maps[step].inputs)
        hidden = (steps | {bindings[SUM]}) - {result}
        same_shape = result.shape == bindings[SUM].shape
        return same_shape and all(inside[value] == self._uses[value] for value in hidden)


def _applies(node: Map, function: str) -> bool:
    """Tells whether the map is this one function of its inputs."""
    return count_steps(node.formula) == 1 and node.formula.function == function


def _scalar(value: Value) -> float:
    """Returns the one number of a constant, and NaN for any other value."""
    return value.constant.item() if value.constant is not None and value.size == 1 else math.nan
