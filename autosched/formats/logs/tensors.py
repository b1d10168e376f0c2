"""Builds workloads from fused tasks, which are known only by their tensors and tiled loops."""

from collections.abc import Sequence
from dataclasses import replace

from autosched.formats.logs.record import (
    CHANNELS_LAST,
    OTHER_OPERATOR,
    TRANSPOSED,
    WINOGRAD,
    SkippedError,
    Task,
)
from autosched.formats.logs.shapes import Shape, convolution, from_channels_last, product
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.matmul import Dense

GUESSED_PADDING = "padding inferred from the shapes"

_WINOGRAD_TILES = [(4, 4), (6, 6)]  # The first two of the five loops of Winograd's product.


def split_flat(sizes: Sequence[int], rank: int) -> list[Shape]:
    """Returns the tensors of a key that runs their sizes together. Only a bias has a lower rank."""
    operands = list(sizes[:-rank])
    output = list(sizes[-rank:])
    last = []
    if len(operands) % rank and operands[-rank:] == output:  # A residual follows the bias.
        operands = operands[:-rank]
        last = [output]
    leading = [operands[start : start + rank] for start in range(0, len(operands), rank)]
    return [*leading, *last, output]


def task_from_tensors(tensors: Sequence[Shape], extents: Sequence[int]) -> Task:
    """Returns a fused task, from its tensors, output last, and the extents of its tiled loops."""
    *operands, output = (list(shape) for shape in tensors)
    outer, reduced = list(extents[: len(output)]), list(extents[len(output) :])
    if outer == output and reduced:
        # Relay puts a residual first or last.
        for first in range(len(operands) - 1):
            data, weights = operands[first : first + 2]
            if task := _core(data, weights, output, reduced):
                added = operands[:first] + operands[first + 2 :]
                return _with_added(task, added, output)
    is_winograd = len(extents) == 5 and tuple(extents[:2]) in _WINOGRAD_TILES
    raise SkippedError(WINOGRAD if is_winograd else OTHER_OPERATOR)


def _core(
    data: list[int], weights: list[int], output: list[int], reduced: list[int]
) -> Task | None:
    if len(data) != len(output) or len(weights) != len(output):
        return None
    if len(output) == 4:
        return _convolution(data, weights, output, reduced) or _channels_last(
            data, weights, output, reduced
        )
    if len(output) > 3 or len(reduced) != 1 or data != [*output[:-1], *reduced]:
        return None
    *batch, rows, columns = output
    workload = product(batch[0] if batch else None, rows, reduced[0], columns)
    if weights == [*batch, columns, *reduced]:
        return Task(workload, TRANSPOSED)
    return Task(workload) if weights == [*batch, *reduced, columns] else None


def _convolution(data: Shape, weights: Shape, output: Shape, reduced: Shape) -> Task | None:
    depthwise = len(reduced) == 2
    if data[:2] != [output[0], output[1] if depthwise else reduced[0]]:
        return None
    per_filter = [1, *reduced] if depthwise else reduced
    if weights != [output[1], *per_filter]:
        return None
    down, (top, bottom), sure_of_rows = _window(data[2], weights[2], output[2])
    across, (left, right), sure_of_columns = _window(data[3], weights[3], output[3])
    padding = top, left, bottom, right
    conv = convolution(data, weights, (down, across), padding, depthwise=depthwise)
    return Task(conv, "" if sure_of_rows and sure_of_columns else GUESSED_PADDING)


def _channels_last(data: Shape, weights: Shape, output: Shape, reduced: Shape) -> Task | None:
    batch, height, width, filters = output
    window, channels = reduced[:2], reduced[2:]
    if weights == [filters, *reduced]:  # OHWI
        weights = [*reduced, filters]
    data, weights = from_channels_last(data, weights, depthwise=not channels)
    task = _convolution(data, weights, [batch, filters, height, width], [*channels, *window])
    return task and task._replace(lossy=CHANNELS_LAST)


def _window(size: int, taps: int, out: int) -> tuple[int, tuple[int, int], bool]:
    """Returns the usual stride and padding that give this output, and whether only they do."""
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
    looks_biased = len(added) > whole or (one_each and whole > 0)
    bias = isinstance(task.workload, Conv2d | Dense) and looks_biased
    residual = len(added) > bias and whole > 0
    lossy = task.lossy or ("more is fused than we fuse" if len(added) > bias + residual else "")
    return Task(replace(task.workload, epilogue=Epilogue.of(bias, residual)), lossy)
