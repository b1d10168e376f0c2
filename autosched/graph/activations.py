"""Finds the activations of `workloads.post_ops` among a graph's maps, by their formulas."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import permutations

import numpy as np

from autosched.graph.nodes import Map, Node, Read, Value
from autosched.workloads.epilogue import SUM
from autosched.workloads.formula import (
    COMMUTATIVE,
    FUNCTIONS,
    Apply,
    Formula,
    apply,
    count_steps,
    evaluate,
)
from autosched.workloads.post_ops import ACTIVATIONS, PostOp, activation_of

Bindings = Mapping[Formula, Value]  # The value that each part of a formula stands for.

_ARITHMETIC = ("add", "sub", "mul", "div", "neg")
_MOST_STEPS = 12
_MAGNITUDES = np.concatenate([np.linspace(0, 8, 65), np.geomspace(1e-4, 3e38, 44)])
_PROBES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_TOLERANCE = 3e-7  # A model's constants are rounded to float32.


class ActivationFinder:
    def __init__(self, nodes: list[Node], uses: Counter[Value]) -> None:
        self._maps = {node.output: node for node in nodes if isinstance(node, Map)}
        self._places = {value: place for place, value in enumerate(self._maps)}
        self._uses = uses

    def ending_at(self, node: Map) -> Iterator[tuple[PostOp, Value]]:
        """Yields each activation whose last step is this map, with the value that it takes."""
        for name, definition in ACTIVATIONS.items():
            formula = definition.formula(SUM, *definition.parameters)
            if definition.spelled_with:
                for source in self._sources(formula, definition.spelled_with, node.output):
                    yield PostOp(name), source
                continue
            for bindings in self._matches(formula, node.output, {}):
                parameters = [_scalar(bindings[parameter]) for parameter in definition.parameters]
                activation = activation_of(name, *parameters)
                steps = {value for part, value in bindings.items() if isinstance(part, Apply)}
                if activation and self._is_private(steps, bindings[SUM], node.output):
                    yield activation, bindings[SUM]

    def _sources(self, formula: Formula, functions: Collection[str], end: Value) -> Iterator[Value]:
        """Yields each value of which `end` is this formula, however the model spells it."""
        steps: set[Value] = set()
        waiting = {end}
        while len(steps) < _MOST_STEPS:
            # Taking the latest first leaves a single value waiting where the branches meet.
            latest = max(waiting, key=lambda value: self._places.get(value, -1))
            node = self._maps.get(latest)
            if not (node and _is_step(node, (*_ARITHMETIC, *functions))):
                return
            steps.add(latest)
            waiting |= {value for value in node.inputs if math.isnan(_scalar(value))}
            waiting.remove(latest)
            if not waiting:
                return
            is_spelled = any(self._maps[step].formula.function in functions for step in steps)
            if len(waiting) == 1 and is_spelled:
                (source,) = waiting
                is_private = self._is_private(steps, source, end)
                if is_private and _are_alike(self._formula(end, source), formula):
                    yield source

    def _formula(self, value: Value, source: Value) -> Formula:
        if value is source:
            return SUM
        if value.constant is not None:
            return _scalar(value)
        step = self._maps[value].formula
        return apply(step.function, *(self._formula(read.value, source) for read in step.operands))

    def _matches(self, part: Formula, value: Value, bindings: Bindings) -> Iterator[Bindings]:
        if isinstance(part, float):
            if _scalar(value) == np.array(part, value.dtype.name).item():
                yield bindings
        elif part in bindings:
            if bindings[part] is value:
                yield bindings
        elif not isinstance(part, Apply):
            yield {**bindings, part: value}
        elif (node := self._maps.get(value)) and _is_step(node, [part.function]):
            sources = tuple(read.value for read in node.formula.operands)
            for order in permutations(sources) if part.function in COMMUTATIVE else [sources]:
                found: list[Bindings] = [{**bindings, part: value}]
                for operand, source in zip(part.operands, order, strict=True):
                    found = [
                        more for so_far in found for more in self._matches(operand, source, so_far)
                    ]
                yield from found

    def _is_private(self, steps: set[Value], source: Value, result: Value) -> bool:
        """Tells whether the activation keeps its input's shape, and alone reads its steps."""
        inside = Counter(value for step in steps for value in self._maps[step].inputs)
        hidden = (steps | {source}) - {result}
        same_shape = result.shape == source.shape
        return same_shape and all(inside[value] == self._uses[value] for value in hidden)


def _is_step(node: Map, functions: Collection[str]) -> bool:
    """Tells whether the map is just one of these functions of its inputs."""
    if count_steps(node.formula) != 1 or node.formula.function not in functions:
        return False
    reads = node.formula.operands
    return all(read == Read.broadcast(read.value, node.output.shape) for read in reads)


def _are_alike(first: Formula, second: Formula) -> bool:
    def values(formula: Formula) -> np.ndarray:
        return evaluate(
            formula,
            leaf=lambda leaf: _PROBES if leaf == SUM else np.array([leaf]),
            step=lambda function, *operands: FUNCTIONS[function](*operands),
        )

    with np.errstate(all="ignore"):
        return bool(np.allclose(values(first), values(second), _TOLERANCE, _TOLERANCE))


def _scalar(value: Value) -> float:
    """Returns the one number of a constant, and NaN for any other value."""
    return value.constant.item() if value.constant is not None and value.size == 1 else math.nan
