"""Folds the conversions around an INT8 kernel into it, so that they happen in its registers."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from autosched.graph.conversions import Dequantize, Quantize
from autosched.graph.epilogues import fuse_epilogues
from autosched.graph.nodes import KernelCall, Map, Node, Value, use_counts, without_dead_nodes
from autosched.workloads.elements import MOST_BYTE
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.formula import Apply
from autosched.workloads.pool2d import Pool2d
from autosched.workloads.post_ops import PostOp
from autosched.workloads.quantized import Quantized


def fuse_requantization(nodes: list[Node]) -> list[Node]:
    """Returns the nodes, with kernels giving bytes and adding residuals of bytes.

    A model rounds a product to bytes before it adds a residual. The kernel keeps that rounding.
    """
    if not any(_quantized_calls(nodes)):
        return nodes
    nodes = _with_byte_outputs(nodes)
    nodes = fuse_epilogues(_with_round_trips(nodes))
    return _with_byte_residuals(_with_byte_outputs(nodes))


def _quantized_calls(nodes: list[Node]) -> Iterator[tuple[KernelCall, Quantized]]:
    for node in nodes:
        if isinstance(node, KernelCall) and isinstance(node.workload, Quantized):
            yield node, node.workload


def _private_calls(nodes: list[Node]) -> dict[Value, tuple[KernelCall, Quantized]]:
    """Returns the INT8 calls that one node alone reads, by their outputs."""
    uses = use_counts(nodes)
    return {call.output: (call, w) for call, w in _quantized_calls(nodes) if uses[call.output] == 1}


def _replaced(nodes: list[Node], calls: list[KernelCall]) -> list[Node]:
    """Returns the nodes, with each call in the place of the one that made its output."""
    by_output: dict[Value | None, Node] = {call.output: call for call in calls}
    return without_dead_nodes([by_output.get(node.output, node) for node in nodes])


def _with_byte_outputs(nodes: list[Node]) -> list[Node]:
    private = _private_calls(nodes)
    calls = []
    for node in nodes:
        if isinstance(node, Quantize) and node.source in private:
            call, workload = private[node.source]
            epilogue = workload.epilogue
            if epilogue.activation and _saturation_does(epilogue.activation, node.quantization):
                workload = workload.with_epilogue(Epilogue.of(epilogue.bias, epilogue.residual))
            operands = call.operands | {"output_quantization": node.quantization}
            calls.append(KernelCall(node.output, workload.storing("output"), operands))
    return _replaced(nodes, calls)


def _saturation_does(activation: PostOp, quantization: Value) -> bool:
    """Tells whether the activation only clips what the range of a byte clips anyway."""
    if activation.bounds is None or quantization.constant is None:
        return False
    scale, zero = quantization.constant
    low, high = np.rint(np.array(activation.bounds) / scale) + zero
    return bool(low <= 0 and high >= MOST_BYTE)


def _with_round_trips(nodes: list[Node]) -> list[Node]:
    """Has a product dequantize its own bytes, where a step of an epilogue comes next."""
    private, uses = _private_calls(nodes), use_counts(nodes)
    places = {node.output: place for place, node in enumerate(nodes)}
    trips: dict[Value, KernelCall] = {}
    latest: dict[Value, int] = {}
    for node in nodes:
        if not isinstance(node, Dequantize) or node.source not in private:
            continue
        if uses[node.output] == 1 and (call := _round_trip(*private[node.source], node)):
            trips[node.output] = call
            latest[node.output] = places[node.source]
    calls = []
    for node in filter(_may_join_an_epilogue, nodes):
        shape = node.output and node.output.shape
        if sources := [value for value in node.inputs if value in trips and value.shape == shape]:
            calls.append(trips[max(sources, key=latest.__getitem__)])
    return _replaced(nodes, calls)


def _round_trip(call: KernelCall, workload: Quantized, node: Dequantize) -> KernelCall | None:
    has_tail = workload.requantized or workload.epilogue.after_bias.post_ops
    if has_tail or isinstance(workload.operation, Pool2d):
        return None
    operands = dict(call.operands)
    quantization = operands.pop("output_quantization")
    if not node.has_steps(quantization):
        return None
    workload = replace(workload, float_tensors=frozenset(["output"]), requantized=True)
    return KernelCall(node.output, workload, operands | {"sum_quantization": quantization})


def _may_join_an_epilogue(node: Node) -> bool:
    if not isinstance(node, Map) or not isinstance(node.formula, Apply):
        return False
    if node.formula.function == "add":
        return all(value.shape == node.output.shape for value in node.inputs)
    return node.formula.function in ("max", "min")


def _with_byte_residuals(nodes: list[Node]) -> list[Node]:
    makers = {node.output: node for node in nodes if isinstance(node, Dequantize)}
    calls = []
    for call, workload in _quantized_calls(nodes):
        if "residual" in call.operands and (maker := makers.get(call.operands["residual"])):
            operands = {"residual": maker.source, "residual_quantization": maker.quantization}
            calls.append(
                KernelCall(call.output, workload.storing("residual"), call.operands | operands)
            )
    return _replaced(nodes, calls)
