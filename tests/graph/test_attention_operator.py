"""ONNX's Attention and RotaryEmbedding serve ranges of sizes."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.graph.test_ranged_import import Compiled
from tests.models import Net

_rng = np.random.default_rng(0)


def floats(*shape):
    return _rng.standard_normal(shape, np.float32)


def test_a_decoder_with_grouped_heads_a_cache_and_a_mask():
    net = Net()
    x = net.input("batch", "length", 16)
    past = [net.input("batch", 2, "past", 4) for _ in range(2)]
    mask = net.input("batch", 1, "length", "total", dtype=TensorProto.BOOL)
    positions = net.input("batch", "length", dtype=TensorProto.INT64)
    queries = net.RotaryEmbedding(x, net.weights(20, 2), net.weights(20, 2), positions, num_heads=4)
    keys, values = (net.MatMul(x, net.weights(16, 8)) for _ in range(2))
    heads = {"q_num_heads": 4, "kv_num_heads": 2}
    outputs = net.Attention(queries, keys, values, mask, *past, is_causal=1, outputs=3, **heads)
    ranges = {"batch": "1..2", "length": "1..6", "past": "0..9", "total": "1..15"}
    model = Compiled(net.save(*outputs, opset=23), ranges)

    def inputs(batch, length, cached, total):
        caches = (floats(batch, 2, cached, 4) for _ in range(2))
        seen = _rng.random((batch, 1, length, total)) < 0.7
        return floats(batch, length, 16), *caches, seen, _rng.integers(20, size=(batch, length))

    for batch, length, cached in [(1, 1, 0), (2, 6, 0), (2, 1, 9), (1, 3, 5)]:
        model.check(*inputs(batch, length, cached, length + cached))
    with pytest.raises(RuntimeError, match="mask is longer than its keys"):
        model.run(*inputs(1, 3, 5, 9))
