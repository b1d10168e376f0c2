"""AutoTVM's logs, v0.1 and v0.2.

Its templates split a spatial axis into block, virtual thread, thread and one register level, and
bind blocks and threads to x, y and z.
"""

import json
from functools import lru_cache
from typing import Any

from autosched.formats.logs import shapes
from autosched.formats.logs.record import (
    NOT_FLOAT32,
    NOT_TILED,
    TRANSPOSED,
    WINOGRAD,
    Record,
    SkippedError,
    Task,
    Timing,
    expect_gpu,
    record_of,
    template_of,
    timing_of,
)
from autosched.spaces.cuda.tiling import Binding
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.matmul import Dense

_CONVOLUTIONS = {"conv2d_nchw.cuda", "conv2d_nchw.gpu", "topi_nn_conv2d"}
_DEPTHWISE = {"depthwise_conv2d_nchw.cuda", "topi_nn_depthwise_conv2d_nchw"}
_DENSE = {
    "topi_nn_dense",
    "dense.rocm",
    *(
        f"{name}.{key}"
        for name in ("dense_large_batch", "dense_small_batch")
        for key in ("cuda", "gpu")
    ),
}
_CONV_AXES = {
    "f": "tile_f",
    "y": "tile_y",
    "x": "tile_x",
    "c": "tile_rc",
    "r": "tile_ry",
    "s": "tile_rx",
}
_TOPI_DENSE_UNROLL = 64  # It has no knob, and unrolls the middle level of the reduction.


def recognizes(row: Any) -> bool:
    return isinstance(row, dict) and (
        "input" in row or ("i" in row and isinstance(row["i"][0], str))
    )


def read_record(row: dict[str, Any]) -> Record:
    target, name, arguments, *rest = row["input"] if "input" in row else row["i"]
    expect_gpu(target)
    config = row["config"] if "input" in row else rest[2]
    if config.get("t") == "winograd":
        raise SkippedError(WINOGRAD)
    task = _task(name, json.dumps(arguments))
    entity = {knob: value for knob, _, value in config["entity" if "entity" in config else "e"]}
    if "tile_x" not in entity:
        raise SkippedError(NOT_TILED)
    binding, unroll = Binding.LAST_ON_X, entity.get("auto_unroll_max_step")
    if isinstance(task.workload, Conv2d):
        axes = _CONV_AXES
    elif unroll is None:  # TOPI's dense, which has its rows on x.
        binding, unroll = Binding.LAST_ON_Y, _TOPI_DENSE_UNROLL
        axes = {"m": "tile_x", "n": "tile_y", "k": "tile_k"}
    else:
        axes = {"m": "tile_y", "n": "tile_x", "k": "tile_k"}
    reduced, levels = template_of(task.workload).reduced, {}
    for axis, knob in axes.items():
        if axis in reduced:
            # Depthwise convolution takes its whole window in one step.
            levels[axis] = [1, *entity.get(knob, (1, reduced[axis]))[1:]][-2:]
        elif axis != "c":
            *spread, inner = entity[knob][1:]
            levels[axis] = [*[1, *spread][-2:], 1, inner]
    return record_of(task, target, levels, binding=binding.value, unroll=unroll or 0)


def read_timing(row: dict[str, Any]) -> Timing:
    seconds, error, _, created = row["result"] if "result" in row else row["r"]
    return timing_of(seconds, error, created, f"AutoTVM {row.get('tvm_version', '')}".strip())


@lru_cache(maxsize=256)
def _task(name: str, listed: str) -> Task:
    arguments = json.loads(listed)
    tensors = [value for value in arguments if isinstance(value, list) and value[:1] == ["TENSOR"]]
    if any(dtype != "float32" for _, _, dtype in tensors):
        raise SkippedError(NOT_FLOAT32)
    if "winograd" in name:
        raise SkippedError(WINOGRAD)
    operands = [shape for _, shape, _ in tensors]
    if name == "tvm_conv2d_nchw_tune_op":
        data, weights, _, *window = arguments
        return Task(shapes.convolution(data, weights, *window))
    if name == "tvm_matmul_tune_op":
        return Task(shapes.product(None, *arguments))
    if name in _CONVOLUTIONS | _DEPTHWISE:
        if "NHWC" in arguments or "HWCN" in arguments:
            raise SkippedError("not NCHW")
        return Task(shapes.convolution(*operands, *arguments[2:5], depthwise=name in _DEPTHWISE))
    if name in _DENSE:
        (rows, depth), weights = operands[:2]
        # TOPI's weights are [columns, depth], unless the task was changed to take the other order.
        transposed = weights[1] == depth
        workload = shapes.product(None, rows, depth, weights[not transposed])
        assert isinstance(workload, Dense)
        return Task(workload, TRANSPOSED * transposed)
    if name == "batch_matmul.cuda":
        (batch, *left), (_, *right) = operands
        flip_left, flip_right = arguments[4:6] if len(arguments) >= 6 else (False, True)
        rows, depth = left[::-1] if flip_left else left
        workload = shapes.product(batch, rows, depth, right[not flip_right])
        return Task(workload, TRANSPOSED * bool(flip_left or flip_right))
    raise SkippedError(f"unknown task {name[:60]!r}")
