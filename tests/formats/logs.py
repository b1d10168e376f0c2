"""Makes small logs in each tuner's format. Their times are made up."""

import json

from autosched.workloads.conv2d import Conv2d

CONV = Conv2d(1, 8, (12, 12), 16, (3, 3), padding=(1, 1, 1, 1))
_CONV_SPLITS = {
    "tile_f": [-1, 2, 2, 2],
    "tile_y": [-1, 1, 3, 1],
    "tile_x": [-1, 1, 4, 1],
    "tile_rc": [-1, 4],
    "tile_ry": [-1, 3],
    "tile_rx": [-1, 1],
}


def tensor(*shape, dtype="float32"):
    return ["TENSOR", list(shape), dtype]


def autotvm(
    task="conv2d_nchw.cuda",
    arguments=None,
    splits=_CONV_SPLITS,
    padding=1,
    seconds=1e-5,
    error=0,
    version=0.2,
    unroll=512,
):
    arguments = arguments or [tensor(1, 8, 12, 12), tensor(16, 8, 3, 3), 1, padding, 1, "float32"]
    entity = [[name, "sp", factors] for name, factors in splits.items()]
    entity += [["auto_unroll_max_step", "ot", unroll]] * (unroll is not None)
    result, head = [[seconds], error, 1.0, 1.6e9], ["cuda -model=unknown", task, arguments, {}]
    if version == 0.1:
        return json.dumps(
            {"i": [*head, None, {"i": 7, "t": "", "c": None, "e": entity}], "r": result, "v": 0.1}
        )
    config = {"index": 7, "code_hash": None, "entity": entity}
    return json.dumps({"input": head, "config": config, "result": result, "version": 0.2})


TILES = [
    (1, [1, 1, 1, 1]),
    (16, [2, 2, 1, 2]),
    (12, [1, 3, 2, 1]),
    (12, [1, 4, 1, 1]),
    (8, [2, 2]),
    (3, [1, 3]),
    (3, [1, 1]),
]


def ansor(
    key=("conv2d_layer", 1, 8, 12, 12, 16, 3, 3, 1, "SAME"), tiles=TILES, target="cuda -arch=sm_70"
):
    steps = [
        ["SP", 3, 5 * axis, extent, factors, 1] for axis, (extent, factors) in enumerate(tiles)
    ]
    steps += [["CHR", 2, "shared", [3]], ["SP", 4, 0, 96, [4], 1], ["SP", 2, 0, 64, [1], 1]]
    steps += [["PR", 5, 0, "auto_unroll_max_step$64"]]
    task = [json.dumps(key), target, [-1, 16, 64], "", 0, []]
    return json.dumps({"i": [task, [[], steps]], "r": [[2e-5], 0, 1.0, 1700000000], "v": "v0.6"})


def metaschedule(
    blocks=("pad_temp", "conv2d_nchw", "T_add", "T_relu", "root"),
    tiles=TILES,
    shapes=([1, 8, 12, 12], [16, 8, 3, 3], [1, 16, 1, 1], [1, 16, 12, 12]),
):
    trace = [["GetBlock", [], [name, "main"], [f"b{n}"]] for n, name in enumerate(blocks)]
    decisions = []
    for extent, factors in tiles:
        outermost = extent
        for factor in factors:
            outermost //= factor
        decisions.append([len(trace), [outermost, *factors]])
        trace.append(["SamplePerfectTile", ["l0"], [len(factors) + 1, 64], ["v0"]])
    decisions.append([len(trace), 2])
    trace.append(["SampleCategorical", [], [[0, 16, 64], [0.3, 0.3, 0.4]], ["v9"]])
    trace.append(["Annotate", ["b4", "v9"], ["meta_schedule.unroll_explicit"], []])
    tensors = [["TENSOR", "float32", shape] for shape in shapes]
    return json.dumps([0, [[trace, decisions], [3e-5], {"kind": "cuda", "arch": "sm_70"}, tensors]])
