"""Runs float32 models in BF16, and loads files whose weights have 16 bits."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from autosched.graph.extract import extract_kernels
from autosched.graph.onnx.file import load_model
from autosched.system.onnx_runtime import open_session
from autosched.workloads.half_precision import Bfloat16
from tests.graph import low_precision as nets
from tests.graph.low_precision import bfloat16_machine, both_runs, float_products, in_float16
from tests.models import Net, attention_net


def error_of(got, right):
    assert (got.dtype, got.shape) == (right.dtype, right.shape)
    got, right = got.astype(float), right.astype(float)
    return np.linalg.norm(got - right) / np.linalg.norm(right)


@pytest.mark.parametrize(
    "build", [nets.block_net, nets.concat_net, nets.gated_net, nets.gemm_net, attention_net]
)
def test_products_round_to_bfloat16_and_outputs_stay_float32(build):
    result, ours, theirs = both_runs(build(), bfloat16_machine())
    assert float_products(result) == []
    assert 1e-5 < max(map(error_of, ours, theirs)) < 1e-2


def test_activations_between_layers_are_stored_in_bfloat16():
    kernels = extract_kernels(nets.block_net(), {}, bfloat16_machine())
    *layers, last = (k.workload for k in kernels if isinstance(k.workload, Bfloat16))
    assert [layer.float_tensors for layer in layers] == [frozenset()] * 5
    assert last.float_tensors == {"output"}


@pytest.mark.parametrize("ends_too", [False, True])
def test_an_fp16_file_keeps_the_types_of_its_inputs_and_outputs(ends_too):
    _, (ours,), (theirs,) = both_runs(in_float16(nets.dense_net(), ends_too=ends_too))
    assert ours.dtype == (np.float16 if ends_too else np.float32)
    assert error_of(ours, theirs) < 2e-3


def test_a_bf16_file_becomes_float32_and_says_so(caplog):
    net = Net()
    weights = net.weights(8, 4).astype(helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16))
    path = net.save(net.MatMul(net.input(3, 8, dtype=TensorProto.BFLOAT16), weights))
    model = load_model(nets.with_output_type(path, TensorProto.BFLOAT16), {})
    x = net.weights(3, 8)
    (result,) = open_session(model.SerializeToString(), 1).run(None, {"in0": x})
    assert error_of(result, x @ weights.astype(np.float32)) < 1e-6
    assert "'in0', 't0_0' will be float32" in caplog.text


def test_bf16_weights_under_a_cast_keep_their_values():
    net = Net()
    weights = net.weights(8, 4).astype(helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16))
    path = net.save(net.MatMul(net.input(3, 8), net.Cast(weights, to=TensorProto.FLOAT)))
    _, (ours,), (theirs,) = both_runs(path)
    assert error_of(ours, theirs) < 1e-6
