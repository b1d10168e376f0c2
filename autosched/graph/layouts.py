"""Chooses which tensors keep their channels in blocks between kernels.

Elementwise work, concats, residuals, norms and resizes tie tensors into groups that share a layout.
Convolutions and pools take either layout on either side, so each group can be settled alone: it is
blocked if the packing that this saves outweighs the conversions that it needs.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from scipy.cluster.hierarchy import DisjointSet

from autosched.backends.registry import is_served
from autosched.devices.machine import Machine
from autosched.graph.nodes import KernelCall, Map, Node, Value
from autosched.workloads.concat import Concat
from autosched.workloads.formula import leaves
from autosched.workloads.images import ImageWorkload
from autosched.workloads.ranges import is_fixed
from autosched.workloads.tensor import BLOCKED, PLAIN
from autosched.workloads.window import Windowed

# These are costs for each element. A conversion is a pass of its own, and packing shares one.
_CONVERSION_COST = 3
_PACKING_COST = 1


@dataclass
class Ports:
    """Says how a node takes its tensors. Any that it does not name here must be plain."""

    tied: list[Value] = field(default_factory=list)  # The output, and those that share its layout.
    free: list[Value] = field(default_factory=list)  # These may come in either layout.


def ports(node: Node, machine: Machine) -> Ports:
    def blockable(value: Value) -> bool:
        is_image = len(value.shape) == 4 and value.constant is None
        return (
            is_image
            and is_fixed(*value.shape[1:])
            and value.shape[1] % machine.device.channel_block == 0
        )

    if isinstance(node, Map) and blockable(node.output):
        whole = (read.value for read in leaves(node.formula) if read.is_whole(node.output.shape))
        return Ports(tied=[node.output, *filter(blockable, whole)])
    if not isinstance(node, KernelCall):
        return Ports()
    workload = node.workload
    values = [node.output, *node.inputs]
    if isinstance(workload, Concat) and all(map(blockable, values)):
        same_images = len({value.shape[2:] for value in values}) == 1
        return Ports(tied=values if same_images else [])
    if isinstance(workload, ImageWorkload) and workload.layout == PLAIN:
        images = [node.output, *(node.operands[name] for name in workload.inputs)]
        return Ports(tied=images if all(map(blockable, images)) else [])
    if not isinstance(workload, Windowed):
        return Ports()
    found = Ports()
    data = node.operands["data"]
    if blockable(data) and is_served(with_layouts(workload, blocked_input=True), machine):
        found.free.append(data)
    if blockable(node.output) and is_served(with_layouts(workload, blocked_output=True), machine):
        found.tied += filter(blockable, (node.output, node.operands.get("residual", node.output)))
    return found


def with_layouts(
    workload: Any, *, blocked_input: bool = False, blocked_output: bool = False
) -> Windowed:
    layouts = tuple(BLOCKED if side else PLAIN for side in (blocked_input, blocked_output))
    return replace(workload, layouts=layouts)


def choose_blocked(nodes: list[Node], machine: Machine) -> set[Value]:
    groups = DisjointSet()
    saved: Counter[Value] = Counter()
    wanted_plain: set[Value] = set()
    made_freely: set[Value] = set()
    for node in nodes:
        port = ports(node, machine)
        for value in port.tied:
            groups.add(value)
            groups.merge(port.tied[0], value)
        made_freely.update(port.tied[:1])
        wanted_plain.update(v for v in node.inputs if v not in port.tied + port.free)
        if isinstance(node, KernelCall) and isinstance(node.workload, Windowed):
            for value in port.tied[:1] + port.free:
                groups.add(value)
                saved[value] += _PACKING_COST * value.size

    def gain(value: Value) -> int:
        converted = (value in wanted_plain or value not in made_freely) and not is_one_pixel(value)
        conversion_cost = _CONVERSION_COST * value.size if converted else 0
        return saved[value] - conversion_cost

    return {value for group in groups.subsets() if sum(map(gain, group)) > 0 for value in group}


def is_one_pixel(value: Value) -> bool:
    """Tells whether an image has one pixel, which makes its two layouts the same."""
    return value.shape[2:] == (1, 1)
