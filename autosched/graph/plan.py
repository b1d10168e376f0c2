"""Turns a Relax block into the kernels that will run, each with its workload.

The plan depends on the model and the device alone. So tuning and compiling find the same
workloads, and no record in the DB can change a key.
"""

from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any

from tvm import relax

from autosched.backends.registry import backend_of, is_served
from autosched.devices.machine import Machine
from autosched.graph import fusion
from autosched.graph.attention import fuse_attention, has_fused_attention
from autosched.graph.channels_last import keep_channels_last
from autosched.graph.epilogues import fuse_epilogues
from autosched.graph.half_precision import multiply_in_half, store_in_half
from autosched.graph.image_fusion import fuse_into_images
from autosched.graph.layouts import choose_blocked, is_one_pixel, ports, with_layouts
from autosched.graph.nodes import Export, KernelCall, Map, Node, Reshape, Value, row_major, runs_of
from autosched.graph.quantization import move_onto_bytes
from autosched.graph.reader import read_block
from autosched.graph.requantization import fuse_requantization
from autosched.graph.row_norms import fuse_row_norms
from autosched.graph.symbols import Symbols
from autosched.workloads.attention import Attention, Bfloat16Attention
from autosched.workloads.base import Workload
from autosched.workloads.elementwise import Elementwise, View
from autosched.workloads.formula import as_steps, leaves
from autosched.workloads.half_precision import HALF_PRECISIONS, Bfloat16
from autosched.workloads.images import ImageWorkload
from autosched.workloads.stand_ins import has_fixed_sizes, stand_ins
from autosched.workloads.tensor import BLOCKED, Shape
from autosched.workloads.window import Windowed


def prepare_module(module: Any) -> Any:
    for transform in (
        relax.transform.ConvertToDataflow(min_size=1),
        relax.transform.CanonicalizeBindings(),
        relax.transform.DeadCodeElimination(),
    ):
        module = transform(module)
    return module


def plan_module(
    module: Any, machine: Machine, only: Container[Any] | None = None
) -> dict[Any, list[Node]]:
    """Returns the nodes of each dataflow block of a prepared module.

    With `only`, the bindings of all other variables are left to TVM.
    """
    serves_ranges = backend_of(machine).serves_ranges
    plans = {}
    for function in _functions(module):
        symbols = Symbols.of_function(function) if serves_ranges else Symbols([])
        for block in _blocks(function):
            plans[block] = _plan_served(block, symbols, machine, only)
            for call in _calls(plans[block]):
                call.runs = runs_of(function)
    return plans


def _functions(module: Any) -> list[Any]:
    named = sorted(module.functions_items(), key=lambda item: item[0].name_hint)
    return [function for _, function in named if isinstance(function, relax.Function)]


def _blocks(function: Any) -> list[Any]:
    blocks: list[Any] = []

    def collect(expression: Any) -> None:
        if isinstance(expression, relax.SeqExpr):
            blocks.extend(b for b in expression.blocks if isinstance(b, relax.DataflowBlock))

    relax.analysis.post_order_visit(function, collect)
    return blocks


def count_workloads(plans: dict[Any, list[Node]], *, layers: bool = False) -> Counter[Workload]:
    """Counts the calls of each workload, in order of first use. A ranged one has stand-ins.

    Among the `layers`, a call in a loop counts once.
    """
    counts = Counter[Workload]()
    for call in _calls(node for plan in plans.values() for node in plan):
        counts.update(dict.fromkeys(stand_ins(call.workload), 1 if layers else call.runs))
    return counts


def smaller_stand_ins(plans: dict[Any, list[Node]]) -> set[Workload]:
    """Returns the stand-ins that no call runs at the sizes at which a model is timed."""
    calls = _calls(node for plan in plans.values() for node in plan)
    return count_workloads(plans).keys() - {stand_ins(call.workload)[-1] for call in calls}


def _calls(nodes: Iterable[Node]) -> list[KernelCall]:
    return [node for node in nodes if isinstance(node, KernelCall)]


def _plan_served(
    block: Any, symbols: Symbols, machine: Machine, only: Container[Any] | None
) -> list[Node]:
    """Plans a block, and leaves to TVM each operator whose ranged kernel no template serves.

    That shows only in a plan, since a product that no template takes may be a part of attention.
    """
    left: set[Any] = set()

    def is_wanted(variable: Any) -> bool:
        return (only is None or variable in only) and variable not in left

    while True:
        nodes = _plan_nodes(read_block(block, symbols, machine, is_wanted), machine)
        ranged = (call for call in _calls(nodes) if not has_fixed_sizes(call.workload))
        unserved = {call.output.origin for call in ranged if not is_served(call.workload, machine)}
        if not unserved:
            return nodes
        assert not unserved <= left
        left |= unserved


