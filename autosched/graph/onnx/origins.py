"""Traces each kernel back to the nodes of the user's ONNX file that it serves."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import onnx

from autosched.graph.nodes import Foreign, KernelCall, Node
from autosched.graph.onnx.walk import all_nodes, input_sources
from autosched.workloads.base import Workload
from autosched.workloads.stand_ins import stand_ins


def served_nodes(
    graph: onnx.GraphProto, tensors: Mapping[str, str], plans: Mapping[Any, list[Node]]
) -> dict[Workload, tuple[str, ...]]:
    """Returns the names of each workload's nodes, in the file's order.

    `tensors` has the ONNX tensor of each Relax variable that stands for one, by its name.
    """
    results = defaultdict(set)
    stored = set()
    for block, plan in plans.items():
        leads_to = _tensor_led_to(block, tensors)
        for node in plan:
            if isinstance(node, Foreign):
                stored.add(leads_to.get(node.binding.var))
            elif isinstance(node, KernelCall):
                tensor = leads_to.get(node.output.origin)
                if tensor:
                    stored.add(tensor)
                    for workload in stand_ins(node.workload):
                        results[workload].add(tensor)
    varying = input_sources(graph)  # All other nodes are folded.
    nodes = [node for node in all_nodes(graph) if varying.keys() & set(node.output)]
    writers = {name: number for number, node in enumerate(nodes) for name in node.output}
    served = {}
    for workload, own in results.items():
        found = set()
        waiting = list(own)
        while waiting:
            number = writers.get(waiting.pop())
            if number is not None and number not in found:
                found.add(number)
                waiting += set(nodes[number].input) - stored
        served[workload] = tuple(_name(nodes[number]) for number in sorted(found))
    return served


def _tensor_led_to(block: Any, tensors: Mapping[str, str]) -> dict[Any, str | None]:
    """Returns the ONNX tensor that each variable of a block is a step towards.

    The steps of a node come right before the variable that stands for its output.
    """
    found = {}
    tensor = None
    for binding in reversed(block.bindings):
        tensor = tensors.get(binding.var.name, tensor)
        found[binding.var] = tensor
    return found


def _name(node: onnx.NodeProto) -> str:
    return node.name or f"{node.op_type} to {next(filter(None, node.output))}"
