"""Ansor's logs. The tiling is in the `SP` steps of the stage that does the multiplying."""

import json
from functools import lru_cache
from typing import Any

from autosched.formats.logs import shapes
from autosched.formats.logs.record import (
    NOT_TILED,
    OTHER_OPERATOR,
    Record,
    SkippedError,
    Task,
    Timing,
    expect_gpu,
    fetch_width,
    record_of,
    template_of,
    timing_of,
)

_UNROLL = "auto_unroll_max_step$"


def recognizes(row: Any) -> bool:
    return isinstance(row, dict) and "i" in row and isinstance(row["i"][0], list)


def read_record(row: dict[str, Any]) -> Record:
    (key, target, *_), (_, steps) = row["i"]
    expect_gpu(target)
    extents, factors, vectors, unroll, stage, staging = [], [], [], 0, None, False
    for step in steps:
        kind = step[0]
        if kind == "SP":
            if len(step[4]) > 1 and stage in (None, step[1]):
                stage = step[1]
                extents.append(step[3])
                factors.append(step[4])
            elif staging:
                vectors.append(step[4][0])
        elif kind == "CHR":
            staging = True
        elif kind == "PR" and step[3].startswith(_UNROLL):
            unroll = int(step[3][len(_UNROLL) :])
    task = _task(key, tuple(extents))
    template = template_of(task.workload)
    axes = template.spatial | template.reduced
    if extents != list(axes.values()):
        raise SkippedError(NOT_TILED)
    # Stages are finished from the last to the first.
    weights, data = map(fetch_width, vectors) if len(vectors) == 2 else (1, 1)
    levels = dict(zip(axes, factors, strict=True))
    return record_of(task, target, levels, unroll=unroll, fetch_data=data, fetch_weights=weights)


def read_timing(row: dict[str, Any]) -> Timing:
    seconds, error, _, created = row["r"]
    return timing_of(seconds, error, created, "Ansor")


@lru_cache(maxsize=256)
def _task(key: str, extents: tuple[int, ...]) -> Task:
    name, *arguments = json.loads(key)
    match name, arguments:
        case "conv2d_layer", [batch, channels, height, width, filters, rows, columns, *window]:
            weights = filters, channels, rows, columns
            return Task(shapes.convolution((batch, channels, height, width), weights, *window[:2]))
        case "depthwise_conv2d_layer", [batch, channels, height, width, rows, columns, *window]:
            data, weights = (batch, channels, height, width), (channels, 1, rows, columns)
            return Task(shapes.convolution(data, weights, *window[:2], depthwise=True))
        case "matmul_layer", [rows, depth, columns]:
            return Task(shapes.product(None, rows, depth, columns))
        case "batch_matmul_layer", [outer, inner, rows, depth, columns]:
            return Task(shapes.product(outer * inner, rows, depth, columns))
    if arguments and all(isinstance(argument, list) for argument in arguments):
        return _hashed(arguments, extents)
    raise SkippedError(f"unknown task {str(name)[:60]!r}")


def _hashed(tensors: list[list[int]], extents: tuple[int, ...]) -> Task:
    """A task from Relay is named by a hash, and shows only its tensors."""
    if not extents:
        raise SkippedError(NOT_TILED if len(tensors) > 2 else OTHER_OPERATOR)
    task = shapes.task_from_tensors(tensors, extents)
    return task._replace(lossy=task.lossy or "its activation is not in the log")
