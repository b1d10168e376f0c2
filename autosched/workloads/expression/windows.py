"""Recognises the sliding windows of a convolution or a pool in a stage's indices."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autosched.workloads.expression.evaluate import linear_form, value_of
from autosched.workloads.expression.operands import NoOperatorError, every_place, whole_axes
from autosched.workloads.expression.terms import Load, Stage, Term, indices_in, is_position
from autosched.workloads.expression.workload import Expression

_LONGEST_STEP = 2**20  # It bounds strides, dilations and padding.


class Window(NamedTuple):
    """Describes how one dimension of the data is read."""

    place: int | None = None  # It is None for a dimension that the data lacks.
    axis: str | None = None
    tap: str | None = None
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int] = (0, 0)

    @property
    def is_in_step(self) -> bool:
        return self == Window(self.place, self.axis)


class Convolution(NamedTuple):
    """Holds the dimensions and the axes that make up each axis of NCHW and of OIHW."""

    batch: list[Window]
    channels: list[int]
    image: list[Window]
    filters: list[str]
    depth: list[str]
    groups: int

    @property
    def data_groups(self) -> list[list[Any]]:
        batch = [window.place for window in self.batch]
        return [batch, self.channels, *(_some(window.place) for window in self.image)]

    @property
    def weight_groups(self) -> list[list[str]]:
        return [self.filters, self.depth, *(_some(window.tap) for window in self.image)]

    @property
    def result_groups(self) -> list[list[str]]:
        batch = [axis for window in self.batch for axis in _some(window.axis)]
        return [batch, self.filters, *(_some(window.axis) for window in self.image)]

    @property
    def stride(self) -> list[int]:
        return [window.stride for window in self.image]

    @property
    def dilation(self) -> list[int]:
        return [window.dilation for window in self.image]

    @property
    def padding(self) -> list[int]:
        return [window.padding[end] for end in (0, 1) for window in self.image]


def convolution_of(stage: Stage, data: Load, weights: Load, expression: Expression) -> Convolution:
    """Reads the sum of products of two loads as a convolution in one or two dimensions."""
    weight_axes = whole_axes(weights, stage, expression)
    filters = [axis for axis in stage.spatial_axes if axis in weight_axes]
    shape = expression.tensors[data.tensor].shape
    windows, channels = [], []
    for place, (index, size) in enumerate(zip(data.indices, shape, strict=True)):
        if window := window_of(place, index, size, stage, filters):
            windows.append(window)
        elif size > 1:
            channels.append(place)
        elif linear_form(index, stage.axes) != (0, {}):
            raise NoOperatorError
    # A dimension that is read whole and in step is a batch, unless the image lacks one.
    windows.sort(key=lambda window: not window.is_in_step)
    batch = windows[:-2]
    image = [Window(), Window(), *sorted(windows[-2:])][-2:]
    taps = [window.tap for window in image if window.tap]
    depth = [a for a, size in stage.reduced_axes.items() if size > 1 and a not in taps]
    is_plain_batch = all(window.is_in_step for window in batch)
    if not (windows and is_plain_batch) or len(channels) > 1 or len(depth) > 1:
        raise NoOperatorError
    if not {*depth, *taps} <= set(weight_axes):
        raise NoOperatorError
    index, size = (data.indices[channels[0]], shape[channels[0]]) if channels else (0, 1)
    groups = _groups(index, size, stage, filters, depth)
    return Convolution(batch, channels, image, filters, depth, groups)


def window_of(
    place: int, index: Term, size: int, stage: Stage, filters: Sequence[str] = ()
) -> Window | None:
    """Returns the window of a dimension that moves with the results, and None for the channels."""
    offset, steps = linear_form(index, stage.axes) or (0, {})
    moving = [axis for axis in steps if axis in stage.spatial_axes and axis not in filters]
    if not moving:
        return None
    axis, (tap, *further) = moving[0], [*(other for other in steps if other != moving[0]), None]
    if offset > 0 or min(steps.values()) < 1 or further[1:] or tap in stage.spatial_axes:
        raise NoOperatorError
    reach = sum(step * (stage.axes[name] - 1) for name, step in steps.items())
    beyond = offset + reach + 1 - size
    if beyond <= -steps[axis]:  # A convolution would give more results than it has.
        raise NoOperatorError
    if max(-offset, beyond, *steps.values()) > _LONGEST_STEP:
        raise NoOperatorError
    return Window(place, axis, tap, steps[axis], steps.get(tap or "", 1), (-offset, max(0, beyond)))


def _groups(index: Term, channels: int, stage: Stage, filters: list[str], depth: list[str]) -> int:
    """Returns the groups of a convolution that reads its channels at this index."""
    axes = [*filters, *depth]
    each = math.prod(stage.axes[axis] for axis in depth)
    if channels == each and linear_form(index, stage.axes) == (0, dict.fromkeys(depth, 1)):
        return 1
    moving = {axis for axis in indices_in(index) if stage.axes[axis] > 1}
    if not is_position(index) or not moving <= set(axes):
        raise NoOperatorError
    sizes = [stage.axes[axis] for axis in axes]
    read = np.broadcast_to(value_of(index, every_place(stage, axes)), sizes).reshape(-1, each)
    groups = channels // each
    if channels % each or len(read) % groups:
        raise NoOperatorError
    if not np.array_equal(
        read, np.arange(channels).reshape(groups, each).repeat(len(read) // groups, 0)
    ):
        raise NoOperatorError
    return groups


def _some(item: Any) -> list[Any]:
    return [] if item is None else [item]
