"""Keeps images with their channels last, from one low-precision kernel to the next.

Such an image has a twin of shape NHWC. The map back to NCHW is always added, and is then either
inlined into the maps that read it, or dropped since nothing does.
"""

import math
from dataclasses import replace

from autosched.graph.nodes import (
    Axis,
    KernelCall,
    Map,
    Node,
    Read,
    Reshape,
    Value,
    without_dead_nodes,
)
from autosched.workloads.concat import Concat
from autosched.workloads.formula import leaves, substitute
from autosched.workloads.images import ImageWorkload
from autosched.workloads.low_precision import LowPrecision
from autosched.workloads.tensor import CHANNELS_LAST
from autosched.workloads.window import Windowed

_NHWC = (0, 2, 3, 1)  # The axis of NCHW that each axis of a twin is.
_NCHW = (0, 3, 1, 2)


def keep_channels_last(nodes: list[Node]) -> list[Node]:
    twins = _Twins()
    for node in nodes:
        twins.add(node)
    return without_dead_nodes(twins.nodes)


class _Twins:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._twins: dict[Value, Value] = {}
        self._born_twins: set[Value] = set()  # The values whose twin is what gets computed.

    def add(self, node: Node) -> None:
        twin = self._twin_node(node)
        if twin is None:
            self.nodes.append(node)
            return
        assert node.output
        self._twins[node.output] = twin.output
        self._born_twins.add(node.output)
        self.nodes += [twin, _transposing(twin.output, node.output, _NCHW)]

    def _twin_node(self, node: Node) -> Map | KernelCall | None:
        if not isinstance(node, Map | KernelCall) or len(node.output.shape) != len(_NHWC):
            return None
        if isinstance(node, Map):
            return self._twin_map(node)
        workload = node.workload
        if isinstance(workload, Concat) and self._born_twins.intersection(node.inputs):
            return self._twin_concat(node, workload)
        if isinstance(workload, ImageWorkload) and node.operands["data"] in self._born_twins:
            images = {name: self._twin(node.operands[name]) for name in workload.inputs}
            workload = replace(workload, layout=CHANNELS_LAST)
            return KernelCall(_new_twin(node.output), workload, node.operands | images)
        if not (isinstance(workload, LowPrecision) and isinstance(workload.operation, Windowed)):
            return None
        operation = replace(workload.operation, layouts=(CHANNELS_LAST, CHANNELS_LAST))
        # A constant is packed ahead of time, from NCHW.
        varying = (name for name in workload.inputs if node.operands[name].constant is None)
        operands = node.operands | {name: self._twin(node.operands[name]) for name in varying}
        return KernelCall(_new_twin(node.output), replace(workload, operation=operation), operands)

    def _twin_map(self, node: Map) -> Map | None:
        reads = (read for read in leaves(node.formula) if read.value in self._born_twins)
        if not any(read.axes[1].follows == 1 for read in reads):
            return None

        def turned(read: Read) -> Read:
            axes = (
                axis if axis.follows is None else replace(axis, follows=_NCHW[axis.follows])
                for axis in read.axes
            )
            return Read(read.value, tuple(axes))

        return Map(_new_twin(node.output), substitute(node.formula, turned))

    def _twin_concat(self, node: KernelCall, concat: Concat) -> KernelCall:
        output = _new_twin(node.output)
        parts = {name: self._twin(part) for name, part in node.operands.items()}
        sizes = zip(output.shape, parts["x0"].shape, strict=True)
        axis = [whole == part for whole, part in sizes].index(False)
        rows = math.prod(output.shape[:axis])
        widths = tuple(part.size // rows for part in parts.values())
        return KernelCall(output, replace(concat, rows=rows, widths=widths), parts)

    def _twin(self, value: Value) -> Value:
        if value not in self._twins:
            self._twins[value] = _new_twin(value)
            self.nodes.append(_transposing(value, self._twins[value], _NHWC))
        return self._twins[value]


def _new_twin(value: Value) -> Value:
    return Value(tuple(value.shape[axis] for axis in _NHWC), value.dtype, origin=value.origin)


def _transposing(source: Value, output: Value, order: tuple[int, ...]) -> Map | Reshape:
    """Returns the node that gives `output`, whose axes are the source's in this order."""
    long_axes = [axis for axis in order if source.shape[axis] > 1]
    if long_axes == sorted(long_axes) and source.constant is None:
        return Reshape(output, source)
    axes = (
        Axis(order.index(axis)) if size > 1 else Axis() for axis, size in enumerate(source.shape)
    )
    return Map(output, Read(source, tuple(axes)))
