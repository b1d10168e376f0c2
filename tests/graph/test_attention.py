"""Finds attention in INT8 and BF16 models, and leaves alone whatever only looks like it."""

import numpy as np
import pytest

from autosched.devices.host import local_machine
from autosched.graph.extract import extract_kernels
from autosched.workloads.attention import Attention
from tests.graph.low_precision import bfloat16_machine, both_runs, float_products, quantized
from tests.graph.test_bfloat16 import error_of
from tests.models import Net, attention_net


def attention_with(scoring, *, axis=-1, returns_shares=False, key_heads=(2, 3)):
    """Returns the sizes of the masks in each attention found, once the model has run rightly."""
    net = Net()
    scores = net.MatMul(net.input(2, 3, 7, 8), net.input(*key_heads, 8, 7))
    shares = net.Softmax(scoring(net, scores), axis=axis)
    mixed = net.MatMul(shares, net.input(*key_heads, 7, 5))
    path = net.save(mixed, shares) if returns_shares else net.save(mixed)
    result, ours, theirs = both_runs(path, bfloat16_machine())
    assert max(map(error_of, ours, theirs)) < 2e-2
    return [(w.masks, w.mask_rows) for w in result.counts if isinstance(w, Attention)]


def masking(*shape):
    return lambda net, x: net.Add(net.Mul(x, 0.3), net.input(*shape))


CAUSAL = np.triu(np.full((7, 7), -np.inf, np.float32), 1)
FOUND = {
    "bare": (lambda net, x: x, (0, 0)),
    "causal": (lambda net, x: net.Add(CAUSAL, net.Div(x, 3.0)), (1, 7)),
    "padding": (masking(2, 1, 1, 7), (2, 1)),
    "a bias for each head": (lambda net, x: net.Add(x, net.input(2, 3, 7, 7)), (6, 7)),
}
LEFT = {
    "a mask that the batch shares": masking(1, 3, 7, 7),
    "a mask of one column": masking(2, 1, 7, 1),
    "a scale for each head": lambda net, x: net.Mul(x, net.weights(3, 1, 1)),
    "capped scores": lambda net, x: net.Tanh(x),
    "transposed scores": lambda net, x: net.Transpose(x, perm=[0, 1, 3, 2]),
}


@pytest.mark.parametrize(("scoring", "mask"), FOUND.values(), ids=FOUND)
def test_scaled_and_masked_attention_is_one_kernel(scoring, mask):
    assert attention_with(scoring) == [mask]


def test_heads_that_share_their_keys_are_one_kernel():
    assert attention_with(masking(2, 1, 1, 7), key_heads=(2, 1)) == [(2, 1)]


@pytest.mark.parametrize("scoring", LEFT.values(), ids=LEFT)
def test_other_work_on_the_scores_keeps_its_own_kernels(scoring):
    assert attention_with(scoring) == []


@pytest.mark.parametrize("options", [{"axis": 2}, {"returns_shares": True}], ids=str)
def test_another_softmax_keeps_its_own_kernels(options):
    assert attention_with(masking(7), **options) == []


def test_attention_inside_a_model_reads_and_writes_bfloat16():
    kernels = extract_kernels(attention_net(), {}, bfloat16_machine())
    (attention,) = (k.workload for k in kernels if isinstance(k.workload, Attention))
    assert attention.float_tensors == frozenset()


def test_a_quantized_model_has_float32_attention_as_one_kernel():
    path = quantized(attention_net(), "dynamic", op_types_to_quantize=["MatMul"])
    result, (ours,), (theirs,) = both_runs(path)
    assert float_products(result) == ["attention_float|q+6_11_8|k+6_8_11|v+6_11_8"]
    assert error_of(ours, theirs) < 1e-4


def test_a_float32_model_keeps_the_kernels_that_its_records_are_for():
    kernels = extract_kernels(attention_net(), {}, local_machine(1))
    assert [k.workload.op for k in kernels].count("matmul") == 2
