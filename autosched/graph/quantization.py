"""Moves work from dequantized values onto the bytes that they come from."""

import math
from dataclasses import replace

import numpy as np

from autosched.graph.builder import constant
from autosched.graph.conversions import Dequantize, Quantize
from autosched.graph.nodes import KernelCall, Map, Node, Read, Reshape, Value, without_dead_nodes
from autosched.workloads.concat import Concat
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.elements import MOST_BYTE, SIGNED_SHIFT
from autosched.workloads.formula import Apply
from autosched.workloads.matmul import Dense
from autosched.workloads.pool2d import Pool2d
from autosched.workloads.quantized import MOST_TERMS, Quantized
from autosched.workloads.tensor import INT8, UINT8

_FLOAT_OUTPUT = frozenset(["output"])


def move_onto_bytes(nodes: list[Node]) -> list[Node]:
    """Returns the nodes, with products and pools reading bytes, and with moves made on bytes.

    Products and means still give float32, until `requantization.py` fuses what follows them.
    """
    mover = _Mover()
    for node in nodes:
        mover.add(node)
    return without_dead_nodes(mover.nodes)


class _Mover:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._dequantized: dict[Value, Dequantize] = {}
        self._concats: dict[Value, KernelCall] = {}
        self._multiples: dict[Value, tuple[Dequantize, float]] = {}  # As Gemm's alpha makes them.

    def add(self, node: Node) -> None:
        if isinstance(node, Quantize):
            node = self._simplified(node)
        elif node.inputs and (source := self._dequantized.get(node.inputs[0])):
            node = self._moved(node, source) or _summing_bytes(node, source) or node
        elif node.inputs and (multiple := self._multiples.get(node.inputs[0])):
            node = _summing_bytes(node, *multiple) or node
        if isinstance(node, Dequantize):
            self._dequantized[node.output] = node
        elif isinstance(node, KernelCall) and isinstance(node.workload, Concat):
            self._concats[node.output] = node
        elif isinstance(node, Map) and (multiple := self._as_multiple(node)):
            self._multiples[node.output] = multiple
        self.nodes.append(node)

    def _as_multiple(self, node: Map) -> tuple[Dequantize, float] | None:
        """Returns the conversion and the number that the map multiplies, if that is all it does."""
        if not isinstance(node.formula, Apply) or node.formula.function != "mul":
            return None
        sources = [self._dequantized[x] for x in node.inputs if x in self._dequantized]
        numbers = [x.constant.item() for x in node.inputs if x.constant is not None and x.size == 1]
        if not (sources and numbers) or sources[0].output.shape != node.output.shape:
            return None
        return (sources[0], numbers[0]) if math.isfinite(numbers[0]) else None

    def _simplified(self, node: Quantize) -> Node:
        """Returns a copy for a round trip, and quantizes the parts of a concat one by one."""
        source = self._dequantized.get(node.source)
        if source and source.has_steps(node.quantization):
            return Map(node.output, Read.broadcast(source.source, node.output.shape))
        concat = self._concats.get(node.source)
        if not concat or not self._dequantized.keys() & concat.inputs:
            return node
        parts = {}
        for name, part in concat.operands.items():
            parts[name] = Value(part.shape, UINT8, origin=node.output.origin)
            self.add(Quantize.of(part, node.quantization, parts[name]))
        assert isinstance(concat.workload, Concat)
        return KernelCall(node.output, replace(concat.workload, dtype=UINT8), parts)

    def _moved(self, node: Node, source: Dequantize) -> Dequantize | None:
        """Adds the same move or choice of bytes, if the node is one, and dequantizes after it."""
        if node.output is None:
            return None
        output = Value(node.output.shape, UINT8, origin=node.output.origin)
        match node:
            case Reshape():
                self.nodes.append(Reshape(output, source.source))
            case Map(formula=Read(axes=axes)):
                self.nodes.append(Map(output, Read(source.source, axes)))
            case KernelCall(workload=Pool2d(function="max") as pool):
                workload = Quantized(operation=pool)
                self.nodes.append(KernelCall(output, workload, {"data": source.source}))
            case KernelCall(workload=Concat() as concat) if self._all_like(node.inputs, source):
                parts = {name: self._dequantized[x].source for name, x in node.operands.items()}
                self.nodes.append(KernelCall(output, replace(concat, dtype=UINT8), parts))
            case _:
                return None
        return Dequantize.of(output, source.quantization, node.output)

    def _all_like(self, values: list[Value], first: Dequantize) -> bool:
        makers = map(self._dequantized.get, values)
        return all(maker and maker.has_steps(first.quantization) for maker in makers)


def _summing_bytes(node: Node, source: Dequantize, factor: float = 1.0) -> KernelCall | None:
    """Returns the product or the mean on the source's bytes. Its data is `factor` times those."""
    if not isinstance(node, KernelCall):
        return None
    operation = node.workload
    operands = {"data": source.source, "data_quantization": source.quantization}
    if isinstance(operation, Conv2d | Dense) and operation.terms <= MOST_TERMS:
        filter_axis = 0 if isinstance(operation, Conv2d) else 1
        if not (weights := _as_bytes(node.operands["weights"], filter_axis, factor)):
            return None
        operands |= weights
    elif not isinstance(operation, Pool2d) or operation.function == "max" or factor != 1:
        return None
    asymmetric = "weight_zeros" in operands
    workload = Quantized(operation=operation, float_tensors=_FLOAT_OUTPUT, asymmetric=asymmetric)
    return KernelCall(node.output, workload, operands)


def _as_bytes(weights: Value, filter_axis: int, factor: float) -> dict[str, Value] | None:
    """Returns the operands for weights that the file holds as bytes, with one scale to a filter."""
    if weights.constant is None or weights.scales is None:
        return None
    others = tuple(axis for axis in range(len(weights.shape)) if axis != filter_axis)
    scales = weights.scales.max(others, keepdims=True)
    if (weights.scales != scales).any() or not np.isfinite(weights.constant).all():
        return None
    # These are distances from the file's zero point. Any that brings them into a byte will do.
    codes = np.rint(weights.constant / np.where(scales == 0, 1, scales))
    too_low = np.maximum(0, -SIGNED_SHIFT - codes.min(others, keepdims=True))
    too_high = np.maximum(0, codes.max(others, keepdims=True) - (SIGNED_SHIFT - 1))
    if (np.ptp(codes, others) > MOST_BYTE).any():  # Zero points differ within a filter.
        return None
    zeros = too_low - too_high
    operands = {
        "weights": constant(codes + zeros, INT8),
        "weight_scales": constant(scales.ravel() * factor),
    }
    if zeros.any():
        operands["weight_zeros"] = constant(zeros.ravel(), INT8)
    return operands
