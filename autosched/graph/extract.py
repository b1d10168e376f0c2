"""Extracts the kernel list of an ONNX model."""

from pathlib import Path

from autosched.devices.machine import Machine
from autosched.graph.kernels import find_kernels
from autosched.graph.onnx.file import Shapes, load_model
from autosched.graph.onnx.importer import import_model
from autosched.graph.onnx.origins import served_nodes
from autosched.graph.plan import count_workloads
from autosched.workloads.kernel_list import ListedKernel


def extract_kernels(path: Path, shapes: Shapes, machine: Machine) -> list[ListedKernel]:
    model = load_model(path, shapes)
    module, tensors = import_model(path, model)
    kernels = find_kernels(module, machine)
    nodes = served_nodes(model.graph, tensors, kernels.plans)
    layers = count_workloads(kernels.plans, layers=True)
    return [
        ListedKernel(w, count, f"{path}, {w.name}", nodes.get(w, ()), layers.get(w))
        for w, count in kernels.counts.items()
    ]
