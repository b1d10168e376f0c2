"""Holds expressions in the forms that NNFusion has, each with the kind of line that it becomes."""

import json

from tests.support import shared


def expression(statements, *shapes, outputs=1):
    """Returns a request. A shape may start with its type, which is otherwise float32."""
    inputs = {}
    for number, shape in enumerate(shapes):
        dtype, *sizes = shape if shape and isinstance(shape[0], str) else ("float32", *shape)
        inputs[f"input{number}"] = {"dtype": dtype, "shape": sizes}
    names = json.dumps([f"output{number}" for number in range(outputs)])
    extra = f", extra_outputs={names}" if outputs > 1 else ""
    return f' - einstein_v2(" {statements} ", input_dict={json.dumps(inputs)}{extra}) ## @: '


def recorded():
    lines = shared("notes", "antares-requests.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


def padded(load, rows, columns, image, fill="0.0"):
    """Returns a load whose rows and columns, which stand for `%s` in it, are guarded."""
    bounds = f"{rows} >= 0, {rows} < {image[0]}, {columns} >= 0, {columns} < {image[1]}"
    return f"{load % f'{rows}, {columns}'}.when([{bounds}], {fill})"


def dot(rows, depth, columns):
    statement = "output0[N, M] +=! input0[N, K] * input1[K, M];"
    return expression(statement, (rows, depth), (depth, columns))


_NCHW = padded("input0[N, C, %s]", "HO * 2 + KH - 1", "WO + KW - 1", (9, 6))
_NHWC = padded("input0[N, %s, C]", "HO * 2 + KH - 1", "WO + KW - 1", (9, 6))
_WINDOW = "where HO in 5, WO in 6, KH in 3, KW in 3"
_CLIPPED = (
    "((HO * 2 + 2).call(`min`, [9]) - (HO * 2 - 1).call(`max`, [0])) / "
    "((WO + 2).call(`min`, [6]) - (WO - 1).call(`max`, [0]))"
)
_IMAGE = 2, 4, 9, 6
_CONV = "cudnn_convolution_op_float|i+2_4_9_6|w+%s|o+2_%s_5_6|ws+2_1|wd+1_1|p+1_1"
_POOL = "pool_float|i+2_4_9_6|w+3_3|o+2_4_5_6|ws+2_1|wd+1_1|p+1_1|f+"
_SPREAD = "(HO - KH + 1) // 2"

SOFTMAX = expression(
    "mediate0[N] >=! input0[N, K]; mediate1[N] +=! (input0[N, K] - mediate0[N]).call(`exp`); "
    "output0[N, K] = (input0[N, K] - mediate0[N]).call(`exp`) / mediate1[N];",
    (3, 70),
)
CELL = expression(
    "mediate0[N, C] = input2[C] where N in 2; mediate1[N, C] = input0[N, C + 40] where C in 40; "
    "output0[N, C] = 1 / (1 + (-mediate1[N, C]).call(`exp`)) * input1[N, C] + mediate0[N, C]; "
    "output1[N, C] = output0[N, C].call(`tanh`).call(`max`, [const(0).cast(input0.dtype())]);",
    (2, 80),
    (2, 40),
    (40,),
    outputs=2,
)
# Each has the start of its line.
CASES = {
    "convolution": (
        expression(
            f"output0[N, F, HO, WO] +=! {_NCHW} * input1[F, C, KH, KW] {_WINDOW}",
            _IMAGE,
            (8, 4, 3, 3),
        ),
        _CONV % ("8_4_3_3", 8),
    ),
    "channels last": (
        expression(
            f"output0[N, HO, WO, F] +=! input1[KH, KW, C, F] * {_NHWC} {_WINDOW}",
            (2, 9, 6, 4),
            (3, 3, 4, 8),
        ),
        _CONV % ("8_4_3_3", 8) + "|order+nhwc_hwio_nhwc",
    ),
    "depthwise": (
        expression(
            f"output0[N, C, HO, WO] +=! {_NCHW} * input1[KH, KW, C, 0] {_WINDOW}",
            _IMAGE,
            (3, 3, 4, 1),
        ),
        _CONV % ("4_1_3_3", 4) + "|g+4|order+nchw_hwio_nchw",
    ),
    "pointwise": (
        expression(
            "output0[N, F, H, W] +=! input0[N, C, -0 + KH + H, -0 + KW + W] * input1[F, C, KH, KW] "
            "where H in 9, W in 6",
            (1, 4, 9, 6),
            (8, 4, 1, 1),
        ),
        "cudnn_convolution_op_float|i+1_4_9_6|w+8_4_1_1|o+1_8_9_6|ws+1_1|wd+1_1|p+0_0",
    ),
    "one dimension": (
        expression(
            "pad[N, C, X] = input0[N, C, X - 2].when([X >= 2, X < 13], 0.0) where X in 15; "
            "output0[N, F, X] +=! pad[N, C, X + K * 2] * input1[F, C, K] where X in 11",
            (2, 3, 11),
            (5, 3, 3),
        ),
        "cudnn_convolution_op_float|i+2_3_1_11|w+5_3_1_3|o+2_5_1_11|ws+1_1|wd+1_2|p+0_2",
    ),
    "square, transposed": (
        expression("output0[N, M] +=! input0[N, K] * input1[M, K]", (12, 12), (12, 12)),
        "dense_float|i+12_12|w+12_12|o+12_12|order+mk_nk_mn",
    ),
    "one row, transposed": (
        expression("output0[N, M] +=! input0[N, K] * input1[M, K]", (1, 300), (10, 300)),
        "dense_float|i+1_300|w+300_10|o+1_10|order+mk_nk_mn",
    ),
    "flattened": (
        expression(
            "mediate0[N, K] = input1[N, K / 6 % 4, K % 6] where K in 24; "
            "output0[N, M] +=! mediate0[N, K] * input0[K, M]",
            (24, 7),
            (5, 4, 6),
        ),
        "dense_float|i+5_24|w+24_7|o+5_7",
    ),
    "heads": (
        expression(
            "output0[B, H, N, M] +=! input0[B, H, K, N] * input1[B, H, M, K]",
            (2, 3, 8, 5),
            (2, 3, 7, 8),
        ),
        "batch_matmul_float|i+6_5_8|w+6_8_7|o+6_5_7|order+bkm_bnk_bmn",
    ),
    "its own square": (
        expression("output0[N, M] +=! input0[N, K] * input0[M, K]", (6, 9)),
        "dense_float|i+6_9|w+9_6|o+6_6|order+mk_nk_mn",
    ),
    "max pool": (
        expression(
            f"output0[N, C, HO, WO] >=! {_NCHW.replace('0.0', '-3.4e38')} {_WINDOW}", _IMAGE
        ),
        _POOL + "max",
    ),
    "max pool over zeros": (
        expression(f"output0[N, C, HO, WO] >=! {_NCHW} {_WINDOW}", _IMAGE),
        "expression",
    ),
    "mean pool": (
        expression(f"output0[N, C, HO, WO] +=! {_NCHW} / {_CLIPPED} {_WINDOW}", _IMAGE),
        _POOL + "mean",
    ),
    "padded mean pool": (
        expression(f"output0[N, C, HO, WO] +=! {_NCHW} / 9 {_WINDOW}", _IMAGE),
        _POOL + "padmean",
    ),
    "global pool": (
        expression("output0[N, C] +=! input0[N, C, H, W] / 9 / 6", _IMAGE),
        "reduce_float|i+8_54_1|f+mean",
    ),
    "sum": (expression("output0[] +=! input0[N, K]", (5, 30)), "reduce_float|i+1_150_1|f+sum"),
    "concat": (
        expression(
            "output0[N, C, X] = input0[N, C - 0, X].when(C < 1, input1[N, C - 1, X].when(C < 4, "
            "input0[N, C - 4, X])) where C in 5",
            (2, 1, 6),
            (2, 3, 6),
        ),
        "concat_float|n+2|i+6_18_6",
    ),
    "cell": (CELL, "elementwise_float"),
    "gelu": (
        expression("output0[N] = input0[N] * input0[N].call(`normcdf`)", (50,)),
        "elementwise_float",
    ),
    "depth to space": (
        expression(
            "mediate0[C, H, I, W, J] = input0[I * 6 + J * 3 + C, H, W] "
            "where C in 3, I in 2, J in 2; "
            "output0[C, H, W] = mediate0[C, H // 2, H % 2, W // 2, W % 2] where H in 8, W in 10",
            (12, 4, 5),
        ),
        "elementwise_float",
    ),
    "scalar": (expression("output0[N] = input1[] where N in 7", (3,), ()), "elementwise_float"),
    "softmax": (SOFTMAX, "expression"),
    "fused product": (
        expression(
            "mediate0[N, K] = (input0[N, K] + input1[K]).call(`erf`); "
            "output0[N, M] +=! mediate0[N, K] * input2[K, M]",
            (8, 48),
            (48,),
            (48, 16),
        ),
        "expression",
    ),
    "transposed convolution": (
        expression(
            f"output0[F, HO] +=! input0[C, {_SPREAD}].when([{_SPREAD} >= 0, {_SPREAD} < 6, "
            "(HO + 1 - KH) % 2 == 0], const(0, input0.dtype())) * input1[C, F, KH] where HO in 12",
            (3, 6),
            (3, 5, 4),
        ),
        "expression",
    ),
    "gather": (
        expression(
            "mediate0[N] = input1[N] * const(1).cast(`int64`); output0[N, C] = "
            "input0[mediate0[N].when(mediate0[N] >= 0, mediate0[N] + const(4, `int64`)), C]",
            (4, 9),
            ("int64", 20),
        ),
        "expression",
    ),
    "argmax": (
        expression(
            "mediate0[N] >=! input0[N, K]; "
            "output0[N] <=! K.when([mediate0[N] == input0[N, K]], K.val()).cast(`int64`)",
            (5, 40),
        ),
        "expression",
    ),
    "booleans": (
        expression(
            "output0[N] = (input0[N] > 0) & ~input1[N] | (input0[N] < -0.5); "
            "mediate0[] +=! output0[N].cast(`float`); "
            "output1[N] = input0[N].when([output0[N] == 0, N > 20], mediate0[], merge_op=`any`)",
            (30,),
            ("int8", 30),
            outputs=2,
        ),
        "expression",
    ),
    "integers": (
        expression(
            "output0[N] = input0[N] // 2 * 100 + input0[N] % 3 * 10 + (N - 9) / 4", ("int32", 20)
        ),
        "expression",
    ),
    "roll": (
        expression("output0[A, B] = input0[(A + 5) % 4, (B + 2) % 6] where A in 4, B in 6", (4, 6)),
        "expression",
    ),
    "wrapped sum": (
        expression("output0[A] +=! input0[(5 - A) % 4, (K + 2) // 4] where A in 6, K in 8", (4, 6)),
        "expression",
    ),
    "floor": (expression("output0[N] = (input0[N] * 9).call(`floor`)", (20,)), "expression"),
    "interpolation": (
        expression(
            "place[X] = (X * 0.4).call(`min`, [4.0]) where X in 12; output0[X] = "
            "input0[place[X].cast(`int32`)] * (1.0 - place[X].call(`remainder`)) + "
            "input0[place[X].call(`ceil`)] * place[X].call(`remainder`)",
            (5,),
        ),
        "expression",
    ),
    "no input": (expression("output0[N] = (N * 2.0 - 3).cast(`int64`) where N in 6"), "expression"),
}
