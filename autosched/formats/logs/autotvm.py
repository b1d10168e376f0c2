"""Reads AutoTVM's logs, v0.1 and v0.2.

Its templates split a spatial axis into block, virtual thread, thread and one register level, and
bind blocks and threads to x, y and z.
"""

import json
import math
from functools import lru_cache
from typing import Any

from autosched.formats.logs import shapes
from autosched.formats.logs.custom_tasks import CustomTasks, explained_task
from autosched.formats.logs.record import (
    CHANNELS_LAST,
    NOT_TILED,
    TENSOR_CORES,
    TRANSPOSED,
    WINOGRAD,
    LogRecord,
    SkippedError,
    Task,
    Timing,
    expect_gpu,
    is_typed,
    record_of,
    template_of,
    timing_of,
    unknown_task,
)
from autosched.spaces.multilevel import Binding
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.matmul import Dense

_CONVOLUTIONS = {
    "topi_nn_conv2d",
    *(f"conv2d_{layout}.{key}" for layout in ("nchw", "nhwc") for key in ("cuda", "gpu")),
}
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
_OTHER_KNOBS = "its knobs are not those of a known template"


def recognizes(row: Any) -> bool:
    return isinstance(row, dict) and (
        "input" in row or ("i" in row and isinstance(row["i"][0], str))
    )


def read_record(row: dict[str, Any], custom: CustomTasks) -> LogRecord:
    target, name, arguments, *rest = row["input"] if "input" in row else row["i"]
    expect_gpu(target)
    config = row["config"] if "input" in row else rest[2]
    if config.get("t") == "winograd":
        raise SkippedError(WINOGRAD)
    task = _task(name, json.dumps(arguments), custom)
    entity = {knob: value for knob, _, value in config["entity" if "entity" in config else "e"]}
    if "num_thread_c" in entity and isinstance(task.workload, Conv2d):
        return record_of(task, target, _channels_last_levels(task.workload, entity))
    if "tile_x" not in entity:
        raise SkippedError(NOT_TILED if entity.keys() <= {"tile_k"} else _OTHER_KNOBS)
    binding = Binding.LAST_ON_X
    unroll = entity.get("auto_unroll_max_step")
    if isinstance(task.workload, Conv2d):
        axes = _CONV_AXES
    elif unroll is None:  # TOPI's dense, which has its rows on x.
        binding = Binding.LAST_ON_Y
        unroll = _TOPI_DENSE_UNROLL
        axes = {"m": "tile_x", "n": "tile_y", "k": "tile_k"}
    else:
        axes = {"m": "tile_y", "n": "tile_x", "k": "tile_k"}
    reduced = template_of(task.workload).reduced
    levels = {}
    for axis, knob in axes.items():
        if axis in reduced:
            # Depthwise convolution takes its whole window in one step.
            levels[axis] = [1, *entity.get(knob, (1, reduced[axis]))[1:]][-2:]
        elif axis != "c":
            if knob not in entity:
                raise SkippedError(_OTHER_KNOBS)
            *spread, inner = entity[knob][1:]
            levels[axis] = [*[1, *spread][-2:], 1, inner]
    return record_of(task, target, levels, binding=binding.value, unroll=unroll or 0)


def _channels_last_levels(conv: Conv2d, entity: dict[str, Any]) -> dict[str, list[int]]:
    """Returns the levels of TOPI's NHWC template.

    It gives a block one pixel, of several images and filters.
    """
    levels = {"c": [1, min(entity["step"], conv.channels)]}
    for axis, knob, extent in (("n", "n", conv.batch), ("f", "c", conv.filters)):
        # Its tiles may reach far past an axis, where ours may not.
        threads = min(entity[f"num_thread_{knob}"], extent)
        inner = min(entity[f"tile_{knob}"], math.ceil(extent / threads))
        virtual = min(entity[f"vthread_{knob}"], math.ceil(extent / (threads * inner)))
        levels[axis] = [virtual, threads, 1, inner]
    return levels


def read_timing(row: dict[str, Any]) -> Timing:
    seconds, error, _, created = row["result"] if "result" in row else row["r"]
    return timing_of(seconds, error, created, f"AutoTVM {row.get('tvm_version', '')}".strip())


@lru_cache(maxsize=256)
def _task(name: str, listed: str, custom: CustomTasks) -> Task:
    arguments = json.loads(listed)
    if task := explained_task(name, arguments, custom):
        return task
    typed = is_typed(arguments)
    if "winograd" in name:
        raise SkippedError(WINOGRAD)
    if "tensorcore" in name:
        raise SkippedError(TENSOR_CORES)
    return _known_task(name, arguments)._replace(typed=typed)


def _known_task(name: str, arguments: list[Any]) -> Task:
    tensors = [value for value in arguments if isinstance(value, list) and value[:1] == ["TENSOR"]]
    operands = [shape for _, shape, _ in tensors]
    if name == "tvm_conv2d_nchw_tune_op":
        data, weights, _, *window = arguments
        return Task(shapes.convolution(data, weights, *window))
    if name == "tvm_matmul_tune_op":
        return Task(shapes.product(None, *arguments))
    if name.removeprefix("tutorial/") == "conv2d_no_batching":
        return Task(shapes.tutorial_convolution(arguments))
    if name in _CONVOLUTIONS | _DEPTHWISE:
        return _convolution(name, operands, arguments[2:])
    if name in _DENSE:
        (rows, depth), weights = operands[:2]
        # TOPI's weights are [columns, depth], unless the task was changed to take the other order.
        transposed = weights[1] == depth
        columns = weights[0] if transposed else weights[1]
        workload = shapes.product(None, rows, depth, columns)
        assert isinstance(workload, Dense)
        return Task(workload, TRANSPOSED if transposed else "")
    if name == "batch_matmul.cuda":
        (batch, *left), (_, *right) = operands
        flip_left, flip_right = arguments[4:6] if len(arguments) >= 6 else (False, True)
        rows, depth = left[::-1] if flip_left else left
        columns = right[0] if flip_right else right[1]
        workload = shapes.product(batch, rows, depth, columns)
        return Task(workload, TRANSPOSED if flip_left or flip_right else "")
    raise unknown_task(name)


def _convolution(name: str, operands: list[shapes.Shape], settings: list[Any]) -> Task:
    data, weights = operands
    stride, padding, *rest = settings
    # Older logs have no dilation, and go straight on to the layout or the dtype.
    dilation = rest[0] if rest and isinstance(rest[0], int | list) else 1
    depthwise = name in _DEPTHWISE
    channels_last = "nhwc" in name or "NHWC" in rest
    if "HWCN" in rest or len(data) != 4:
        raise SkippedError("a layout other than NCHW and NHWC")
    if channels_last:
        data, weights = shapes.from_channels_last(data, weights, depthwise=depthwise)
    conv = shapes.convolution(data, weights, stride, padding, dilation, depthwise=depthwise)
    return Task(conv, CHANNELS_LAST if channels_last else "")
