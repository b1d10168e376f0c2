"""Turns a float32 graph's products into BF16 or FP16, and chooses the tensors to store so."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from autosched.backends.registry import is_served
from autosched.devices.machine import Machine
from autosched.graph.nodes import KernelCall, Map, Node, Reshape, Value
from autosched.workloads.attention import Bfloat16Attention
from autosched.workloads.concat import Concat
from autosched.workloads.half_precision import HalfPrecision
from autosched.workloads.low_precision import Operation
from autosched.workloads.matmul import BatchMatmul
from autosched.workloads.stand_ins import has_fixed_sizes
from autosched.workloads.tensor import FLOAT16, FLOAT32, LARGEST_FLOAT16, DType

_HalfKernel = HalfPrecision | Bfloat16Attention


def multiply_in_half(nodes: list[Node], kind: type[HalfPrecision], machine: Machine) -> list[Node]:
    """Returns the nodes, with products and pools in that precision.

    A product stays in float32 if its weights are arguments or would overflow, or if it is too large
    for every template.
    """

    def converted(node: Node) -> Node:
        if not isinstance(node, KernelCall) or not isinstance(node.workload, Operation):
            return node
        if any(node.operands[name].constant is None for name in node.workload.constants):
            return node
        factors = (value for name, value in node.operands.items() if name in ("data", "weights"))
        if kind.dtype == FLOAT16 and any(map(_overflows_float16, factors)):
            return node
        workload = kind.of(node.workload)
        is_left = has_fixed_sizes(workload) and not is_served(workload, machine)
        return node if is_left else replace(node, workload=workload)

    return list(map(converted, nodes))


def _overflows_float16(value: Value) -> bool:
    return value.constant is not None and bool((np.abs(value.constant) > LARGEST_FLOAT16).any())


def store_in_half(nodes: list[Node], dtype: DType) -> list[Node]:
    """Gives that type to the tensors that such kernels read and write, where every user takes it.

    All others stay float32, such as those that a softmax or a normalization sums.
    """
    for value in _storable(nodes):
        value.dtype = dtype
    return list(map(_retyped, nodes))


def _storable(nodes: list[Node]) -> list[Value]:
    groups = DisjointSet()  # The tensors of a reshape, or of a concat, share their type.
    users: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in nodes:
        values = [node.output, *node.inputs] if node.output else node.inputs
        for value in values:
            groups.add(value)
            users[value].append(node)
            if _only_moves(node):
                groups.merge(values[0], value)

    def is_storable(group: set[Value]) -> bool:
        own = all(v.dtype == FLOAT32 and v.constant is None and v.variable is None for v in group)
        touching = [node for value in group for node in users[value]]
        taken = all(_takes_half(node, value) for value in group for node in users[value])
        return own and taken and any(map(_is_half, touching))

    return [value for group in filter(is_storable, groups.subsets()) for value in group]


def _takes_half(node: Node, value: Value) -> bool:
    if isinstance(node, KernelCall) and isinstance(node.workload, HalfPrecision):
        # A softmax would magnify the rounding of attention's scores, and their mask can overflow.
        is_score = value in (node.output, node.operands.get("residual"))
        return not (is_score and isinstance(node.workload.operation, BatchMatmul))
    if isinstance(node, KernelCall) and isinstance(node.workload, Bfloat16Attention):
        return all(value is not node.operands[name] for name in node.workload.mask_names)
    return isinstance(node, Map) or _only_moves(node)


def _only_moves(node: Node) -> bool:
    is_concat = isinstance(node, KernelCall) and isinstance(node.workload, Concat)
    return is_concat or isinstance(node, Reshape)


def _is_half(node: Node) -> bool:
    return isinstance(node, KernelCall) and isinstance(node.workload, _HalfKernel)


def _retyped(node: Node) -> Node:
    if not isinstance(node, KernelCall):
        return node
    workload = node.workload
    if isinstance(workload, Concat):
        workload = replace(workload, dtype=node.output.dtype)
    elif isinstance(workload, _HalfKernel):
        for name, value in (node.operands | {"output": node.output}).items():
            if value.dtype == workload.dtype:
                workload = workload.storing(name)
    return replace(node, workload=workload)
