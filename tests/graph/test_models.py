"""Each model is compiled, run, and compared with ONNX Runtime by `checked`."""

import importlib

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.backend.test.case import node as conformance

from autosched.backends.registry import CPU
from autosched.compile.build import build_model
from autosched.compile.guard import Running
from autosched.devices.host import local_machine
from autosched.workloads.lines import parse_line
from tests.models import (
    Net,
    attention_net,
    branching_net,
    checked,
    lstm_net,
    mobile_net,
    nhwc_net,
    residual_net,
    rewritten,
)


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
    result = checked(mobile_net())
    assert any(w.line.endswith("g+32|l+nchwc_nchwc|e+bias_clip_0.0_0.5") for w in result.counts)
    assert not result.generic


def test_branches_shuffles_and_odd_channels():
    assert "concat" in ops(checked(branching_net()))


def test_nhwc_transposes_cost_nothing_inside_the_model():
    assert ops(checked(nhwc_net())) == ["conv2d"] * 3 + ["elementwise", "pool2d"]


def test_attention():
    result = checked(attention_net())
    assert {"dense", "attention", "norm", "elementwise"} == set(ops(result))
    assert any("take" in name for name in result.generic)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_lstm(direction):
    assert not checked(lstm_net(direction)).generic


def test_operators_that_tvm_keeps_get_threads_and_vectors():
    net = Net()
    x = net.ConvTranspose(
        net.conv(net.input(1, 8, 8, 8), 8, 16), net.input(16, 16, 2, 2), strides=[2, 2]
    )
    result = checked(net.save(net.conv(net.Sin(x), 16, 16)))
    untuned = [name for name, workload in result.owners.items() if workload.op == "expression"]
    assert len(result.generic) == len(untuned) == 1
    for name in [*result.generic, *untuned]:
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
        running = Running(
            build_model(result.module, CPU.model_builder(local_machine(None))),
            dict(enumerate(inputs)),
        )
        np.testing.assert_allclose(
            running.run().numpy(), expected, rtol=1e-4, atol=1e-6, strict=True
        )
