"""Folds a graph's maps into each other."""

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
from autosched.workloads.formula import Formula, count_steps, leaves, substitute

# Past this many reads, a formula runs out of registers and gains nothing.
_MOST_READS = 16
# Past this many steps, a pass over memory is cheap beside them. The limit keeps the work of
# planning and building a chain in step with its length.
_MOST_STEPS = 48


def fuse_maps(nodes: list[Node]) -> list[Node]:
    """Returns the nodes, with maps inlined into the maps that read them.

    A view goes into every map that reads it. Arithmetic goes only where it is done once.
    """
    uses = use_counts(nodes)
    maps: dict[Value, Map] = {}
    for node in nodes:
        if not isinstance(node, Map):
            continue
        for value in node.inputs:
            producer = maps.get(value)
            if producer is None:
                continue
            is_view = isinstance(producer.formula, Read)
            is_done_once = uses[value] == 1 and node.output.size <= value.size
            if not (is_view or is_done_once):
                continue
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
    """Returns the nodes, with kernels reading past the maps that only copy a value.

    Views can cancel, as a transpose to NHWC does with the one back. They then cost nothing.
    """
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
