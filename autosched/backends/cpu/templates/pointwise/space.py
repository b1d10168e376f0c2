"""Defines the knobs, loop counts and default of the 1x1 convolution from NCHW to NCHW.

Its vectors hold pixels, where the direct template's hold filters, so nothing is transposed.
docs/schedules.md explains each knob, and code.py writes the code.
"""

import math
from collections.abc import Iterable

import numpy as np

from autosched.backends.cpu.cost import USABLE_CACHE_SHARE, CpuCost
from autosched.backends.cpu.space import CpuSpace
from autosched.backends.cpu.tile_limits import BUSY_SUMS, fits_registers, usual_unroll
from autosched.devices.machine import Machine
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns, columns_of
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.sizes import ceil_div, round_up
from autosched.workloads.tensor import PLAIN

# The last vector repeats some pixels of the one before it, which a smaller image cannot afford.
_LEAST_VECTORS = 8
# A packed panel is on its thread's stack.
_MOST_PANEL_BYTES = 256 * 1024
_MOST_TILE_FILTERS = 14
_MOST_TILE_VECTORS = 7


class PointwiseConv2d(CpuSpace):
    template = "cpu.conv2d.pointwise"
    version = 1
    workload: Conv2d

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return (
            isinstance(workload, Conv2d)
            and not workload.depthwise
            and workload.kernel == workload.stride == (1, 1)
            and not any(workload.padding)
            and workload.layouts == (PLAIN, PLAIN)
            and math.prod(workload.image) >= _LEAST_VECTORS * machine.device.lanes(workload.dtype)
        )

    @property
    def _vectors(self) -> int:
        return int(ceil_div(math.prod(self.workload.image), self.lanes))

    def _panels(self, knobs: Columns) -> np.ndarray:
        """Returns a count of panels that threads share evenly, unless each is then one vector."""
        fewest = ceil_div(self._vectors, knobs["tile_vectors"])
        threads = self.machine.threads // knobs["filter_chunks"]
        threads = threads // np.gcd(threads, self.workload.batch * self.workload.groups)
        even = round_up(fewest, threads)
        return np.maximum(fewest, np.minimum(even, self._vectors // 2))

    def _choices(self) -> dict[str, Iterable[int]]:
        conv, threads = self.workload, self.machine.threads
        divisors = [n for n in range(1, threads + 1) if threads % n == 0]
        return {
            "tile_filters": range(1, min(conv.group_filters, _MOST_TILE_FILTERS) + 1),
            "tile_vectors": range(2, _MOST_TILE_VECTORS + 1),
            "filter_chunks": [n for n in divisors if n <= conv.group_filters],
            "pack": [0, 1],
            "prefetch": [0, 1],
            "unroll": [n for n in (1, 2, 4) if conv.group_channels % n == 0],
            "threaded": [int(threads > 1)],
        }

    def _valid(self, knobs: Columns) -> np.ndarray:
        conv = self.workload
        filters, vectors = knobs["tile_filters"], knobs["tile_vectors"]
        panel_bytes = self.itemsize * conv.group_channels * vectors * self.lanes
        return (
            fits_registers(filters, vectors, self.cpu)
            & (filters * vectors >= min(BUSY_SUMS, 2 * conv.group_filters))
            # A wider tile than the panels need would give the same code.
            & (ceil_div(self._vectors, self._panels(knobs)) == vectors)
            & (knobs["filter_chunks"] <= ceil_div(conv.group_filters, filters))
            & (knobs["pack"] * panel_bytes <= _MOST_PANEL_BYTES)
        )

    def _heuristic(self) -> dict[str, int]:
        conv = self.workload
        # Threads divide the larger of the weights and the image, and share the smaller.
        weights_are_larger = conv.group_filters > conv.batch * math.prod(conv.image)
        return {
            "tile_filters": self.cpu.registers // 4,
            "tile_vectors": 3,
            "filter_chunks": self.machine.threads if weights_are_larger else 1,
            "pack": 1,
            "prefetch": 1,
            "unroll": usual_unroll(self.cpu),
            "threaded": int(self.machine.threads > 1),
        }

    def _cost(self, knobs: Columns) -> CpuCost:
        conv, device, threads = self.workload, self.machine.device, self.machine.threads
        images = conv.batch * conv.groups
        channels, filters = conv.group_channels, conv.group_filters
        pixels = math.prod(conv.image)
        panels = self._panels(knobs)
        chunks = knobs["filter_chunks"]
        filter_tiles = ceil_div(filters, knobs["tile_filters"])
        tasks = images * chunks * panels
        steps = 1.0 * images * channels
        input_step = np.where(knobs["pack"], knobs["tile_vectors"] * self.lanes, pixels)

        # These three are sizes in bytes.
        panel = self.itemsize * channels * (pixels / panels)
        output = self.itemsize * filters * (pixels / panels)
        weights = 1.0 * self.itemsize * channels * filters

        def traffic(cache_bytes: int) -> np.ndarray:
            """Returns the bytes that a cache takes in. A loop that outgrows it fetches again."""
            room = USABLE_CACHE_SHARE * cache_bytes
            input_reads = np.where(panel < room, chunks, filter_tiles)
            weight_reads = np.where(panel + (weights + output) / chunks < room, 1, panels)
            return images * (panels * (panel * input_reads + output) + weights * weight_reads)

        rounding = round_up(filter_tiles, chunks) / filter_tiles
        return CpuCost(
            lanes=self.lanes,
            # A cost's pixels are the side that is broadcast, which here is the filters.
            tile_pixels=knobs["tile_filters"],
            tile_vectors=knobs["tile_vectors"],
            input_step_bytes=self.itemsize * input_step,
            unroll=knobs["unroll"],
            prefetch=knobs["prefetch"],
            inner_steps=channels,
            tile_steps=channels,
            tiles=images * panels * filter_tiles,
            fmas=steps * filters * self._vectors,
            loads=steps * (filters * panels + (filter_tiles + knobs["pack"]) * self._vectors),
            tile_weight_bytes=self.itemsize * channels * knobs["tile_filters"],
            tile_input_bytes=panel,
            chunk_input_bytes=panel,
            chunk_output_bytes=output / chunks,
            chunk_weight_bytes=weights / chunks,
            input_reuse=filter_tiles / chunks,
            l2_traffic_bytes=traffic(device.l1_bytes),
            l3_traffic_bytes=traffic(device.l2_bytes),
            tasks=tasks,
            threads=threads,
            busiest_share=np.minimum(1, ceil_div(tasks, threads) * rounding / tasks),
            weight_splits=chunks,
            weight_bytes=conv.groups * weights,
        )

    def program(self, schedule: Schedule) -> Program:
        # Imported here because it loads TVM, which the search itself does not need.
        from autosched.backends.cpu.templates.pointwise.code import PointwiseCore, pointwise_program

        panels = int(self._panels(columns_of(schedule)))
        core = PointwiseCore(self.workload, self.dot, panels, **schedule.knobs)
        return pointwise_program(core, self.cpu)
