"""Describes what one line of a log holds, whichever tuner wrote it."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from autosched.backends.registry import CUDA
from autosched.measure.records import Outcome
from autosched.spaces.multilevel import REDUCED_LEVELS, SPATIAL_LEVELS, plain_knobs
from autosched.spaces.schedule import Schedule
from autosched.workloads.contraction import contraction_of
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.matmul import Matmul

NOT_GPU = "not for a GPU"
NOT_FLOAT32 = "not float32"
NOT_TILED = "not a tiled schedule"
OTHER_OPERATOR = "another operator"
WINOGRAD = "Winograd"
TENSOR_CORES = "tensor cores"
UNKNOWN_TASK = "unknown task"
TRANSPOSED = "tuned with a transposed operand"
CHANNELS_LAST = "tuned in NHWC"
LONGEST_NAME = 60  # A message shows no more of a task's name.

# TVM writes a failure's time as 1e9 or 1e10.
_FAILED_S = 1e8
_OUR_KINDS = ("cuda", "rocm", "nvptx", "nvidia/")
_OTHER_GPU_KINDS = ("opencl", "vulkan", "metal", "webgpu")
_DTYPE = re.compile(r"(u?int|b?float)[0-9]+.*")
_LARGEST_KNOB = 2**20
_WIDEST_FETCH = 4
# The keys are TVM's error codes.
_OUTCOMES = {
    **dict.fromkeys((1, 2, 3, 6), Outcome.BUILD_ERROR),
    5: Outcome.WRONG,
    7: Outcome.TIMEOUT,
}


class SkippedError(Exception):
    """Marks a sound line that no template of ours can stand for. Its text is the reason."""


class Task(NamedTuple):
    workload: Conv2d | Matmul
    lossy: str = ""  # How our kernel may differ from the one that was timed.
    typed: bool = True  # Whether the log says that it is float32.

    def noting(self, difference: str) -> "Task":
        """Returns it as lossy for this reason, unless it has one already."""
        return self._replace(lossy=self.lossy or difference)


class LogRecord(NamedTuple):
    """Holds one line of a log, without its timing."""

    task: Task
    knobs: dict[str, int]  # All of them, sorted.
    target: str

    @property
    def schedule(self) -> Schedule:
        template = CUDA.tiled_template(self.task.workload)
        return Schedule(template.template, template.version, tuple(self.knobs.items()))


class Timing(NamedTuple):
    outcome: Outcome
    samples_ms: list[float]
    error: int  # TVM's code.
    created: float
    toolchain: str


class Template(NamedTuple):
    """Holds what a reader needs to know of a workload's knobs."""

    spatial: dict[str, int]
    reduced: dict[str, int]
    plain: dict[str, int]
    levels: dict[str, tuple[list[str], int]]  # The knobs and the extent of each axis.


@lru_cache(maxsize=256)
def template_of(workload: Conv2d | Matmul) -> Template:
    problem = contraction_of(workload)
    levels = {
        axis: ([f"{axis}_{level}" for level in names], extent)
        for axes, names in ((problem.spatial, SPATIAL_LEVELS), (problem.reduced, REDUCED_LEVELS))
        for axis, extent in axes.items()
    }
    return Template(dict(problem.spatial), dict(problem.reduced), plain_knobs(problem), levels)


def record_of(
    task: Task, target: str, levels: Mapping[str, Sequence[int]], **others: int
) -> LogRecord:
    """Returns a checked record. `levels` has each tiled axis's factors, less the outermost."""
    template = template_of(task.workload)
    knobs = template.plain | others
    given = list(others.values())
    for axis, factors in levels.items():
        names, extent = template.levels[axis]
        knobs.update(zip(names, factors, strict=True))
        given += factors
        if not 0 < math.prod(factors) <= 2 * extent:
            raise ValueError(f"axis {axis} of {extent} cannot be split into {list(factors)}")
    if set(map(type, given)) != {int} or min(given) < 0 or max(given) > _LARGEST_KNOB:
        raise ValueError("a knob is not a small whole number")
    if len(knobs) != len(template.plain):
        raise SkippedError(NOT_TILED)
    if target.startswith(_OTHER_GPU_KINDS):
        task = task.noting(f"built for {target.split()[0]}")
    return LogRecord(task, knobs, target)


def fetch_width(vector: int) -> int:
    return math.gcd(vector, _WIDEST_FETCH)


def expect_gpu(target: str) -> None:
    if not target.startswith(_OUR_KINDS + _OTHER_GPU_KINDS):
        raise SkippedError(NOT_GPU)


def flattened(arguments: Iterable[Any]) -> list[Any]:
    return [
        value
        for argument in arguments
        for value in (flattened(argument) if isinstance(argument, list) else [argument])
    ]


def is_typed(arguments: Sequence[Any]) -> bool:
    """Tells whether a task's arguments name a dtype, and skips the task for any but float32."""
    dtypes = {v for v in flattened(arguments) if isinstance(v, str) and _DTYPE.fullmatch(v)}
    if dtypes - {"float32"}:
        raise SkippedError(NOT_FLOAT32)
    return bool(dtypes)


def unknown_task(name: str) -> SkippedError:
    return SkippedError(f"{UNKNOWN_TASK} {name[:LONGEST_NAME]!r}")


def timing_of(seconds: Sequence[Any], error: int, created: float, toolchain: str) -> Timing:
    if error == 0 and seconds and max(seconds) < _FAILED_S:
        if not all(time > 0 for time in seconds):
            raise ValueError("a time is not above zero")
        return Timing(Outcome.OK, [1e3 * time for time in seconds], 0, _moment(created), toolchain)
    outcome = _OUTCOMES.get(error, Outcome.RUN_ERROR)
    return Timing(outcome, [], int(error), _moment(created), toolchain)


def _moment(created: float) -> float:
    return float(created) if math.isfinite(created) else 0.0
