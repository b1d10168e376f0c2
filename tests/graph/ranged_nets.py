"""Builds small models whose dimensions have ranges, in the patterns of PyTorch's exporters."""

import numpy as np
from onnx import TensorProto

from tests.models import Net

END = 2**63 - 1
DECODER_RANGES = {"length": "1..6", "past": "0..9", "total": "1..12"}
ENCODER_RANGES = {"batch": "1..3", "length": "1..20"}


def size(net, x, axis):
    return net.Gather(net.Shape(x), axis)


def shape(net, *sizes):
    parts = [net.Unsqueeze(s, [0]) if isinstance(s, str) else [s] for s in sizes]
    return net.Concat(*parts, axis=0)


def encoder():
    net = Net()
    tokens, mask = (net.input("batch", "length", dtype=TensorProto.INT64) for _ in range(2))
    batch, length = size(net, tokens, 0), size(net, tokens, 1)
    places = net.Slice(np.arange(20)[None], [0], shape(net, length), [1])
    x = net.Add(net.Gather(net.weights(7, 16), tokens), net.Gather(net.weights(20, 16), places))
    wanted = shape(net, batch, -1, length, length)
    ones = net.Add(net.Mul(wanted, [0]), [1])
    wanted = net.Where(net.Equal(wanted, [-1]), ones, wanted)
    kept = net.Expand(net.Unsqueeze(net.Cast(mask, to=TensorProto.BOOL), [1, 2]), wanted)

    def heads(order):
        projected = net.MatMul(x, net.weights(16, 16))
        return net.Transpose(net.Reshape(projected, shape(net, batch, length, -1, 8)), perm=order)

    scores = net.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
    weights = net.Softmax(net.Add(scores, net.Where(kept, 0.0, -1e30)))
    mixed = net.Transpose(net.MatMul(weights, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    y = net.Add(net.Reshape(mixed, [0, 0, -1]), x)
    return net.save(net.LayerNormalization(y, net.weights(16), net.weights(16)))


def decoder(total="total"):
    net = Net()
    x, mask, cache = net.input(1, "length", 8), net.input(1, total), net.input(1, "past", 8)
    rows = net.Gemm(net.Reshape(x, [-1, 8]), net.weights(8, 16), net.weights(16))
    query, key = net.Split(net.Reshape(rows, [1, -1, 16]), outputs=2, axis=2, num_outputs=2)
    keys = net.Concat(cache, key, axis=1)
    past = size(net, cache, 1)
    seen = net.Add(past, size(net, x, 1))
    causal = net.LessOrEqual(net.Range(0, seen, 1), net.Unsqueeze(net.Range(past, seen, 1), [1]))
    scores = net.Add(net.MatMul(query, net.Transpose(keys, perm=[0, 2, 1])), mask)
    return net.save(net.MatMul(net.Softmax(net.Where(causal, scores, -1e30)), keys), keys)


def moves():
    """Returns a model with an output for each other use of sizes. Its first axis is `n`."""
    net = Net()
    x = net.input("n", 6)
    n = size(net, x, 0)
    square = net.ConstantOfShape(shape(net, n, n))
    halves = net.Split(x, shape(net, net.Div(n, 2), net.Sub(n, net.Div(n, 2))), outputs=2)
    return net.save(
        net.Slice(x, [-2], [END], [0]),
        net.Slice(x, [1], [-1], [0]),
        net.Slice(x, [-1], [-END], [0], [-2]),
        net.Slice(x, [0], shape(net, n), [1], [2]),
        net.Tile(x, shape(net, 2, n)),
        net.Trilu(net.Add(square, 1.0), net.Sub(n, 3), upper=0),
        net.Flatten(net.Unsqueeze(x, [0]), axis=-1),
        net.Div(x, net.Cast(net.Add(net.Mod(n, 3), 1), to=TensorProto.FLOAT)),
        net.Cast(net.Range(net.Size(x), 3, -4), to=TensorProto.FLOAT),
        net.Cast(net.Greater(net.Shape(x), [3]), to=TensorProto.FLOAT),
        net.ReduceSum(x, [0]),
        net.MatMul(net.Transpose(x), x),
        net.Gather(net.weights(3, 2), net.Cast(net.Greater(x, 0.0), to=TensorProto.INT64)),
        *halves,
    )


def image_net(*sizes):
    net = Net()
    x = net.Relu(net.conv(net.input(*sizes), 3, 8))
    small = net.conv(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), 8, 8)

    if isinstance(sizes[2], str):
        large = net.Resize(small, "", np.float32([1, 1, 2, 2]))
    else:
        large = net.Resize(small, "", "", net.Shape(x))
    pooled = net.Flatten(net.GlobalAveragePool(net.Concat(x, large, axis=1)))
    return net.save(net.Gemm(pooled, net.weights(5, 16), net.weights(5), transB=1))
