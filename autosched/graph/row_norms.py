"""Finds softmax, layer norm and RMS norm among their steps, and makes each one kernel."""

from dataclasses import replace

import numpy as np

from autosched.backends.registry import is_served
from autosched.devices.machine import Machine
from autosched.graph.builder import constant
from autosched.graph.nodes import KernelCall, Map, Node, Value, without_dead_nodes
from autosched.graph.patterns import Patterns, number
from autosched.workloads.ranges import is_fixed
from autosched.workloads.row_norm import LAYER, RMS, SOFTMAX, RowNorm


def fuse_row_norms(nodes: list[Node], machine: Machine) -> list[Node]:
    finder = _Finder(nodes)
    fused = []
    for node in nodes:
        call = finder.ending_at(node.output) if isinstance(node, Map) else None
        fused.append(call if call and is_served(call.workload, machine) else node)
    return without_dead_nodes(fused)


class _Finder(Patterns):
    def __init__(self, nodes: list[Node]) -> None:
        super().__init__(nodes)
        self._norms: dict[Value, KernelCall] = {}
        self._ones: set[Value] = set()  # These stand for a gain or a shift that has not come yet.
        self._zeros: set[Value] = set()

    def ending_at(self, value: Value) -> KernelCall | None:
        if found := self.before_softmax(value):
            x, totals = found
            norm = RowNorm(SOFTMAX, totals.size, x.size // totals.size)
            return KernelCall(value, norm, {"data": x})
        if call := self._normalized(value) or self._extended(value):
            self._norms[value] = call
        return call

    def _normalized(self, value: Value) -> KernelCall | None:
        for x, spread in self._quotients(value):
            for shifted in self.operands(spread, "sqrt"):
                for mean_square, epsilon in self.either_way(shifted, "add"):
                    squares = self.rows_reduced(mean_square, "mean")
                    is_spread = squares and self.operands(squares, "mul") == [x, x]
                    if is_spread and number(epsilon) is not None and x.shape == value.shape:
                        return self._call(value, x, mean_square, epsilon)
        return None

    def _quotients(self, value: Value) -> list[tuple[Value, ...]]:
        """Returns each dividend and divisor that give the value, also by way of an inverse."""
        found = [tuple(self.operands(value, "div"))]
        for x, inverse in self.either_way(value, "mul"):
            match self.operands(inverse, "div"):
                case [one, divisor] if number(one) == 1:
                    found.append((x, divisor))
        return list(filter(None, found))

    def _call(self, value: Value, x: Value, means: Value, epsilon: Value) -> KernelCall | None:
        function = RMS
        match self.operands(x, "sub"):
            case [data, mean] if self.rows_reduced(mean, "mean") is data:
                if mean.shape == means.shape:
                    function, x = LAYER, data
        length = x.size // means.size
        if not is_fixed(length):
            return None
        gain, shift = constant(np.ones(length)), constant(np.zeros(length))
        self._ones.add(gain)
        self._zeros.add(shift)
        operands = {"data": x, "gain": gain, "shift": shift, "epsilon": epsilon}
        return KernelCall(value, RowNorm(function, means.size, length), operands)

    def _extended(self, value: Value) -> KernelCall | None:
        """Returns a norm with the gain or the shift that this value's map applies to it."""
        for function, name in (("mul", "gain"), ("add", "shift")):
            for x, other in self.either_way(value, function):
                call = self._norms.get(x)
                if not call or self.uses[x] > 1 or call.operands["shift"] not in self._zeros:
                    continue
                is_free = name == "shift" or call.operands["gain"] in self._ones
                last_axes = x.shape[len(x.shape) - len(_without_leading_ones(other)) :]
                is_a_row = _without_leading_ones(other) == last_axes and x.shape == value.shape
                if is_free and is_a_row and other.size == call.operands[name].size:
                    return replace(call, output=value, operands=call.operands | {name: other})
        return None


def _without_leading_ones(value: Value) -> tuple[int, ...]:
    first = next((axis for axis, size in enumerate(value.shape) if size != 1), len(value.shape))
    return value.shape[first:]
