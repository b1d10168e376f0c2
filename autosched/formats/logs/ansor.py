"""Reads Ansor's logs. The tiling is in the `SP` steps of the stage that does the multiplying."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from autosched.formats.logs import shapes, tensors
from autosched.formats.logs.custom_tasks import CustomTasks, explained_task, own_name
from autosched.formats.logs.loops import OTHER_LOOPS, levels_of, loop_order
from autosched.formats.logs.record import (
    NOT_TILED,
    OTHER_OPERATOR,
    LogRecord,
    SkippedError,
    Task,
    Timing,
    expect_gpu,
    fetch_width,
    is_typed,
    record_of,
    timing_of,
    unknown_task,
)
from autosched.spaces.multilevel import SPATIAL_LEVELS
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.post_ops import RELU

_UNROLL = "auto_unroll_max_step$"
_HASH = re.compile(r"[0-9a-f]{32}")
_TUTORIAL_EPILOGUE = Epilogue.of(bias=True, activation=RELU)


def recognizes(row: Any) -> bool:
    return isinstance(row, dict) and "i" in row and isinstance(row["i"][0], list)


def read_record(row: dict[str, Any], custom: CustomTasks) -> LogRecord:
    (key, target, *_), (_, steps) = row["i"]
    expect_gpu(target)
    extents = []
    factors = []
    vectors = []
    unroll = 0
    stage = None  # The one that multiplies.
    staging = False  # Whether an operand is read through a cache yet.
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
    rank = sum(len(split) == len(SPATIAL_LEVELS) for split in factors)
    # A stage follows the product's tiles. It is an epilogue, unless it only writes back a cache.
    kinds = {step[0] for step in steps}
    has_epilogue = "FSP" in kinds and "CHW" not in kinds
    task = _task(key, tuple(extents), rank, has_epilogue, custom)
    if not extents:
        raise SkippedError(NOT_TILED)
    task, levels = levels_of(task, tuple(extents), factors)
    # Stages are finished from the last to the first.
    weights, data = map(fetch_width, vectors) if len(vectors) == 2 else (1, 1)
    return record_of(task, target, levels, unroll=unroll, fetch_data=data, fetch_weights=weights)


def read_timing(row: dict[str, Any]) -> Timing:
    seconds, error, _, created = row["r"]
    return timing_of(seconds, error, created, "Ansor")


@lru_cache(maxsize=256)
def _task(
    key: str, extents: tuple[int, ...], rank: int, has_epilogue: bool, custom: CustomTasks
) -> Task:
    name, *arguments = json.loads(key)
    if task := explained_task(name, arguments, custom):
        return task
    typed = is_typed(arguments)
    match name, arguments:
        case "conv2d_layer", [_, _, _, _, _, _, _, _, _, *_]:
            task = _conv2d_layer(arguments, extents, has_epilogue)
        case "depthwise_conv2d_layer", [batch, channels, height, width, rows, columns, *window]:
            data = batch, channels, height, width
            weights = channels, 1, rows, columns
            task = Task(shapes.convolution(data, weights, *window[:2], depthwise=True))
        case "matmul_layer", [rows, depth, columns]:
            task = Task(shapes.product(None, rows, depth, columns))
        case "matmul_add", [rows, depth, columns, _]:  # TVM's tutorial defines it.
            product = shapes.product(None, rows, depth, columns)
            task = Task(replace(product, epilogue=Epilogue.of(residual=True)))
        case "batch_matmul_layer", [outer, inner, rows, depth, columns]:
            task = Task(shapes.product(outer * inner, rows, depth, columns))
        case _:
            task = _hashed(name, arguments, extents, rank)
    return task._replace(typed=typed)


def _conv2d_layer(arguments: list[Any], extents: tuple[int, ...], has_epilogue: bool) -> Task:
    """Returns the reading that fits the loops, since the name has two orders of arguments."""
    if not extents:
        raise SkippedError(NOT_TILED)
    for task in _readings(arguments[:9], has_epilogue):
        if loop_order(task.workload, extents):
            return task
    raise SkippedError(OTHER_LOOPS)


def _readings(arguments: list[Any], has_epilogue: bool) -> Iterator[Task]:
    batch, channels, height, width, filters, rows, columns, *window = arguments
    with suppress(ValueError):
        data = batch, channels, height, width
        weights = filters, channels, rows, columns
        yield Task(shapes.convolution(data, weights, *window))
    conv = shapes.tutorial_convolution(arguments)
    yield Task(replace(conv, epilogue=_TUTORIAL_EPILOGUE) if has_epilogue else conv)


def _hashed(name: str, arguments: list[Any], extents: tuple[int, ...], rank: int) -> Task:
    """Returns a task from Relay, which is named by a hash and shows only its tensors."""
    nested = all(isinstance(argument, list) for argument in arguments)
    flat = _HASH.fullmatch(name) and all(type(argument) is int for argument in arguments)
    if not (arguments and (nested or flat)):
        raise unknown_task(own_name(name, arguments))
    if not extents:
        raise SkippedError(OTHER_OPERATOR if nested and len(arguments) <= 2 else NOT_TILED)
    listed = arguments if nested else tensors.split_flat(arguments, rank)
    try:
        task = tensors.task_from_tensors(listed, extents)
    except SkippedError:
        if _HASH.fullmatch(name):
            raise
        raise unknown_task(name) from None
    return task.noting("its activation is not in the log")
