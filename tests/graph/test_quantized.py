"""Holds quantized models to ONNX Runtime's run of the same file, and their plans to bytes."""

from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto

from autosched.devices.host import local_machine
from autosched.errors import InputError
from autosched.graph.extract import extract_kernels
from autosched.system.onnx_runtime import onnxruntime_module
from autosched.workloads.quantized import Quantized
from tests.graph import low_precision as nets
from tests.graph.low_precision import (
    both_runs,
    byte_weights,
    float_products,
    quantized,
    round_trip,
    with_output_type,
)
from tests.models import Net
from tests.support import gpu

# A value may round the other way at a tie, and the layer after it may add a step to that.
MOST_STEPS = 2.5


def matching(path):
    result, ours, theirs = both_runs(path)
    for got, right in zip(ours, theirs, strict=True):
        assert (got.dtype, got.shape) == (right.dtype, right.shape)
        step = np.ptp(right.astype(float)) / 255
        np.testing.assert_allclose(got.astype(float), right, rtol=0, atol=MOST_STEPS * step)
    return result


def planned(path, machine=None):
    return [k.workload for k in extract_kernels(path, {}, machine or local_machine(None))]


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (nets.block_net, {"per_channel": True}),
        (nets.block_net, {"form": "QOperator", "activations": "QInt8"}),
        (nets.concat_net, {"form": "QOperator", "weights": "QUInt8"}),
        (nets.gated_net, {"form": "QOperator", "per_channel": True}),
        (nets.gemm_net, {"activations": "QInt8"}),
        (nets.gemm_net, {"form": "QOperator", "per_channel": True}),
        (nets.dense_net, {"form": "QOperator", "per_channel": True}),
        (nets.dense_net, {"form": "dynamic", "per_channel": True}),
        (nets.padded_net, {"form": "dynamic", "weights": "QUInt8"}),
        (nets.padded_net, {"form": "QOperator"}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or "-".join(map(str, value.values())),
)
def test_each_form_is_right_and_multiplies_bytes(build, options):
    assert float_products(matching(quantized(build(), **options))) == []


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("build", [nets.block_net, nets.padded_net])
def test_only_the_two_ends_of_a_model_convert(build, form):
    _, *between, _ = planned(quantized(build(), form))
    assert all(isinstance(workload, Quantized) for workload in between)
    assert not any(workload.float_tensors for workload in between)


def test_a_file_that_onnx_runtime_fused_is_right():
    onnxruntime = onnxruntime_module()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "fused.onnx"
    onnxruntime.InferenceSession(quantized(nets.dense_net(), "dynamic"), options)
    assert b"DynamicQuantizeMatMul" in Path("fused.onnx").read_bytes()
    assert float_products(matching(Path("fused.onnx"))) == []


@pytest.mark.parametrize(
    ("dtype", "code"), [(np.uint8, TensorProto.UINT8), (np.int8, TensorProto.INT8)]
)
def test_inputs_and_outputs_may_be_bytes(dtype, code):
    net = Net()
    x = net.DequantizeLinear(net.input(1, 4, 6, 6, dtype=code), 0.02, dtype(3))
    x = net.Conv(x, byte_weights(net, 8, 4, 3, 3, dtype=dtype, zero=7), pads=[1] * 4)
    y = net.QuantizeLinear(x, 0.1, dtype(9))
    path = with_output_type(net.save(y, net.MaxPool(y, kernel_shape=[2, 2])), code)
    assert float_products(matching(path)) == []


def test_weights_that_training_left_in_float_become_bytes():
    net = Net()
    scales = np.linspace(0.003, 0.006, 8)
    weights = round_trip(net, net.weights(8, 4, 3, 3), scales, [0] * 8, np.int8, axis=0)
    x = net.Conv(round_trip(net, net.input(1, 4, 6, 6)), weights, net.weights(8))
    path = net.save(round_trip(net, net.Relu(net.batch_norm(x, 8)), zero=0, dtype=np.int8))
    assert float_products(matching(path)) == []


def test_zero_points_that_no_byte_spans_fall_back_to_float():
    net = Net()
    codes = net.rng.integers(0, 256, (8, 8), np.uint8)
    zeros = np.array([0, 255] * 4, np.uint8)
    weights = net.DequantizeLinear(codes, np.full(8, 0.01, np.float32), zeros, axis=0)
    path = net.save(net.MatMul(round_trip(net, net.input(3, 8)), weights))
    assert len(float_products(matching(path))) == 1


def test_dynamic_convolutions_of_opset_10_are_right():
    net = Net()
    path = net.save(net.conv(net.input(1, 4, 6, 6), 4, 8), opset=10)
    matching(quantized(path, "dynamic", weights="QUInt8"))


def test_a_scale_for_each_row_is_refused():
    net = Net()
    rows = np.linspace(0.01, 0.05, 8, dtype=np.float32), np.zeros(8, np.uint8)
    x, steps = net.input(8, 8, dtype=TensorProto.UINT8), (0.1, np.uint8(128))
    product = net.QLinearMatMul(x, *rows, np.ones((8, 8), np.uint8), *steps, *steps)
    with pytest.raises(InputError, match=r"operator QLinearMatMul.*`autosched quantize`"):
        planned(with_output_type(net.save(product), TensorProto.UINT8))


def test_a_gpu_multiplies_in_float():
    products = [w for w in planned(quantized(nets.block_net()), gpu()) if not w.memory_bound]
    assert [workload.precision for workload in products] == ["float32"] * 4
