"""Finds attention in models, and leaves alone whatever only looks like it."""

import numpy as np
import pytest

from autosched.graph.extract import extract_kernels
from autosched.workloads.attention import Attention
from tests.graph.low_precision import bfloat16_machine, both_runs, float_products, quantized
from tests.graph.test_bfloat16 import error_of
from tests.models import Net, attention_net
from tests.support import gpu


def attentions_in(path, machine=None):
    """Returns the attention kernels and the others, once the model has run rightly."""
    result, ours, theirs = both_runs(path, machine)
    assert max(map(error_of, ours, theirs)) < (2e-2 if machine else 1e-5)
    found = [w for w in result.counts if isinstance(w, Attention)]
    return found, {w.op for w in result.counts if w not in found}


def masks_with(scoring, *, axis=-1, returns_shares=False, key_heads=(2, 3)):
    net = Net()
    scores = net.MatMul(net.input(2, 3, 7, 8), net.input(*key_heads, 8, 7))
    shares = net.Softmax(scoring(net, scores), axis=axis)
    mixed = net.MatMul(shares, net.input(*key_heads, 7, 5))
    found, _ = attentions_in(net.save(mixed, shares) if returns_shares else net.save(mixed))
    return [[(mask.kind, mask.view.size) for mask in each.masks] for each in found]


def masking(*shape):
    return lambda net, x: net.Add(net.Mul(x, 0.3), net.input(*shape))


def through_a_reshape(net, x):
    masked = net.Add(net.Reshape(x, [6, 7, 7]), net.input(6, 1, 7))
    return net.Reshape(masked, [2, 3, 7, 7])


SEEN = np.tri(7, dtype=bool)
FOUND = {
    "bare": (lambda net, x: x, []),
    "zeros": (lambda net, x: net.Add(x, np.zeros((7, 7), np.float32)), []),
    "causal": (
        lambda net, x: net.Add(np.where(SEEN, 0, -np.inf).astype(np.float32), net.Div(x, 3.0)),
        [("add", 49)],
    ),
    "padding": (masking(2, 1, 1, 7), [("add", 14)]),
    "a bias that the batch shares": (masking(1, 3, 7, 7), [("add", 147)]),
    "a constant choice": (lambda net, x: net.Where(SEEN, x, -1e4), [("set", 49)]),
    "a filled choice": (
        lambda net, x: net.Add(
            net.Where(net.Greater(net.input(2, 1, 7, 7), 0.0), 0.5, x), net.input(7)
        ),
        [("set", 98), ("add", 7)],
    ),
    "regrouped heads": (through_a_reshape, [("add", 42)]),
}
LEFT = {
    "a mask on flattened rows": lambda net, x: net.Reshape(
        net.Add(net.Flatten(x, axis=3), net.input(42, 7)), [2, 3, 7, 7]
    ),
    "a mask of one column": masking(2, 1, 7, 1),
    "a scale for each head": lambda net, x: net.Mul(x, net.weights(3, 1, 1)),
    "a scale after the mask": lambda net, x: net.Mul(net.Add(x, net.input(7, 7)), 0.5),
    "capped scores": lambda net, x: net.Tanh(x),
    "transposed scores": lambda net, x: net.Transpose(x, perm=[0, 1, 3, 2]),
}


@pytest.mark.parametrize(("scoring", "masks"), FOUND.values(), ids=FOUND)
def test_scaled_and_masked_attention_is_one_kernel(scoring, masks):
    assert masks_with(scoring) == [masks]


@pytest.mark.parametrize("key_heads", [(2, 1), (1, 3), ()], ids=str)
def test_heads_that_share_their_keys_are_one_kernel(key_heads):
    assert masks_with(masking(2, 1, 1, 7), key_heads=key_heads) == [[("add", 14)]]


@pytest.mark.parametrize("scoring", LEFT.values(), ids=LEFT)
def test_other_work_on_the_scores_keeps_its_own_kernels(scoring):
    assert masks_with(scoring) == []


@pytest.mark.parametrize("options", [{"axis": 2}, {"returns_shares": True}], ids=str)
def test_another_softmax_keeps_its_own_kernels(options):
    assert masks_with(masking(7), **options) == []


def test_a_softmax_that_an_opset_upgrade_has_flattened_is_still_attention():
    net = Net()
    scores = net.MatMul(net.input(2, 3, 7, 8), net.input(2, 3, 8, 7))
    flat = net.Flatten(masking(2, 1, 1, 7)(net, scores), axis=3)
    shares = net.Reshape(net.Softmax(flat), [2, 3, 7, 7])
    (attention,), _ = attentions_in(net.save(net.MatMul(shares, net.input(2, 3, 7, 5))))
    assert len(attention.masks) == 1


def test_pytorchs_form_with_grouped_heads_needs_no_other_kernel():
    net = Net()
    queries, keys, values = net.Split(net.input(2, 5, 64), [32, 16, 16], outputs=3, axis=2)

    def heads(x, copies):
        x = net.Transpose(net.Reshape(x, [2, 5, -1, 8]), perm=[0, 2, 1, 3])
        return net.Reshape(net.Expand(net.Unsqueeze(x, [2]), [1, 1, copies, 1, 1]), [2, 4, 5, 8])

    turned = net.Transpose(net.Reshape(heads(keys, 2), [-1, 5, 8]), perm=[0, 2, 1])
    turned = net.Mul(net.Reshape(turned, [2, 4, 8, 5]), 0.6)
    hidden = np.where(np.tri(5, k=-1), 0, -np.inf).astype(np.float32)  # The first sees no key.
    shares = net.Softmax(net.Add(net.MatMul(net.Mul(heads(queries, 1), 0.6), turned), hidden))
    mixed = net.MatMul(net.Where(net.IsNaN(shares), 0.0, shares), heads(values, 2))
    joined = net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [2, 5, 32])
    (attention,), others = attentions_in(net.save(joined))
    assert attention.heads == (2, 2, 2) and attention.clears_nan and not others


def test_onnxs_operator_with_a_cache_is_one_kernel_beside_its_concats():
    net = Net()
    factors = net.input(2, 3, 32), net.input(2, 3, 16), net.input(2, 3, 16)
    cache = net.input(2, 2, 6, 8), net.input(2, 2, 6, 8)
    heads = {"q_num_heads": 4, "kv_num_heads": 2}
    outputs = net.Attention(*factors, "", *cache, outputs=3, is_causal=1, **heads)
    (attention,), others = attentions_in(net.save(*outputs, opset=23))
    assert attention.length == 9 and others <= {"concat", "elementwise"}


def test_attention_inside_a_model_reads_and_writes_bfloat16():
    (attention,), _ = attentions_in(attention_net(), bfloat16_machine())
    assert attention.precision == "bf16" and not attention.float_tensors


def test_a_quantized_model_has_float32_attention_as_one_kernel():
    path = quantized(attention_net(), "dynamic", op_types_to_quantize=["MatMul"])
    result, (ours,), (theirs,) = both_runs(path)
    (line,) = float_products(result)
    assert line.startswith("attention_float|s+6_11_8_11_8|")
    assert error_of(ours, theirs) < 1e-4


def test_a_gpu_keeps_the_separate_kernels():
    kernels = extract_kernels(attention_net(), {}, gpu())
    assert [k.workload.op for k in kernels].count("matmul") == 2
