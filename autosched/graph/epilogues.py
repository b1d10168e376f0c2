"""Folds the elementwise work that follows a product into the product's epilogue."""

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
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.formula import Apply, leaves
from autosched.workloads.matmul import Dense, Matmul
from autosched.workloads.post_ops import PostOp, activation_of
from autosched.workloads.quantized import Quantized
from autosched.workloads.tensor import FLOAT32


def fuse_epilogues(nodes: list[Node]) -> list[Node]:
    """Returns the nodes, with each product in the place of the last map that it took in."""
    uses = use_counts(nodes)
    finder = ActivationFinder(nodes, uses)
    places = {node.output: place for place, node in enumerate(nodes)}
    products: dict[Value, KernelCall] = {}

    def extensions(follower: Map) -> Iterator[KernelCall | None]:
        for activation, source in finder.ending_at(follower):
            if source in products and not _epilogue(products[source]).activation:
                call = products[source]
                yield _with(call, follower, _epilogue(call).with_activation(activation))
        sources = [value for value in follower.inputs if value in products and uses[value] == 1]
        # The latest goes first: its result is the one that would not have to wait in memory.
        for source in sorted(sources, key=places.__getitem__, reverse=True):
            yield _extended(products[source], follower)

    fused: list[Node] = []
    for node in nodes:
        if isinstance(node, Map) and (call := next(filter(None, extensions(node)), None)):
            products[call.output] = call
            fused += _in_its_own_rank(call)
            continue
        if isinstance(node, KernelCall) and _takes_epilogue(node):
            products[node.output] = node
        elif isinstance(node, Reshape) and node.source in products and uses[node.source] == 1:
            reshaped = replace(products[node.source], output=node.output)
            if _keeps_channels(reshaped):
                products[node.output] = reshaped
        fused.append(node)
    return without_dead_nodes(fused)


def _keeps_channels(call: KernelCall) -> bool:
    """Tells whether the call's output, in its new shape, has the product's channels as an axis."""
    shape, own = call.output.shape, call.workload.output_shape
    if isinstance(_operation(call), Conv2d):
        return len(shape) == 3 and shape[:2] == own[:2]
    return shape[-1:] == own[-1:]


def _is_flat_image(call: KernelCall) -> bool:
    return isinstance(_operation(call), Conv2d) and len(call.output.shape) == 3


def _in_its_own_rank(call: KernelCall) -> list[Node]:
    """Returns the call, and a reshape if its output lacks the four axes that layouts need."""
    if not _is_flat_image(call):
        return [call]
    image = replace(call.output, shape=call.workload.output_shape)
    return [replace(call, output=image), Reshape(call.output, image)]


def _takes_epilogue(call: KernelCall) -> bool:
    return isinstance(_operation(call), Conv2d | Matmul) and call.output.dtype == FLOAT32


def _operation(call: KernelCall) -> Workload:
    return call.workload.operation if isinstance(call.workload, Quantized) else call.workload


def _extended(call: KernelCall, follower: Map) -> KernelCall | None:
    """Returns the call with one more bound, bias, residual or scale, if the follower is one."""
    others = [read.value for read in leaves(follower.formula) if read.value is not call.output]
    if not isinstance(follower.formula, Apply) or len(others) != 1:
        return None
    if follower.output.shape != call.output.shape:
        return None
    (other,) = others
    function = follower.formula.function
    epilogue = _epilogue(call)
    if function in ("max", "min") and other.constant is not None and other.size == 1:
        clip = _narrowed(epilogue.activation, function, other.constant.item())
        return _with(call, follower, epilogue.with_activation(clip)) if clip else None
    if epilogue.activation:
        return None
    per_channel = _per_channel(other, call)
    if function == "add" and per_channel is not None:
        biased = Epilogue.of(bias=True, residual=epilogue.residual)
        return _with(call, follower, biased, bias=constant(per_channel + _bias(call)))
    if epilogue.residual:
        return None
    if function == "add" and other.shape == call.output.shape and not _is_flat_image(call):
        return _with(call, follower, Epilogue.of(epilogue.bias, residual=True), residual=other)
    if function == "mul" and per_channel is not None:
        scaled = _scaled(call, per_channel)
        return _with(call, follower, epilogue, **scaled) if scaled else None
    return None


def _epilogue(call: KernelCall) -> Epilogue:
    assert isinstance(call.workload, Conv2d | Matmul | Quantized)
    return call.workload.epilogue


def _with(call: KernelCall, follower: Map, epilogue: Epilogue, **operands: Value) -> KernelCall:
    assert isinstance(call.workload, Conv2d | Matmul | Quantized)
    workload: Workload
    if isinstance(call.workload, Quantized):
        workload = call.workload.with_epilogue(epilogue)
    else:
        workload = replace(call.workload, epilogue=epilogue)
    return KernelCall(follower.output, workload, call.operands | operands)


def _narrowed(activation: PostOp | None, function: str, bound: float) -> PostOp | None:
    """Returns the one clip that stands for an activation and then a `max` or `min`, if any does."""
    bounds = activation.bounds if activation else (-math.inf, math.inf)
    if bounds is None:
        return None
    low, high = bounds
    if function == "max":
        return activation_of("clip", max(bound, low), high)
    return activation_of("clip", low, min(bound, high))


def _scaled(call: KernelCall, per_channel: np.ndarray) -> dict[str, Value] | None:
    """Returns the weights and any bias, with each output channel's multiplied by its factor."""
    name = "weight_scales" if isinstance(call.workload, Quantized) else "weights"
    if (weights := call.operands[name].constant) is None:
        return None
    is_conv = isinstance(call.workload, Conv2d)
    factors = per_channel.reshape(-1, 1, 1, 1) if is_conv else per_channel
    with np.errstate(all="ignore"):
        scaled = {name: weights * factors}
        if "bias" in call.operands:
            scaled["bias"] = per_channel * _bias(call)
    # Infinite terms of both signs would add up to NaN, where the scaled sum is infinite.
    if not all(np.isfinite(array).all() for array in scaled.values()):
        return None
    return {name: constant(array) for name, array in scaled.items()}


def _bias(call: KernelCall) -> np.ndarray | float:
    bias = call.operands.get("bias")
    return 0.0 if bias is None or bias.constant is None else bias.constant


def _per_channel(value: Value, call: KernelCall) -> np.ndarray | None:
    """Returns a constant as one number for each output channel, if that is what it is."""
    # A bias or a scale would come before the rounding of a requantized sum, and not after it.
    is_rounded = isinstance(call.workload, Quantized) and call.workload.requantized
    if value.constant is None or is_rounded or not isinstance(_operation(call), Conv2d | Dense):
        return None
    axis = 1 - len(call.output.shape) if isinstance(_operation(call), Conv2d) else -1
    channels = call.workload.output_shape[1 if isinstance(_operation(call), Conv2d) else -1]
    along = len(value.shape) >= -axis and value.size == value.shape[axis] == channels
    return np.broadcast_to(value.constant.ravel(), channels) if along or value.size == 1 else None
