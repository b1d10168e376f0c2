"""Finds out whether a difference from ONNX Runtime is the library's fault.

ONNX Runtime rounds too. Its long sums drift, and at a tie or a boundary its last bit decides the
result. These tests are slow, so they run only after a value has failed.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from autosched.compile.guard.comparison import relative_errors
from autosched.compile.guard.sample import Arrays
from autosched.graph.onnx import walk as onnx_graph
from autosched.system.onnx_runtime import open_session

_LONG_SUMS = {
    *("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum"),
    *("ReduceLogSumExp", "GlobalAveragePool", "CumSum", "Softmax", "LogSoftmax", "MatMul", "Gemm"),
    *("Einsum", "InstanceNormalization", "LayerNormalization", "GroupNormalization"),
    *("RMSNormalization", "LpNormalization", "MeanVarianceNormalization"),
}
_LONG_WINDOW = 1024  # ONNX's reference pools in Python, so it is spared the short windows.
_MOST_DRIFT = 0.1  # Beyond this, the two references disagree on more than rounding.
# These only move, pick or compare values, so every right implementation gives the same bits.
_EXACT = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Split"),
    *("Slice", "Pad", "Tile", "Expand", "Gather", "GatherElements", "GatherND", "Where", "If"),
    *("DepthToSpace", "SpaceToDepth", "Trilu", "OneHot", "Dropout", "Cast", "CastLike", "Abs"),
    *("Neg", "Sign", "Floor", "Ceil", "Round", "Relu", "Clip", "Max", "Min", "TopK", "Hardmax"),
    *("MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "Mod", "ThresholdedRelu"),
}
# ONNX does not say what these make of a NaN, and right implementations differ.
_UNDEFINED_ON_NAN = {
    *("Conv", "ConvTranspose", "Resize", "MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin"),
    *("ArgMax", "ArgMin", "TopK", "Hardmax", "Softmax", "LogSoftmax", "Relu", "Clip", "Cast"),
    *("Sign", "HardSigmoid", "LSTM"),
}


@dataclass(frozen=True)
class PreciseRun:
    outputs: list[np.ndarray]
    has_long_sums: bool
    undefined_at: onnx.NodeProto | None  # The first node that met a NaN and has no rule for it.


def run_precisely(model: onnx.ModelProto, inputs: Arrays) -> PreciseRun:
    """Runs the model node by node in ONNX Runtime, but takes its long sums in float64."""
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    values |= inputs
    undefined_at = None
    for node in onnx_graph.in_order(model.graph):
        operands = {name: values[name] for name in onnx_graph.reads(node) if name in values}
        if undefined_at is None and _is_undefined(node, operands):
            undefined_at = node
        alone = _model_of(node, operands, model)
        session = open_session(alone.SerializeToString(), threads=1, quiet=True)
        results = session.run(None, operands)
        if _is_long_sum(node):
            results = _in_float64(alone, operands, results)
        values |= zip(filter(None, node.output), results, strict=True)
    return PreciseRun(
        outputs=[values[entry.name] for entry in model.graph.output],
        has_long_sums=any(map(_is_long_sum, model.graph.node)),
        undefined_at=undefined_at,
    )


def _is_undefined(node: onnx.NodeProto, operands: Arrays) -> bool:
    return node.op_type in _UNDEFINED_ON_NAN and any(np.isnan(x).any() for x in operands.values())


def _is_long_sum(node: onnx.NodeProto) -> bool:
    if node.op_type == "AveragePool":
        return math.prod(helper.get_node_attr_value(node, "kernel_shape")) >= _LONG_WINDOW
    return node.op_type in _LONG_SUMS


def _model_of(node: onnx.NodeProto, operands: Arrays, model: onnx.ModelProto) -> onnx.ModelProto:
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in operands.items()
    ]
    outputs = onnx_graph.untyped(filter(None, node.output))
    return onnx_graph.with_graph(model, helper.make_graph([node], "node", inputs, outputs))


def _in_float64(
    model: onnx.ModelProto, operands: Arrays, rounded: list[np.ndarray]
) -> list[np.ndarray]:
    """Returns the results of ONNX's own reference, or `rounded` where that cannot be trusted."""
    from onnx.reference import ReferenceEvaluator

    wide = {n: x.astype(np.float64) if x.dtype == np.float32 else x for n, x in operands.items()}
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(model).run(None, wide)
            precise = [np.asarray(x, y.dtype) for x, y in zip(results, rounded, strict=True)]
    except Exception:  # It lacks some forms of operators, and fails on them in many ways.
        return rounded
    agree = all(
        x.shape == y.shape and relative_errors(x, y).max(initial=0) <= _MOST_DRIFT
        for x, y in zip(precise, rounded, strict=True)
    )
    return precise if agree else rounded


def jittered_runs(
    model: onnx.ModelProto, inputs: Arrays, jitter: float
) -> Iterator[list[np.ndarray]]:
    """Yields the outputs of run after run in which every inexact node is off by up to `jitter`."""
    noisy = onnx.shape_inference.infer_shapes(model)
    graphs = list(onnx_graph.all_graphs(noisy.graph))
    varying = onnx_graph.input_sources(noisy.graph)
    floats = {
        entry.name
        for graph in graphs
        for entry in (*graph.input, *graph.value_info, *graph.output)
        if entry.name in varying and entry.type.tensor_type.elem_type == TensorProto.FLOAT
    }
    seeds = count()
    for graph in reversed(graphs):  # A graph is copied when the one around it is rewritten.
        nodes = [new for node in graph.node for new in _jittered(node, floats, jitter, seeds)]
        graph.ClearField("node")
        graph.node.extend(nodes)
    session = open_session(noisy.SerializeToString(), threads=1, quiet=True)
    while True:
        yield session.run(None, inputs)


def _jittered(
    node: onnx.NodeProto, floats: set[str], jitter: float, seeds: Iterator[int]
) -> list[onnx.NodeProto]:
    """Returns the node between noise on its first operand and noise on its result."""

    def noise(source: str, result: str) -> list[onnx.NodeProto]:
        seed = next(seeds)
        factor = f"autosched.jitter.{seed}"
        return [
            helper.make_node(
                "RandomUniformLike",
                [source],
                [factor],
                low=1 - jitter,
                high=1 + jitter,
                seed=float(seed),
            ),
            helper.make_node("Mul", [source, factor], [result]),
        ]

    if node.op_type in _EXACT or node.output[0] not in floats:
        return [node]
    operand, result = node.input[0], node.output[0]
    before = []
    if operand in floats:
        node.input[0] = f"autosched.operand.{next(seeds)}"
        before = noise(operand, node.input[0])
    node.output[0] = f"autosched.result.{next(seeds)}"
    return [*before, node, *noise(node.output[0], result)]
