"""Workloads from the ways that TVM's tasks spell them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from autosched.formats.logs.record import OTHER_OPERATOR, TRANSPOSED, SkippedError, Task
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.lines import parse_line
from autosched.workloads.matmul import BatchMatmul, Dense, Matmul

GROUPED = "grouped convolution"
GUESSED_PADDING = "padding inferred from the shapes"

Shape = Sequence[int]


def convolution(
    data: Shape,
    weights: Shape,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
    *,
    depthwise: bool = False,
) -> Conv2d:
    batch, channels, height, width = data
    filters, depth, rows, columns = weights
    if (filters, depth) != (channels, 1) if depthwise else depth != channels:
        raise SkippedError(GROUPED)
    gaps = _pair(dilation)
    spans = (rows - 1) * gaps[0] + 1, (columns - 1) * gaps[1] + 1
    window = (rows, columns), _pair(stride), gaps, _four_sides(padding, spans)
    if min(*data, *weights, *window[1], *gaps) < 1:
        raise ValueError("a size is not above zero")
    return _checked(
        Conv2d(batch, channels, (height, width), filters, *window, channels if depthwise else 1)
    )


def product(batch: int | None, rows: int, depth: int, columns: int) -> Matmul:
    return _checked(
        Dense(1, rows, depth, columns)
        if batch is None
        else BatchMatmul(batch, rows, depth, columns)
    )


def _checked(workload: Any) -> Any:
    """A workload must come back from its own line, which is its key."""
    return parse_line(workload.line)


def _pair(value: Any) -> tuple[int, int]:
    first, second = (
        (value, value) if isinstance(value, int) else value * 2 if len(value) == 1 else value
    )
    return first, second


def _four_sides(padding: Any, spans: tuple[int, int]) -> tuple[int, int, int, int]:
    """As TOPI reads it: its SAME ignores the stride, and puts the odd pixel first."""
    if isinstance(padding, str):
        rows, columns = {"SAME": (spans[0] - 1, spans[1] - 1), "VALID": (0, 0)}[padding.upper()]
        return (rows + 1) // 2, (columns + 1) // 2, rows // 2, columns // 2
    top, left, bottom, right = (
        padding if not isinstance(padding, int) and len(padding) == 4 else _pair(padding) * 2
    )
    return top, left, bottom, right


def task_from_tensors(tensors: Sequence[Shape], extents: Sequence[int]) -> Task:
    """For a fused task, known by its tensors, output last, and the extents of its tiled loops."""
    *operands, output = (list(shape) for shape in tensors)
    outer, reduced = list(extents[: len(output)]), list(extents[len(output) :])
    if outer == output and reduced:
        # Relay puts a residual first or last.
        for first in range(len(operands) - 1):
            data, weights = operands[first : first + 2]
            if task := _core(data, weights, output, reduced):
                added = operands[:first] + operands[first + 2 :]
                return _with_added(task, added, output)
    raise SkippedError(OTHER_OPERATOR)


def _core(
    data: list[int], weights: list[int], output: list[int], reduced: list[int]
) -> Task | None:
    if len(data) != len(output) or len(weights) != len(output):
        return None
    if len(output) == 4:
        depthwise = len(reduced) == 2
        if data[:2] != [output[0], output[1] if depthwise else reduced[0]]:
            return None
        if weights != [output[1], *[1] * depthwise, *reduced]:
            return None
        (down, top, sure), (across, left, also) = map(_window, data[2:], weights[2:], output[2:])
        padding = top[0], left[0], top[1], left[1]
        conv = convolution(data, weights, (down, across), padding, depthwise=depthwise)
        return Task(conv, "" if sure and also else GUESSED_PADDING)
    if len(output) > 3 or len(reduced) != 1 or data != [*output[:-1], *reduced]:
        return None
    *batch, rows, columns = output
    workload = product(batch[0] if batch else None, rows, reduced[0], columns)
    if weights == [*batch, columns, *reduced]:
        return Task(workload, TRANSPOSED)
    return Task(workload) if weights == [*batch, *reduced, columns] else None


def _window(size: int, taps: int, out: int) -> tuple[int, tuple[int, int], bool]:
    """The usual stride and padding that give this output, and whether no other usual one does."""
    pads = [((taps - 1) // 2, taps // 2), *((pad, pad) for pad in range(taps))]
    for pad in pads:
        for stride in range(1, max(4, taps) + 1):
            if (size + sum(pad) - taps) // stride + 1 == out:
                return stride, pad, taps == 1 or (stride == 1 and pad[0] == pad[1])
    raise SkippedError("a dilated or unusual window")


def _with_added(task: Task, added: list[list[int]], output: list[int]) -> Task:
    # With one row or one pixel the two have the same shape, and a bias is the likelier.
    whole = sum(shape == output for shape in added)
    one_each = len(output) == 2 and output[0] == 1
    bias = isinstance(task.workload, Conv2d | Dense) and (
        len(added) > whole or (one_each and whole > 0)
    )
    residual = len(added) > bias and whole > 0
    lossy = task.lossy or ("more is fused than we fuse" if len(added) > bias + residual else "")
    return Task(replace(task.workload, epilogue=Epilogue(bias, residual)), lossy)
