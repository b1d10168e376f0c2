"""Folds the work around a group normalization, or after an interleaving, into its kernel."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from autosched.graph.activations import ActivationFinder
from autosched.graph.builder import constant
from autosched.graph.nodes import (
    KernelCall,
    Map,
    Node,
    Reshape,
    Value,
    use_counts,
    without_dead_nodes,
)
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.formula import Apply, count_steps
from autosched.workloads.group_norm import GroupNorm
from autosched.workloads.images import ScaledImageWorkload
from autosched.workloads.ranges import is_fixed
from autosched.workloads.tensor import Shape


def fuse_into_images(nodes: list[Node]) -> list[Node]:
    """Returns the nodes, with each such kernel in the place of the last node that it took in."""
    if not any(map(_is_scaled, nodes)):
        return nodes
    uses = use_counts(nodes)
    finder = ActivationFinder(nodes, uses)
    reshaped = {node.output: node.source for node in nodes if isinstance(node, Reshape)}
    calls: dict[Value, KernelCall] = {}
    fused: list[Node] = []

    def in_shape(value: Value, shape: Shape) -> Value:
        source = reshaped.get(value, value)
        if source.shape == shape:
            return source
        view = Value(shape, source.dtype, origin=value.origin)
        reshaped[view] = source
        fused.append(Reshape(view, source))
        return view

    def extensions(node: Node) -> Iterator[KernelCall | None]:
        if isinstance(node, Map):
            for activation, source in finder.ending_at(node):
                if source in calls and not _workload(calls[source]).epilogue.activation:
                    epilogue = _workload(calls[source]).epilogue.with_activation(activation)
                    yield _with(calls[source], node.output, epilogue)
        for call in (calls[value] for value in node.inputs if value in calls and uses[value] == 1):
            if isinstance(node, Map):
                yield _extended(call, node)
            elif isinstance(node, Reshape) and isinstance(call.workload, GroupNorm):
                images = in_shape(call.operands["data"], node.output.shape)
                yield _regrouped(call, images, node.output)

    for node in nodes:
        node = next(filter(None, extensions(node)), node)
        if isinstance(node, KernelCall) and _is_scaled(node):
            calls[node.output] = node
        fused.append(node)
    return without_dead_nodes(fused)


def _is_scaled(node: Node) -> bool:
    return isinstance(node, KernelCall) and isinstance(node.workload, ScaledImageWorkload)


def _workload(call: KernelCall) -> ScaledImageWorkload:
    assert isinstance(call.workload, ScaledImageWorkload)
    return call.workload


def _with(call: KernelCall, output: Value, epilogue: Epilogue, **operands: Value) -> KernelCall:
    return KernelCall(output, replace(_workload(call), epilogue=epilogue), call.operands | operands)


def _regrouped(call: KernelCall, images: Value, output: Value) -> KernelCall | None:
    """Returns a normalization in the shape of the reshape after it, if that only cuts channels.

    PyTorch exports a group normalization with each group as one channel of an instance norm.
    """
    norm = _workload(call)
    gain, shift = (call.operands[name].constant for name in ("gain", "shift"))
    if norm.epilogue.residual or gain is None or shift is None:
        return None
    if len(output.shape) < 3 or not is_fixed(*output.shape[1:]):
        return None
    batch, channels, *leading, width = output.shape
    if batch != norm.batch or channels % norm.channels:
        return None
    members = channels // norm.channels
    regrouped = replace(norm, channels=channels, image=(math.prod(leading), width))
    factors = {"gain": constant(gain.repeat(members)), "shift": constant(shift.repeat(members))}
    return KernelCall(output, regrouped, {"data": images, **factors})


def _extended(call: KernelCall, follower: Map) -> KernelCall | None:
    """Returns the call with one more gain, shift or residual, if the follower is one."""
    formula, epilogue = follower.formula, _workload(call).epilogue
    others = [value for value in follower.inputs if value is not call.output]
    if not isinstance(formula, Apply) or count_steps(formula) != 1 or len(others) != 1:
        return None
    if epilogue.post_ops or follower.output.shape != call.output.shape:
        return None
    (other,) = others
    if factors := _folded(call, formula.function, other):
        return _with(call, follower.output, epilogue, **factors)
    if formula.function == "add" and other.shape == call.output.shape and other.constant is None:
        return _with(call, follower.output, Epilogue.of(residual=True), residual=other)
    return None


def _folded(call: KernelCall, function: str, other: Value) -> dict[str, Value] | None:
    """Returns the gain and the shift that also add, or multiply by, a number for each channel."""
    gain, shift = (call.operands[name].constant for name in ("gain", "shift"))
    if function not in ("add", "mul") or gain is None or shift is None or other.constant is None:
        return None
    channels, *image = call.output.shape[1:]
    is_per_channel = other.size == channels and other.shape[-1 - len(image) :][:1] == (channels,)
    if other.size > 1 and not (is_per_channel and len(other.shape) > len(image)):
        return None
    numbers = other.constant.ravel()
    with np.errstate(all="ignore"):
        folded = (gain, shift + numbers) if function == "add" else (gain * numbers, shift * numbers)
    # An infinite gain and an infinite shift would add up to NaN.
    if not np.isfinite(folded).all():
        return None
    return {"gain": constant(folded[0]), "shift": constant(folded[1])}
