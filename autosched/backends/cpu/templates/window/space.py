"""Defines the template for depthwise convolution and pooling, where channels do not mix."""

import math
from collections.abc import Iterable

from autosched.backends.cpu.templates.streams.space import Streamed
from autosched.devices.machine import Machine
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.pool2d import Pool2d
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import BLOCKED

_MOST_VECTORS = 12
_MOST_DEFAULT_VECTORS = 8
_UNROLLABLE_WIDTHS = range(2, 8)


class SlidingWindow(Streamed):
    """Each of the `vectors` is one block of channels at one pixel of a row."""

    template = "cpu.window"
    workload: Conv2d | Pool2d

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        if isinstance(workload, Pool2d) or (isinstance(workload, Conv2d) and workload.depthwise):
            return (
                BLOCKED not in workload.layouts
                or workload.channels % machine.device.channel_block == 0
            )
        return False

    @property
    def inner_columns(self) -> range:
        """Returns the output columns whose windows lie wholly inside the image."""
        window = self.workload
        left = window.padding[1]
        step = window.stride[1]
        columns = window.out_image[1]
        last_start = window.image[1] - 1 - (window.kernel[1] - 1) * window.dilation[1]
        first = min(columns, ceil_div(left, step))
        end = min(columns, (last_start + left) // step + 1)
        return range(first, max(first, end))

    @property
    def _row_vectors(self) -> int:
        return max(1, min(len(self.inner_columns), _MOST_VECTORS))

    def _choices(self) -> dict[str, Iterable[int]]:
        unrollable = self.workload.kernel[1] in _UNROLLABLE_WIDTHS
        knobs = {"vectors": range(1, self._row_vectors + 1), "unroll": {0, int(unrollable)}}
        return {**super()._choices(), **knobs}

    def _heuristic(self) -> dict[str, int]:
        # The last tile overlaps the one before it, so the best width nearly divides the row.
        columns = max(1, len(self.inner_columns))
        vectors = min(
            range(1, min(self._row_vectors, _MOST_DEFAULT_VECTORS) + 1),
            key=lambda count: math.ceil(columns / count) * (max(count, 4) + 1),
        )
        return super()._heuristic() | {"vectors": vectors, "unroll": 1}

    def program(self, schedule: Schedule) -> Program:
        from autosched.backends.cpu.templates.window.code import window_program

        return window_program(self.workload, self.cpu, self.inner_columns, schedule.knobs)
