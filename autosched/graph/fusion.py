"""Folds elementwise work into the kernel before it, and what is left into itself."""

import math
from dataclasses import replace

import numpy as np

from autosched.graph.builder import constant
from autosched.graph.nodes import (
    Axis,
    KernelCall,
    Map,
    Node,
    Read,
    Value,
    use_counts,
    without_dead_nodes,
)
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.formula import Apply, Formula, count_steps, leaves, substitute
from autosched.workloads.matmul import Dense, Matmul

# Past this many reads, a formula runs out of registers and gains nothing.
_MOST_READS = 16
# Past this many steps, a pass over memory is cheap beside them. The limit keeps the work of
# planning and building a chain in step with its length.
_MOST_STEPS = 48


def fuse_epilogues(nodes: list[Node]) -> list[Node]:
    """A kernel that takes in its only consumer moves to that consumer's place."""
    uses = use_counts(nodes)
    kernels: dict[Value, KernelCall] = {}
    places = {node.output: place for place, node in enumerate(nodes)}
    fused: list[Node] = []
    for node in nodes:
        if isinstance(node, Map):
            # The latest first: its result is the one that would not have to wait in memory.
            before = [kernels[v] for v in node.inputs if v in kernels and uses[v] == 1]
            for kernel in sorted(before, key=lambda k: places[k.output], reverse=True):
                if longer := _extend(kernel, node):
                    node = longer
                    break
        if isinstance(node, KernelCall):
            kernels[node.output] = node
        fused.append(node)
    return without_dead_nodes(fused)


def _extend(kernel: KernelCall, follower: Map) -> KernelCall | None:
    workload, formula, shape = kernel.workload, follower.formula, follower.output.shape
    if not isinstance(workload, Conv2d | Matmul) or not isinstance(formula, Apply):
        return None
    others = [read.value for read in leaves(formula) if read.value is not kernel.output]
    if len(others) != 1 or shape != kernel.output.shape:
        return None
    (other,), epilogue, operands = others, workload.epilogue, dict(kernel.operands)
    per_channel = _per_channel(other, kernel)
    if formula.function in ("max", "min") and other.constant is not None and other.size == 1:
        (low, high), bound = epilogue.clip or (-math.inf, math.inf), other.constant.item()
        low, high = (
            (max(bound, low), high) if formula.function == "max" else (low, min(bound, high))
        )
        if not low < high:
            return None
        epilogue = replace(epilogue, clip=(low, high))
    elif epilogue.clip:
        return None
    elif formula.function == "add" and per_channel is not None:
        operands["bias"] = constant(per_channel + _bias(kernel))
        epilogue = replace(epilogue, bias=True)
    elif epilogue.residual:
        return None
    elif formula.function == "add" and other.shape == shape:
        operands["residual"], epilogue = other, replace(epilogue, residual=True)
    elif formula.function == "mul" and per_channel is not None:
        if (weights := operands["weights"].constant) is None:
            return None
        scale = per_channel.reshape(-1, 1, 1, 1) if isinstance(workload, Conv2d) else per_channel
        with np.errstate(all="ignore"):
            scaled = {"weights": weights * scale}
            if epilogue.bias:
                scaled["bias"] = per_channel * _bias(kernel)
        # Infinite terms of both signs would add up to NaN, where the scaled sum is infinite.
        if not all(np.isfinite(array).all() for array in scaled.values()):
            return None
        operands |= {name: constant(array) for name, array in scaled.items()}
    else:
        return None
    return KernelCall(follower.output, replace(workload, epilogue=epilogue), operands)


def _bias(kernel: KernelCall) -> np.ndarray | float:
    bias = kernel.operands.get("bias")
    return 0.0 if bias is None or bias.constant is None else bias.constant


def _per_channel(value: Value, kernel: KernelCall) -> np.ndarray | None:
    """A constant as one number for each of the kernel's output channels, if that is what it is."""
    if value.constant is None or not isinstance(kernel.workload, Conv2d | Dense):
        return None
    axis = -3 if isinstance(kernel.workload, Conv2d) else -1
    channels = kernel.workload.output_shape[axis]
    along = len(value.shape) >= -axis and value.size == value.shape[axis] == channels
    return np.broadcast_to(value.constant.ravel(), channels) if along or value.size == 1 else None


def fuse_maps(nodes: list[Node]) -> list[Node]:
    """A view goes into every map that reads it. Arithmetic goes only where it is done once."""
    uses = use_counts(nodes)
    maps: dict[Value, Map] = {}
    for node in nodes:
        if not isinstance(node, Map):
            continue
        for value in node.inputs:
            producer = maps.get(value)
            if producer and (
                isinstance(producer.formula, Read)
                or (uses[value] == 1 and node.output.size <= value.size)
            ):
                formula = _inlined(node.formula, producer)
                if _fits_one_kernel(formula):
                    node.formula = formula
                    uses[value] -= 1
                    if uses[value]:
                        uses.update(producer.inputs)
        maps[node.output] = node
    return without_dead_nodes(nodes)


def _fits_one_kernel(formula: Formula) -> bool:
    return sum(1 for _ in leaves(formula)) <= _MOST_READS and count_steps(formula) <= _MOST_STEPS


def _inlined(formula: Formula, producer: Map) -> Formula:
    def through(outer: Read, inner: Read) -> Read:
        axes = []
        for axis in inner.axes:
            if axis.follows is not None:
                via = outer.axes[axis.follows]
                step = 1 if via.follows is None else axis.step * via.step
                axis = Axis(via.follows, axis.start + axis.step * via.start, step)
            axes.append(axis)
        return Read(inner.value, tuple(axes))

    def expand(outer: Read) -> Formula:
        if outer.value is not producer.output:
            return outer
        return substitute(producer.formula, lambda inner: through(outer, inner))

    return substitute(formula, expand)


def drop_copies(nodes: list[Node]) -> list[Node]:
    """Views can cancel, as a transpose to NHWC does with the one back. They then cost nothing."""
    same: dict[Value, Value] = {}
    for node in nodes:
        if isinstance(node, KernelCall):
            node.operands = {name: same.get(value, value) for name, value in node.operands.items()}
        elif (
            isinstance(node, Map)
            and isinstance(node.formula, Read)
            and node.formula.is_whole(node.output.shape)
        ):
            same[node.output] = node.formula.value
    return without_dead_nodes(nodes)
