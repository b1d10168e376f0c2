"""Builds a rewritten module."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from autosched.backends.models import ModelBuilder
from autosched.compile.launch_graph import graph_obstacle, in_one_graph
from autosched.devices.host import usable_cores


def build_model(module: Any, builder: ModelBuilder) -> Any:
    # TVM's memory plan lets a branch use storage that only the other one allocates.
    skipped = ["StaticPlanBlockMemory"] if _allocates_in_branches(module) else []
    wants_graph = builder.has_graphs and not graph_obstacle(module)
    if wants_graph:
        module = in_one_graph(module, builder.copying_stage)
    options = {"relax.backend.use_cuda_graph": wants_graph}
    with tvm.transform.PassContext(disabled_pass=skipped, config=options):
        return builder.build(module)


def _allocates_in_branches(module: Any) -> bool:
    """Tells whether a branch computes a tensor. Those of a loop only call other functions."""
    found: list[Any] = []
    for function in module.functions.values():
        if isinstance(function, relax.Function):
            found += _parts(function, relax.If)
    branches = [branch for choice in found for branch in (choice.true_branch, choice.false_branch)]
    calls = [call for branch in branches for call in _parts(branch, relax.Call)]
    return any(isinstance(call.op, tvm.ir.Op) for call in calls)


def _parts(expression: Any, kind: type) -> list[Any]:
    found: list[Any] = []

    def collect(part: Any) -> None:
        if isinstance(part, kind):
            found.append(part)

    relax.analysis.post_order_visit(expression, collect)
    return found


@dataclass(frozen=True)
class Build:
    """Holds a built model twice over, with the machine code shared.

    A virtual machine marks each constant of its executable with a memory scope. A library saved
    after that prints a warning for each of them whenever it is loaded.
    """

    to_save: Any
    to_run: Any


def build_models(modules: Mapping[str, Any], builder: ModelBuilder) -> dict[str, Build]:
    """Builds side by side, and down to machine code, which TVM puts off until the first call."""

    def build(module: Any) -> Build:
        executable = build_model(module, builder)
        copy = _copy_of(executable)
        builder.finish_machine_code(copy)
        return Build(to_save=executable, to_run=copy)

    with ThreadPoolExecutor(usable_cores()) as threads:
        return dict(zip(modules, threads.map(build, modules.values()), strict=True))


def _copy_of(executable: Any) -> Any:
    load = tvm.get_global_func("ffi.Module.load_from_file.relax.VMExecutable")
    with os.fdopen(os.memfd_create("executable")) as in_memory:
        path = f"/proc/self/fd/{in_memory.fileno()}"
        executable.mod.write_to_file(path)
        copy = load(path)
    for kernels in executable.mod.imports:
        copy.import_module(kernels)
    return copy
