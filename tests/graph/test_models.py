"""Each model is compiled, run, and compared with ONNX Runtime by `checked`."""

import importlib

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto
from onnx.backend.test.case import node as conformance

from autosched.compile.guard import Running
from autosched.compile.library import build_model
from autosched.devices.host import detect_cpu
from autosched.workloads.lines import parse_line
from tests.models import Net, checked, residual_net, rewritten


def ops(result):
    return sorted(workload.op for workload in result.counts.elements())


def test_a_residual_net_fuses_and_stays_blocked():
    result = checked(residual_net())
    assert ops(result) == ["conv2d"] * 3 + ["dense", "pool2d", "pool2d"]
    stem, _, block, *_ = result.counts
    assert stem.line.endswith("|l+nchw_nchwc|e+bias_relu")
    assert block.line.endswith("|l+nchwc_nchwc|e+bias_add_relu")
    assert result.counts[block] == 2
    assert not result.generic


def test_mobile_blocks():
    net = Net()
    x = net.conv(net.input(2, 3, 17, 17), 3, 16, strides=[2, 2], auto_pad="SAME_LOWER")
    wide = net.Clip(net.conv(x, 16, 32, 1), 0.0, 6.0)
    wide = net.Clip(net.conv(wide, 32, 32, group=32), 0.0, 0.5)
    gate = net.Sigmoid(net.conv(net.GlobalAveragePool(wide), 32, 32, 1))
    result = checked(net.save(net.Add(net.conv(net.Mul(wide, gate), 32, 16, 1), x), gate))
    assert any(w.line.endswith("g+32|l+nchwc_nchwc|e+bias_clip_0.0_0.5") for w in result.counts)
    assert not result.generic


def test_branches_shuffles_and_odd_channels():
    net = Net()
    x = net.conv(net.input(1, 5, 13, 13), 5, 16)
    pooled = net.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4)
    x = net.Concat(net.conv(x, 16, 32, 1), pooled, x, axis=1)
    x = net.conv(net.Relu(net.batch_norm(x, 64)), 64, 18, group=2)
    x = net.Transpose(net.Reshape(x, [1, 2, 9, 13, 13]), perm=[0, 2, 1, 3, 4])
    x = net.conv(net.Reshape(x, [1, 18, 13, 13]), 18, 18, group=18, strides=[2, 2])
    x = net.MaxPool(net.LRN(x, size=5), kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    assert "concat" in ops(checked(net.save(net.Softmax(x, axis=1))))


def test_nhwc_transposes_cost_nothing_inside_the_model():
    net = Net()
    x = net.input(1, 12, 12, 16)
    for _ in range(3):
        y = net.conv(net.Transpose(x, perm=[0, 3, 1, 2]), 16, 16, auto_pad="SAME_UPPER")
        x = net.Relu(net.Add(net.Transpose(y, perm=[0, 2, 3, 1]), net.weights(16)))
    result = checked(net.save(net.ReduceMean(x, [1, 2], keepdims=0)))
    assert ops(result) == ["conv2d"] * 3 + ["elementwise", "pool2d"]


def test_attention():
    net = Net()
    x = net.Gather(net.weights(5, 24), net.input(2, 11, dtype=TensorProto.INT64))

    def heads(order):
        projected = net.Add(net.MatMul(x, net.weights(24, 24)), net.weights(24))
        return net.Transpose(net.Reshape(projected, [2, 11, 3, 8]), perm=order)

    scores = net.Div(net.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), 0.5)
    mixed = net.MatMul(net.Softmax(scores), heads([0, 2, 1, 3]))
    y = net.Add(net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [2, 11, 24]), x)
    y = net.LayerNormalization(y, net.weights(24), net.weights(24))
    result = checked(net.save(net.Mul(y, net.Add(net.Erf(y), 1.0))))
    assert {"dense", "matmul", "reduce", "elementwise"} == set(ops(result))
    assert any("take" in name for name in result.generic)


