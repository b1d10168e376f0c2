"""Traces each kernel back to the nodes of the user's ONNX file that it serves."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import onnx

from autosched.graph.nodes import Foreign, KernelCall, Node
from autosched.graph.onnx.walk import all_nodes, input_sources
from autosched.workloads.base import Workload


def served_nodes(
    graph: onnx.GraphProto, tensors: Mapping[str, str], plans: Mapping[Any, list[Node]]
) -> dict[Workload, tuple[str, ...]]:
    """Returns the names of each workload's nodes, in the file's order.

    `tensors` has the ONNX tensor of each Relax variable that stands for one, by its name.
    """
    results, stored = defaultdict(set), set()
    for block, plan in plans.items():
        leads_to = _tensor_led_to(block, tensors)
        for node in plan:
            if isinstance(node, Foreign):
                stored.add(leads_to.get(node.binding.var))
            elif isinstance(node, KernelCall) and (tensor := leads_to.get(node.output.origin)):
                stored.add(tensor)
                results[node.workload].add(tensor)
    varying = input_sources(graph)  # All other nodes are folded.
    nodes = [node for node in all_nodes(graph) if varying.keys() & set(node.output)]
    writers = {name: number for number, node in enumerate(nodes) for name in node.output}
    served = {}
    for workload, own in results.items():
        found, waiting = set(), list(own)
        while waiting:
            if (number := writers.get(waiting.pop())) is not None and number not in found:
                found.add(number)
                waiting += set(nodes[number].input) - stored
        served[workload] = tuple(_name(nodes[number]) for number in sorted(found))
    return served


def _tensor_led_to(block: Any, tensors: Mapping[str, str]) -> dict[Any, str | None]:
    """The steps of a node come right before the variable that stands for its output."""
    tensor, found = None, {}
    for binding in reversed(block.bindings):
        found[binding.var] = tensor = tensors.get(binding.var.name, tensor)
    return found


def _name(node: onnx.NodeProto) -> str:
    return node.name or f"{node.op_type} to {next(filter(None, node.output))}"
