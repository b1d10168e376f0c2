"""Builds workloads from the ways that TVM's tasks spell them."""

from collections.abc import Sequence
from typing import Any

from autosched.formats.logs.record import SkippedError
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.lines import parse_line
from autosched.workloads.matmul import BatchMatmul, Dense, Matmul

GROUPED = "grouped convolution"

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
    is_grouped = (filters, depth) != (channels, 1) if depthwise else depth != channels
    if is_grouped:
        raise SkippedError(GROUPED)
    gaps = pair(dilation)
    steps = pair(stride)
    sides = four_sides(padding, spans((rows, columns), gaps))
    if min(*data, *weights, *steps, *gaps) < 1:
        raise ValueError("a size is not above zero")
    conv = Conv2d(
        batch=batch,
        channels=channels,
        image=(height, width),
        filters=filters,
        kernel=(rows, columns),
        stride=steps,
        dilation=gaps,
        padding=sides,
        groups=channels if depthwise else 1,
    )
    return _checked(conv)


def tutorial_convolution(arguments: Sequence[Any]) -> Conv2d:
    """Returns the convolution of TVM's tutorials, whose two tuners take arguments in this order."""
    batch, height, width, filters, channels, rows, columns, *window = arguments
    data = batch, channels, height, width
    weights = filters, channels, rows, columns
    return convolution(data, weights, *window)


def product(batch: int | None, rows: int, depth: int, columns: int) -> Matmul:
    if batch is None:
        return _checked(Dense(1, rows, depth, columns))
    return _checked(BatchMatmul(batch, rows, depth, columns))


def _checked(workload: Any) -> Any:
    """Returns the workload as read back from its own line, which must work as its key."""
    return parse_line(workload.line)


def pair(value: Any) -> tuple[int, int]:
    if isinstance(value, int):
        return value, value
    first, second = value * 2 if len(value) == 1 else value
    return first, second


def spans(kernel: Shape, gaps: Shape) -> tuple[int, int]:
    """Returns the rows and columns that a dilated window reaches over."""
    return (kernel[0] - 1) * gaps[0] + 1, (kernel[1] - 1) * gaps[1] + 1


def from_channels_last(data: Shape, weights: Shape, *, depthwise: bool) -> tuple[Shape, Shape]:
    """Returns NHWC data and HWIO weights as NCHW and OIHW. A depthwise filter comes as HWOI."""
    batch, height, width, channels = data
    rows, columns, third, fourth = weights
    leading = (third, fourth) if depthwise else (fourth, third)
    return [batch, channels, height, width], [*leading, rows, columns]


def four_sides(padding: Any, reach: tuple[int, int]) -> tuple[int, int, int, int]:
    """Returns the padding at the top, left, bottom and right, as TOPI reads it.

    Its SAME ignores the stride, and puts the odd pixel first.
    """
    if isinstance(padding, str):
        rows, columns = {"SAME": (reach[0] - 1, reach[1] - 1), "VALID": (0, 0)}[padding.upper()]
        return (rows + 1) // 2, (columns + 1) // 2, rows // 2, columns // 2
    if isinstance(padding, int) or len(padding) != 4:
        rows, columns = pair(padding)
        return rows, columns, rows, columns
    top, left, bottom, right = padding
    return top, left, bottom, right
