"""Finds the first node that a library gets wrong, by compiling ever closer cuts of the model.

A cut keeps the fusions and schedules before it. Making every tensor an output would undo them,
and with them some of the faults.
"""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper

from autosched.compile.guard.reference import Reference
from autosched.compile.guard.sample import Arrays
from autosched.graph.onnx import walk as onnx_graph

# Compiles a model, and returns its outputs for the inputs.
CompileAndRun = Callable[[onnx.ModelProto, Arrays], list[np.ndarray]]

_MOST_FAILED_CUTS = 8


def first_wrong_node(
    model: onnx.ModelProto, inputs: Arrays, run: CompileAndRun, tolerance: float
) -> onnx.NodeProto | None:
    """Returns a node whose cut is wrong while the one before is right, if one can be found."""
    nodes = onnx_graph.in_order(model.graph)
    sources = onnx_graph.input_sources(model.graph)
    untried = [n for n, node in enumerate(nodes) if sources.keys() & set(node.output)]
    failed = 0
    wrong = None
    while untried and failed < _MOST_FAILED_CUTS:
        middle = untried[len(untried) // 2]
        try:
            is_wrong = _is_wrong(_cut_after(model, middle), inputs, run, tolerance)
        except Exception:  # Not every tensor can be the output of a library.
            failed += 1
            untried = [number for number in untried if number != middle]
            continue
        if is_wrong:
            wrong = middle
            untried = [number for number in untried if number < middle]
        else:
            untried = [number for number in untried if number > middle]
    if wrong is None or untried:
        return None
    if nodes[wrong].op_type == "If":
        inlined = _with_branch_inlined(model, wrong, inputs)
        return first_wrong_node(inlined, inputs, run, tolerance) or nodes[wrong]
    return nodes[wrong]


def _is_wrong(model: onnx.ModelProto, inputs: Arrays, run: CompileAndRun, tolerance: float) -> bool:
    reference = Reference(model, threads=1)
    expected = reference.run(inputs)
    for entry, array in zip(model.graph.output, expected, strict=True):
        entry.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    return bool(reference.judge(inputs, run(model, inputs), expected, tolerance).mismatch)


def _cut_after(model: onnx.ModelProto, last: int) -> onnx.ModelProto:
    """Returns the model up to a node, with all that the rest of it needs as outputs."""
    nodes = onnx_graph.in_order(model.graph)
    sources = onnx_graph.input_sources(model.graph)
    kept, rest = nodes[: last + 1], nodes[last + 1 :]
    needed = {entry.name for entry in model.graph.output}.union(*map(onnx_graph.reads, rest))
    outputs = [name for node in kept for name in node.output if name in needed and name in sources]
    return _model_of(model, kept, outputs)


def _with_branch_inlined(model: onnx.ModelProto, number: int, inputs: Arrays) -> onnx.ModelProto:
    """Returns the model up to an If, with the nodes of the branch that it takes in its place."""
    *before, node = onnx_graph.in_order(model.graph)[: number + 1]
    (condition,) = Reference(_model_of(model, before, [node.input[0]]), threads=1).run(inputs)
    branch = onnx_graph.subgraphs(node)["then_branch" if condition.item() else "else_branch"]
    inlined = _model_of(model, [*before, *branch.node], [entry.name for entry in branch.output])
    inlined.graph.initializer.extend(branch.initializer)
    return inlined


def _model_of(
    model: onnx.ModelProto, nodes: list[onnx.NodeProto], outputs: list[str]
) -> onnx.ModelProto:
    read = set(outputs).union(*map(onnx_graph.reads, nodes))
    weights = [tensor for tensor in model.graph.initializer if tensor.name in read]
    graph = helper.make_graph(nodes, "cut", model.graph.input, onnx_graph.untyped(outputs), weights)
    return onnx_graph.with_graph(model, graph)
