"""Defines small operators in TE, each with what NumPy makes of it."""

import numpy as np
from tvm import te, tirx, topi


def distance(rows=24, columns=16, depth=12, names="abk", index="int32"):
    rows, columns, depth = (tirx.IntImm(index, size) for size in (rows, columns, depth))
    a = te.placeholder((rows, depth), name=names[0])
    b = te.placeholder((columns, depth), name=names[1])
    k = te.reduce_axis((tirx.IntImm(index, 0), depth), names[2])
    sums = te.compute((rows, columns), lambda i, j: te.sum(te.abs(a[i, k] - b[j, k]), k), names)
    return [a, b, te.compute(sums.shape, lambda i, j: te.sqrt(sums[i, j]), "root_of_sums")]


def numpy_distance(a, b):
    return [np.sqrt(np.abs(a[:, None] - b).sum(axis=2))]


def _softmax():
    x = te.placeholder((6, 40), name="x")
    return [x, topi.nn.softmax(x)]


def _argmax():
    x = te.placeholder((10, 36), name="x")
    return [x, topi.argmax(x, axis=1)]


def _moments():
    x = te.placeholder((8, 30), name="x")
    k = te.reduce_axis((0, 30), "k")
    both = te.comm_reducer(
        lambda a, b: (a[0] + b[0], a[1] + b[1]), lambda *_: (tirx.const(0.0, "float32"),) * 2
    )
    return [x, *te.compute((8,), lambda i: both((x[i, k], x[i, k] * x[i, k]), k), "moments")]


def _bags():
    table = te.placeholder((9, 16), name="table")
    ids = te.placeholder((5, 4), "int64", name="ids")
    k = te.reduce_axis((0, 4), "k")
    return [table, ids, te.compute((5, 16), lambda i, j: te.sum(table[ids[i, k], j], k), "bags")]


def _bytes():
    a, b = (te.placeholder((8, 24), "int8", name=name) for name in "ab")
    k = te.reduce_axis((0, 24), "k")

    def product(i, j):
        return te.sum(a[i, k].astype("int32") * b[j, k].astype("int32") + i, k)

    return [a, b, te.compute((8, 8), product, "bytes")]


def _halves():
    x = te.placeholder((4, 32), "float16", name="x")
    return [x, te.compute((32, 4), lambda i, j: x[j, i] * tirx.const(0.5, "float16"), "halves")]


def _total():
    x = te.placeholder((7, 32), name="x")
    return [x, topi.sum(x)]


def _padded():
    x = te.placeholder((8, 20), name="x")
    padded = topi.nn.pad(x, [0, 2], [0, 2])
    k = te.reduce_axis((0, 5), "k")
    return [x, te.compute((8, 20), lambda i, j: te.max(padded[i, j + k], k), "widest")]


def _numpy_padded(x):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (2, 2)]), 5, axis=1)
    return [windows.max(axis=2)]


OPERATORS = {
    "distance": (distance, numpy_distance),
    "softmax": (_softmax, lambda x: [np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)]),
    "argmax": (_argmax, lambda x: [x.argmax(axis=1)]),
    "moments": (_moments, lambda x: [x.sum(axis=1), (x * x).sum(axis=1)]),
    "bags": (_bags, lambda table, ids: [table[ids].sum(axis=1)]),
    "bytes": (_bytes, lambda a, b: [a.astype(int) @ b.T + 24 * np.arange(8)[:, None]]),
    "halves": (_halves, lambda x: [x.T / 2]),
    "total": (_total, lambda x: [x.sum()]),
    "padded": (_padded, _numpy_padded),
}


def function(name):
    return te.create_prim_func(OPERATORS[name][0]())
