"""Reads MetaSchedule's `database_tuning_record.json`. A trace's decisions hold the tiling."""

import math
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from autosched.formats.logs.custom_tasks import CustomTasks
from autosched.formats.logs.loops import levels_of
from autosched.formats.logs.record import (
    NOT_FLOAT32,
    NOT_TILED,
    OTHER_OPERATOR,
    TENSOR_CORES,
    WINOGRAD,
    LogRecord,
    SkippedError,
    Task,
    Timing,
    expect_gpu,
    fetch_width,
    record_of,
    template_of,
    timing_of,
)
from autosched.formats.logs.tensors import task_from_tensors
from autosched.workloads.post_ops import RELU

RECORD_FILE, WORKLOAD_FILE = "database_tuning_record.json", "database_workload.json"

_PLAIN_BLOCKS = ("root", "pad_temp", "PaddedInput", "PadInput", "T_add", "T_relu")
# A tiled loop is split into so many factors.
_SPATIAL_DEPTH = 5
_REDUCED_DEPTH = 3


def recognizes(row: Any) -> bool:
    return isinstance(row, list) and len(row) == 2 and isinstance(row[1], list)


def is_workload_line(row: Any) -> bool:
    """Tells whether the row is from `database_workload.json`.

    That file holds no schedules, and a record has its own shapes.
    """
    return isinstance(row, list) and len(row) == 2 and all(isinstance(part, str) for part in row)


def workload_file_of(path: Path) -> Path | None:
    """Returns the file with the functions of a file of records, if it lies beside that one."""
    beside = path.with_name(path.name.replace("tuning_record", "workload"))
    return beside if beside != path and beside.is_file() else None


def read_record(row: list[Any], custom: CustomTasks) -> LogRecord:
    """Returns the row's record. Its tasks have no names, so `custom` explains none of them."""
    (instructions, decisions), _, target, tensors = row[1]
    expect_gpu(target["kind"])
    blocks = []
    marks: dict[str, list[Any]] = {}
    for kind, inputs, attributes, _ in instructions:
        if kind == "Annotate":
            marks.setdefault(attributes[0], []).append(inputs[1])
        elif kind in ("GetBlock", "GetSBlock"):
            blocks.append(attributes[0])
        elif kind == "Tensorize" or kind == "Blockize":
            raise SkippedError(TENSOR_CORES)
        elif kind == "EnterPostproc":
            break
    if "bgemm" in blocks:
        raise SkippedError(WINOGRAD)
    if any(dtype != "float32" for _, dtype, _ in tensors):
        raise SkippedError(NOT_FLOAT32)
    tiles = []
    sampled = {}
    for place, decision in decisions:
        kind, _, attributes, outputs = instructions[place]
        if kind == "SamplePerfectTile":
            tiles.append(decision)
        elif kind == "SampleCategorical":
            sampled[outputs[0]] = attributes[0][decision]
    if not tiles:
        raise SkippedError(NOT_TILED if any(map(_multiplies, blocks)) else OTHER_OPERATOR)
    listed = tuple(tuple(shape) for _, _, shape in tensors)
    extents = tuple(map(math.prod, tiles))
    task = _task(listed, extents, tuple(blocks))
    template = template_of(task.workload)
    depths = [_SPATIAL_DEPTH] * len(template.spatial) + [_REDUCED_DEPTH] * len(template.reduced)
    if list(map(len, tiles)) != depths:
        raise SkippedError(NOT_TILED)
    task, levels = levels_of(task, extents, [tile[1:] for tile in tiles])

    def chosen(mark: str) -> list[int]:
        return [sampled.get(value, value) for value in marks.get(f"meta_schedule.{mark}", [])]

    data, weights = map(fetch_width, [*chosen("cooperative_fetch"), 1, 1][:2])
    return record_of(
        task,
        _spelt_out(target),
        levels,
        unroll=[*chosen("unroll_explicit"), 0][0],
        fetch_data=data,
        fetch_weights=weights,
        prefetch=int("software_pipeline_stage" in marks),
    )


def read_timing(row: list[Any]) -> Timing:
    return timing_of(row[1][1] or [], 0, 0.0, "MetaSchedule")


def _spelt_out(target: dict[str, Any]) -> str:
    """Returns a target as the other tuners write it, with all that could name its card."""
    options = (f"-{key}={target[key]}" for key in ("model", "arch", "mcpu") if target.get(key))
    return " ".join([target["kind"], target.get("tag") or "", *options])


def _multiplies(block: str) -> bool:
    return any(word in block.lower() for word in ("conv", "matmul", "dense"))


@lru_cache(maxsize=256)
def _task(
    tensors: tuple[tuple[int, ...], ...], extents: tuple[int, ...], blocks: tuple[str, ...]
) -> Task:
    workload, lossy, _ = task_from_tensors(tensors, extents)
    if "T_relu" in blocks:
        workload = replace(workload, epilogue=workload.epilogue.with_activation(RELU))
    # One of the others is the product itself.
    others = {block for block in blocks if not block.startswith(_PLAIN_BLOCKS)}
    return Task(workload, lossy or ("more is fused than we fuse" if len(others) > 1 else ""))
