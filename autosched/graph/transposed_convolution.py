"""Writes a transposed convolution as ordinary ones, which multiply by no inserted zeros.

The outputs at one place in each stride's cell are a *phase*. A phase meets only some of the
kernel's taps, so it is a convolution of stride 1 with just those. Phases that read the same
inputs become the filters of one convolution. `DepthToSpace` then interleaves the results.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, product

import numpy as np

from autosched.graph.builder import GraphBuilder, constant
from autosched.graph.nodes import Map, Read, Value
from autosched.workloads.base import Workload
from autosched.workloads.concat import Concat
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.depth_to_space import DepthToSpace
from autosched.workloads.sizes import ceil_div

MOST_PHASES = 1024  # The parts that a concat's line can hold.
# Phases share a convolution if the cells that this adds at the border cost at most so much.
_MOST_BORDER_SHARE = 0.15
_FEW_FILTERS = 16  # With fewer, a phase alone fills the vectors badly.
# The phases of a grouped convolution must be copied apart, which pays only for more than these.
_MOST_SEPARATE_PHASES = 4


@dataclass(frozen=True)
class _Window:
    """Describes one axis of the convolution that gives a phase."""

    inputs: range  # The part of the input that it reads.
    size: int
    dilation: int
    padding: tuple[int, int]


@dataclass(frozen=True)
class _Phase:
    taps: list[int]  # The kernel's taps that it meets, in the order of its window.
    window: _Window | None  # It is None if no input reaches the phase.


@dataclass(frozen=True, kw_only=True)
class TransposedAxis:
    before: int
    after: int
    kernel: int
    stride: int
    dilation: int = 1
    padding: int = 0  # The outputs that are dropped at the start.
    corner: int = 0  # The outputs of the first cell that lie before the first one that is kept.

    @property
    def cells(self) -> int:
        return ceil_div(self.corner + self.after, self.stride)

    @property
    def phases(self) -> list[_Phase]:
        return [self._phase(number) for number in range(self.stride)]

    def _phase(self, number: int) -> _Phase:
        # Input i meets tap t at the place i * stride + t * dilation, before any are dropped.
        place = number + self.padding - self.corner
        reaches = {tap: place - tap * self.dilation for tap in reversed(range(self.kernel))}
        taps = [tap for tap, reach in reaches.items() if reach % self.stride == 0]
        if not taps:
            return _Phase(taps, None)
        first = reaches[taps[0]] // self.stride
        end = reaches[taps[-1]] // self.stride + self.cells
        inputs = range(max(0, first), min(self.before, end))
        if not inputs:
            return _Phase(taps, None)
        gap = self.dilation // math.gcd(self.dilation, self.stride) if len(taps) > 1 else 1
        padding = inputs.start - first, end - inputs.stop
        return _Phase(taps, _Window(inputs, len(taps), gap, padding))


def transposed_convolution(
    graph: GraphBuilder,
    data: Value,
    weights: Value,
    axes: Sequence[TransposedAxis],
    *,
    groups: int,
    serves: Callable[[Workload], bool],
) -> Value:
    """Returns the result for NCHW data, and constant weights of [channel][filter][row][column]."""
    rows, columns = _aligned(axes, filters=weights.shape[1])
    phases = list(product(rows.phases, columns.phases))
    if groups == 1 or len(phases) > _MOST_SEPARATE_PHASES:
        runs = [list(run) for _, run in groupby(phases, lambda pair: [p.window for p in pair])]
    else:
        runs = [[phase] for phase in phases]
    cells = rows.cells, columns.cells
    parts = [_convolved(graph, data, weights, run, groups=groups, cells=cells) for run in runs]
    stacked = _stacked(graph, parts)
    if len(phases) == 1:
        return stacked
    spread = DepthToSpace(
        batch=data.shape[0],
        channels=stacked.shape[1],
        image=cells,
        stride=(rows.stride, columns.stride),
        out_image=(rows.after, columns.after),
        corner=(rows.corner, columns.corner),
    )
    if not serves(replace(spread, batch=1)):
        return _interleaved_by_views(graph, stacked, spread)
    gain = np.ones(spread.output_shape[1])
    return graph.kernel(spread, data=stacked, gain=constant(gain), shift=constant(0 * gain))


def _aligned(axes: Sequence[TransposedAxis], filters: int) -> Sequence[TransposedAxis]:
    """Starts the cells where the kernel starts, if all phases then share a window cheaply."""
    moved = [replace(axis, corner=axis.padding % axis.stride) for axis in axes]
    is_shared = all(len({phase.window for phase in axis.phases}) == 1 for axis in moved)
    growth = math.prod(axis.cells for axis in moved) / math.prod(axis.cells for axis in axes)
    is_cheap = growth <= 1 + _MOST_BORDER_SHARE or filters < _FEW_FILTERS
    return moved if is_shared and is_cheap else axes


def _convolved(
    graph: GraphBuilder,
    data: Value,
    weights: Value,
    phases: Sequence[tuple[_Phase, _Phase]],
    *,
    groups: int,
    cells: tuple[int, int],
) -> Value:
    """Returns phases that share their windows, with the channels as [phase][group][filter]."""
    batch, channels = data.shape[:2]
    group_filters = weights.shape[1]
    shape = (batch, len(phases) * groups * group_filters, *cells)
    rows, columns = (phase.window for phase in phases[0])
    if rows is None or columns is None:
        zeros = Value(shape, data.dtype)
        graph.nodes.append(Map(zeros, Read(constant(0.0), axes=())))
        return zeros
    if (len(rows.inputs), len(columns.inputs)) != data.shape[2:]:
        data = graph.slice(data, {2: rows.inputs, 3: columns.inputs})
    (top, bottom), (left, right) = rows.padding, columns.padding
    conv = Conv2d(
        batch=batch,
        channels=channels,
        image=(len(rows.inputs), len(columns.inputs)),
        filters=shape[1],
        kernel=(rows.size, columns.size),
        dilation=(rows.dilation, columns.dilation),
        padding=(top, left, bottom, right),
        groups=groups,
    )
    result = graph.kernel(conv, data=data, weights=_filters(weights, phases, groups))
    if groups == 1 or len(phases) == 1:
        return result
    by_group = graph.reshape(result, (batch, groups, len(phases), group_filters * math.prod(cells)))
    return graph.reshape(graph.transpose(by_group, (0, 2, 1, 3)), shape)


def _filters(weights: Value, phases: Sequence[tuple[_Phase, _Phase]], groups: int) -> Value:
    """Returns a convolution's weights, with its filters as [group][phase][filter]."""

    def gathered(array: np.ndarray) -> np.ndarray:
        by_group = array.reshape(groups, -1, *array.shape[1:]).swapaxes(1, 2)
        taps = [by_group[..., row.taps, :][..., column.taps] for row, column in phases]
        stacked = np.stack(taps, axis=1)
        return stacked.reshape(-1, *stacked.shape[3:])

    assert weights.constant is not None
    filters = constant(gathered(weights.constant))
    filters.scales = None if weights.scales is None else gathered(weights.scales)
    return filters


def _stacked(graph: GraphBuilder, parts: Sequence[Value]) -> Value:
    """Joins images along their channels."""
    if len(parts) == 1:
        return parts[0]
    batch, _, height, width = parts[0].shape
    concat = Concat(batch, tuple(math.prod(part.shape[1:]) for part in parts))
    shape = (batch, sum(part.shape[1] for part in parts), height, width)
    return graph.kernel(concat, shape, **dict(zip(concat.inputs, parts, strict=True)))


def _interleaved_by_views(graph: GraphBuilder, stacked: Value, spread: DepthToSpace) -> Value:
    """Returns the same as the kernel, for a device that has no template for it."""
    batch, channels, height, width = spread.output_shape
    top, left = spread.corner
    cells = graph.reshape(stacked, (batch, *spread.stride, channels, *spread.image))
    whole_image = (size * step for size, step in zip(spread.image, spread.stride, strict=True))
    whole = graph.transpose(cells, (0, 3, 4, 1, 5, 2))
    whole = graph.reshape(whole, (batch, channels, *whole_image))
    return graph.slice(whole, {2: range(top, top + height), 3: range(left, left + width)})