def _plan_nodes(nodes: list[Node], machine: Machine) -> list[Node]:
    half = HALF_PRECISIONS.get(machine.precision.products)
    nodes = move_onto_bytes(nodes)
    if has_fused_attention(machine):
        nodes = fuse_attention(nodes, Bfloat16Attention if half is Bfloat16 else Attention)
    nodes = fuse_row_norms(nodes, machine)
    nodes = fuse_epilogues(nodes)
    nodes = fuse_into_images(nodes)
    nodes = fuse_requantization(nodes)
    if half:
        nodes = multiply_in_half(nodes, half, machine)
    nodes = keep_channels_last(nodes)
    nodes = fusion.fuse_maps(nodes)
    nodes = fusion.drop_copies(nodes)
    if half:
        nodes = store_in_half(nodes, half.dtype)
    placer = _Placer(choose_blocked(nodes, machine), machine)
    for node in nodes:
        placer.place(node)
    return placer.nodes


class _Placer:
    """Fixes each node's layouts, turns maps into kernels, and adds the conversions."""

    def __init__(self, blocked: set[Value], machine: Machine) -> None:
        self.nodes: list[Node] = []
        self._blocked = blocked
        self._machine = machine
        self._block = machine.device.channel_block
        self._made_blocked: set[Value] = set()
        self._converted: dict[Value, Value] = {}

    def place(self, node: Node) -> None:
        port = ports(node, self._machine)
        blocked = bool(port.tied) and port.tied[0] in self._blocked
        if isinstance(node, Map):
            node = self._kernel_of(node, blocked)
        elif isinstance(node, KernelCall):
            workload = node.workload
            sides = {name: blocked and v in port.tied for name, v in node.operands.items()}
            if isinstance(workload, Windowed):
                sides["data"] = any(value in self._blocked for value in port.free)
                sides |= dict.fromkeys(workload.constants, False)
                workload = with_layouts(
                    workload, blocked_input=sides["data"], blocked_output=blocked
                )
            elif isinstance(workload, ImageWorkload) and blocked:
                workload = replace(workload, layout=BLOCKED)
            operands = {name: self._in_layout(v, sides[name]) for name, v in node.operands.items()}
            node = KernelCall(node.output, workload, operands)
        elif isinstance(node, Reshape):
            node = replace(node, source=self._in_layout(node.source, blocked=False))
        elif isinstance(node, Export):
            plain = [self._in_layout(value, blocked=False) for value in node.inputs]
            node = replace(node, values=plain if isinstance(node.values, list) else plain[0])
        if blocked:
            self._made_blocked.add(port.tied[0])
        self.nodes.append(node)

    def _in_layout(self, value: Value, blocked: bool) -> Value:
        """Returns the value in the wanted layout, and adds a conversion if it needs one."""
        if (value in self._made_blocked) == blocked or is_one_pixel(value):
            return value
        if value not in self._converted:
            batch, channels, height, width = value.shape
            blocks = batch * channels // self._block
            pixels = height * width
            rows, columns = (self._block, pixels) if blocked else (pixels, self._block)
            view = View(
                value.size, offset=0, strides=(rows * columns, 1, columns), dtype=value.dtype
            )
            self._converted[value] = Value(value.shape, value.dtype)
            swap = Elementwise((blocks, columns, rows), (view,), output_type=value.dtype)
            self.nodes.append(KernelCall(self._converted[value], swap, {"x0": value}))
        return self._converted[value]

    def _kernel_of(self, node: Map, blocked: bool) -> KernelCall:
        shape: Shape = node.output.shape
        if blocked:
            shape = (shape[0], shape[1] // self._block, *shape[2:], self._block)
        reads = list(dict.fromkeys(leaves(node.formula)))
        views = []
        operands = []
        for read in reads:
            offset, strides = read.walk(len(node.output.shape))
            tied = blocked and read.is_whole(node.output.shape) and read.value.constant is None
            if tied:
                strides = row_major(shape)
            elif blocked:
                strides = [strides[0], strides[1] * self._block, *strides[2:], strides[1]]
            views.append(View(read.value.size, offset, tuple(strides), read.value.dtype))
            operands.append(self._in_layout(read.value, tied))
        workload = Elementwise(
            shape, tuple(views), as_steps(node.formula, reads), node.output.dtype
        )
        return KernelCall(node.output, workload, dict(zip(workload.inputs, operands, strict=True)))
