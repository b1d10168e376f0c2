"""An ONNX model's kernel list."""

from pathlib import Path

from autosched.devices.machine import Machine
from autosched.graph.onnx_file import Shapes, load_model
from autosched.graph.onnx_import import to_relax
from autosched.graph.plan import count_workloads, plan_module, prepare_module
from autosched.workloads.kernel_list import ListedKernel


def extract_kernels(path: Path, shapes: Shapes, machine: Machine) -> list[ListedKernel]:
    module = prepare_module(to_relax(path, load_model(path, shapes)))
    counts = count_workloads(plan_module(module, machine))
    return [ListedKernel(w, count, f"{path}, {w.name}") for w, count in counts.items()]
