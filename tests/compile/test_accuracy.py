"""Checks that the guard passes right INT8 and BF16 libraries, and fails planted faults."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from autosched.backends.registry import CPU
from autosched.compile import model as compiling
from autosched.errors import AutoschedError
from autosched.graph.onnx import qdq
from autosched.graph.onnx.importer import to_relax
from autosched.graph.onnx.qdq_writer import QdqWriter
from autosched.report.coverage import compile_summary
from tests.compile.support import OUTPUT, compiled, pretend_load
from tests.graph import low_precision as nets
from tests.graph.low_precision import byte_weights, quantized, round_trip, saved_samples
from tests.models import Net, lstm_net


@pytest.fixture(autouse=True)
def short_timings(monkeypatch):
    pretend_load(monkeypatch, busy=False)


def bfloat16_target():
    return replace(CPU.local_target(), machine=nets.bfloat16_machine())


def skip_net():
    net = Net()
    x = net.conv(net.input(1, 8, 6, 6), 8, 8, 1)
    return net.save(net.Add(net.conv(x, 8, 8, 1), x))


def plant(monkeypatch, fault):
    """Has the library built from a changed model, while the guard keeps the right one."""

    def faulty(path, model):
        changed = type(model)()
        changed.CopyFrom(model)
        fault(changed.graph)
        return to_relax(path, changed)

    monkeypatch.setattr(compiling, "to_relax", faulty)


def changing(name, change):
    def fault(graph):
        (tensor,) = (tensor for tensor in graph.initializer if tensor.name == name)
        array = numpy_helper.to_array(tensor)
        tensor.CopyFrom(numpy_helper.from_array(np.array(change(array), array.dtype), name))

    return fault


def drop_the_residual(graph):
    (add,) = (node for node in graph.node if node.op_type == "Add")
    add.op_type = "Identity"
    add.input.pop()


def test_real_inputs_give_both_errors_and_top1_agreement():
    path = quantized(nets.gemm_net(), per_channel=True)
    result = compiled(path, inputs=saved_samples(path))
    accuracy = result.check.accuracy
    assert 1e-3 < accuracy.error < 0.1
    assert accuracy.error == pytest.approx(accuracy.faithful_error, rel=0.1)
    assert 0.8 < accuracy.top1_agreement <= 1
    summary = " ".join(compile_summary(result))
    assert "2 of 2 products run in int8" in summary
    assert "Top-1 agreement" in summary


@pytest.mark.parametrize("activations", ["QUInt8", "QInt8"])
def test_weights_that_saturate_onnx_runtime_pass(activations):
    path = quantized(skip_net(), "QOperator", activations, reduce_range=False)
    check = compiled(path).check
    assert check.accuracy.error < 0.05
    assert check.accuracy.top1_agreement is None
    assert not check.not_checked


def test_bytes_that_the_model_never_rounds_are_judged_as_int8():
    net = Net()
    x = net.input(4, 32, dtype=TensorProto.UINT8)
    sums = net.MatMulInteger(x, net.rng.integers(-128, 128, (32, 8), np.int8))
    result = compiled(net.save(net.Cast(sums, to=TensorProto.FLOAT)))
    assert result.precision == "int8"
    assert result.check.accuracy.error < 1e-6


@pytest.mark.parametrize(
    "fault",
    [
        changing("c2_zero_point", lambda zero: zero + 3),
        changing("c2_scale", lambda scale: scale * 1.1),
        drop_the_residual,
    ],
    ids=["zero point", "scale", "residual"],
)
def test_a_planted_fault_fails(fault, monkeypatch):
    path = quantized(skip_net())
    plant(monkeypatch, fault)
    with pytest.raises(AutoschedError, match="is clearly worse than ONNX Runtime's"):
        compiled(path)
    assert not OUTPUT.exists()


def test_a_fault_that_the_yardsticks_share_fails(monkeypatch):
    class WithoutWeightScales(QdqWriter):
        def bias(self, integers, data_scale, weight_scale):
            return super().bias(integers, data_scale, data_scale)

    monkeypatch.setattr(qdq, "QdqWriter", WithoutWeightScales)
    with pytest.raises(AutoschedError, match="its quantized operators give an error of"):
        compiled(quantized(skip_net(), "QOperator"))


def test_rounding_that_could_hide_a_fault_is_reported():
    net = Net()
    x = round_trip(net, net.input(4, 8), scale=4.0)
    (gap,) = compiled(net.save(net.MatMul(x, byte_weights(net, 8, 8)))).check.not_checked
    assert "could hide a fault" in gap


def test_a_product_in_float_is_reported(caplog):
    net = Net()
    x = net.MatMul(round_trip(net, net.input(4, 8)), byte_weights(net, 8, 8))
    result = compiled(net.save(net.MatMul(x, net.weights(8, 5))), check=False)
    assert "1 of this int8 model's products run in float32" in caplog.text
    assert "dense 4x8>5" in caplog.text
    assert "1 of 2 products run in int8" in compile_summary(result)[0]


def test_bf16_products_are_not_counted_as_int8():
    net = Net()
    x = net.MatMul(round_trip(net, net.input(4, 8)), byte_weights(net, 8, 8))
    path = net.save(net.MatMul(x, net.weights(8, 5)))
    summary = compile_summary(compiled(path, target=bfloat16_target()))[0]
    assert "1 of 2 products run in int8" in summary
    assert "the others are bf16 or float32" in summary


def test_a_model_with_only_its_weights_quantized_says_so(caplog):
    net = Net()
    result = compiled(net.save(net.MatMul(net.input(4, 8), byte_weights(net, 8, 8))))
    assert result.checked
    assert result.precision == "float32"
    assert "only the weights of model.onnx are quantized" in caplog.text


@pytest.mark.parametrize("build", [skip_net, lstm_net])
def test_a_right_bf16_library_passes(build):
    result = compiled(build(), target=bfloat16_target())
    assert result.precision == "bf16"
    assert 1e-4 < result.check.accuracy.error < 1e-2
    assert 1e-4 < result.check.accuracy.faithful_error < 1e-2


def test_a_planted_fault_fails_in_bf16(monkeypatch):
    plant(monkeypatch, changing("c2", lambda weights: weights * 1.03))
    with pytest.raises(AutoschedError, match="its error from the float32 model is"):
        compiled(skip_net(), target=bfloat16_target())