@pytest.mark.parametrize(
    ("direction", "count"), [("forward", 1), ("reverse", 1), ("bidirectional", 2)]
)
def test_lstm(direction, count):
    net = Net()
    parameters = (
        net.weights(count, 48, 7) * 4,
        net.weights(count, 48, 12) * 4,
        net.weights(count, 96),
    )
    state = ("", net.input(count, 2, 12), net.input(count, 2, 12)) if count == 1 else ()
    outputs = net.LSTM(
        net.input(3, 2, 7), *parameters, *state, outputs=3, hidden_size=12, direction=direction
    )
    assert not checked(net.save(*outputs)).generic


def test_operators_that_tvm_keeps_get_threads_and_vectors():
    net = Net()
    x = net.ConvTranspose(
        net.conv(net.input(1, 8, 8, 8), 8, 16), net.weights(16, 16, 2, 2), strides=[2, 2]
    )
    result = checked(net.save(net.conv(net.Sin(x), 16, 16)))
    assert len(result.generic) == 2
    for name in result.generic:
        assert "T.vectorized" in result.module[name].script()


@settings(max_examples=25)
@given(st.data())
def test_random_graphs(data):
    net = Net()
    shape = data.draw(
        st.sampled_from([(1, 16, 5, 5), (2, 16, 16, 16), (1, 6, 4, 4), (1, 32, 1, 1)])
    )
    channels = shape[1]
    values = [net.input(*shape)]
    steps = [
        lambda x, _: net.conv(x, channels, channels),
        lambda x, _: net.conv(x, channels, channels, 1),
        lambda x, _: net.conv(x, channels, channels, group=channels),
        lambda x, _: net.Relu(x),
        lambda x, _: net.Tanh(x),
        lambda x, _: net.Clip(x, -0.5, 0.7),
        lambda x, _: net.batch_norm(x, channels),
        lambda x, _: net.Add(x, net.weights(*shape)),
        lambda x, _: net.Mul(net.weights(shape[3]), x),
        lambda x, _: net.Transpose(x, perm=[0, 1, 3, 2]),
        lambda x, _: net.MatMul(x, net.weights(shape[3], shape[3])),
        lambda x, _: net.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4),
        lambda x, _: net.Cos(x),
        lambda x, _: net.Sub(x, net.ReduceMean(net.Transpose(x, perm=[0, 1, 3, 2]), [2, 3])),
        lambda x, y: net.Add(x, y),
        lambda x, y: net.Sum(y, x, y),
        lambda x, y: net.Sub(x, net.Sigmoid(net.GlobalAveragePool(y))),
        lambda x, y: net.Slice(net.Concat(x, y, axis=1), [1], [2 * channels], [1], [2]),
    ]
    for number in data.draw(st.lists(st.integers(0, len(steps) - 1), min_size=4, max_size=9)):
        values.append(steps[number](values[-1], data.draw(st.sampled_from(values))))
    result = checked(net.save(*dict.fromkeys([values[-1], data.draw(st.sampled_from(values[1:]))])))
    assert all(parse_line(workload.line) == workload for workload in result.counts)


def conformance_cases():
    for module in ("conv", "gemm", "matmul"):
        importlib.import_module(f"{conformance.__name__}.{module}")
    wanted = {"Conv", "Gemm", "MatMul"}
    return [
        case for case in conformance._NodeTestCases if case.model.graph.node[0].op_type in wanted
    ]


@pytest.mark.parametrize("case", conformance_cases(), ids=lambda case: case.name)
def test_onnx_conformance(case, tmp_path):
    onnx.save(case.model, tmp_path / "case.onnx")
    result = rewritten(tmp_path / "case.onnx")
    for inputs, (expected,) in case.data_sets:
        assert not inputs[0].size or {"conv2d", "matmul"} & set(ops(result))
        running = Running(build_model(result.module, detect_cpu()), dict(enumerate(inputs)))
        np.testing.assert_allclose(
            running.run().numpy(), expected, rtol=1e-4, atol=1e-6, strict=True
        )
