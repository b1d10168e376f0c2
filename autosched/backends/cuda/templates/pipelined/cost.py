"""Estimates the cycles of a pipelined product, by the unit of an SM that holds it back."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autosched.backends.cuda.cost import FETCH_LATENCY, LAUNCH, GpuCost
from autosched.backends.cuda.templates.pipelined.blocking import Blocking
from autosched.backends.cuda.templates.pipelined.instructions import CHUNK_BYTES, WARP
from autosched.devices.gpu import Gpu
from autosched.spaces.cost import Quantity

# These are rough, and the same for every card. Rates are for each cycle of one SM.
_SCHEDULERS = 4  # Each issues one instruction a cycle, and has one tensor core.
_MOST_TF32_RATE = 640  # Faster tensor cores reach their peak only through `wgmma`.
_SHARED_RATE = 128  # Bytes.
_L2_RATE = 36  # Bytes, while every SM reads.
_LONE_L2_RATE = 56
_MEMORY_RATE = 10
_SLICE_LATENCY = 40  # Cycles from an `ldmatrix` to the sums that it feeds.
_BARRIER = 30  # Cycles.
_START = 300  # Cycles of working out addresses.
_JOINING_LATENCY = 1400  # Cycles of two fences and an atomic.
_OVERLAP = 3  # Units that work side by side take this norm of their times.
_MISSED_SHARE = 0.2  # L2 is taken to miss this share of what each wave of blocks reads anew.
_SECTOR_BYTES = 32


@dataclass(frozen=True, kw_only=True)
class PipelineCost(GpuCost):
    mma_cycles: Quantity  # What one step takes a warp on its own tensor core.
    slices: Quantity
    other_instructions: Quantity  # In one step, beside the products.
    joined_bytes: Quantity  # What one block of a split reduction stores.
    stores: Quantity  # Instructions of one thread.

    @cached_property
    def _l2_rate(self) -> Quantity:
        return np.clip(_L2_RATE * self.gpu.sms / self.blocks, _L2_RATE, _LONE_L2_RATE)

    @cached_property
    def throughput_cycles(self) -> Quantity:
        tensor_cores = self.warps * self.mma_cycles / _SCHEDULERS
        issue = self.warps * self.other_instructions / _SCHEDULERS
        shared = self.warps * self.shared_cycles * 4 + self.fetched_bytes / _SHARED_RATE
        return _side_by_side(tensor_cores, issue, shared, self.fetched_bytes / self._l2_rate)

    @cached_property
    def latency_cycles(self) -> Quantity:
        work = _side_by_side(
            self.mma_cycles, 2 * self.other_instructions, self.slices * _SLICE_LATENCY
        )
        # A copy starts so many steps before it is waited for.
        lead = self.stages - 1 - 1 / self.slices
        fetching_share = np.maximum(0, 1 - (self.stages - 1) / self.steps)
        return _BARRIER + _side_by_side(work, fetching_share * FETCH_LATENCY / lead)

    @cached_property
    def cycles(self) -> Quantity:
        """Returns the whole program's cycles. The default is the point with the fewest."""
        step = _side_by_side(self.active * self.throughput_cycles, self.latency_cycles)
        storing = _side_by_side(
            self.active * self.stored_bytes / self._l2_rate,
            4 * self.accumulators + 20 * self.stores,
        )
        is_split = self.split > 1
        sharing = _JOINING_LATENCY + self.active * self.joined_bytes / self._l2_rate
        joining = FETCH_LATENCY + self.split * self.joined_bytes / _LONE_L2_RATE
        ends = _START + FETCH_LATENCY + storing / self.split + np.where(is_split, sharing, 0)
        waves = self.busiest_blocks / self.active
        # From the second wave on, one block's ends overlap the steps of the others.
        exposed_ends = ends * (1 + (waves - 1) / np.sqrt(self.active))
        whole_waves = (waves + np.ceil(waves)) / 2
        missed = _MISSED_SHARE * waves * self.wave_bytes / (_MEMORY_RATE * self.gpu.sms)
        copies = self.other_launches * LAUNCH + self.other_bytes / (_L2_RATE * self.gpu.sms)
        core = whole_waves * self.steps * step + exposed_ends + missed
        return LAUNCH + copies + core + np.where(is_split, joining + storing, 0)


def pipeline_cost(blocking: Blocking, gpu: Gpu) -> PipelineCost:
    gemm, knobs = blocking.gemm, blocking.knobs
    mma, output = gemm.mma, gemm.workload.output
    gain = mma.gain_on(gpu)
    rate = min(gain * gpu.cores_per_sm, _MOST_TF32_RATE * mma.rate)
    fmas = blocking.sums * blocking.depth
    loads = knobs["slices"] * blocking.matrix_loads
    left_turns, right_turns = blocking.turns
    copying = left_turns * (8 if any(gemm.gathered.padding) else 4) + 2 * right_turns
    products = knobs["slices"] * knobs["m_tiles"] * knobs["n_tiles"]
    # Each word of the factors is rounded for TF32, and some are added up for INT8.
    on_words = 4 * loads * (2 if mma.rounds_factors else mma.is_integer / 2)
    fetched = CHUNK_BYTES * (math.prod(blocking.left_box) + math.prod(blocking.right_box))
    store_bytes = blocking.store_width * output.dtype.itemsize
    # Four lanes share a row. In a plain image, eight share a channel.
    stretch = 4 * store_bytes if gemm.has_channels_last(output) else 8 * store_bytes
    results = blocking.rows * blocking.columns
    copied = gemm.copies_left * (gemm.left.nbytes + gemm.workload.inputs["data"].nbytes)
    copied += gemm.copies_right * 2 * gemm.product.weights.nbytes
    return PipelineCost(
        gpu=gpu,
        threads=blocking.threads,
        blocks=math.prod(blocking.grid),
        steps=blocking.steps,
        accumulators=blocking.sums,
        registers=blocking.registers,
        shared_bytes=blocking.shared_bytes + gpu.reserved_shared_bytes,
        fmas=fmas,
        shared_loads=loads,
        shared_cycles=loads,
        fetches=left_turns + right_turns,
        fetched_bytes=fetched,
        useful_fetched_bytes=fetched,
        stored_bytes=results * output.dtype.itemsize * np.maximum(1, _SECTOR_BYTES / stretch),
        unrolled=fmas,
        prefetch=1,
        split=knobs["split"],
        portable=0,
        other_launches=gemm.copies_left + gemm.copies_right,
        other_bytes=copied,
        gain=gain,
        stages=knobs["stages"],
        swizzle=knobs["swizzle"],
        store_bytes=store_bytes,
        wave_bytes=_wave_bytes(blocking, gpu),
        mma_cycles=WARP * fmas * _SCHEDULERS / rate,
        slices=knobs["slices"],
        other_instructions=20 + products + loads + copying + on_words,
        joined_bytes=results * mma.sums.itemsize,
        stores=blocking.sums / blocking.store_width,
    )


def _wave_bytes(blocking: Blocking, gpu: Gpu) -> Quantity:
    """Returns the distinct bytes of factors that one block on each SM reads, in their order."""
    gemm = blocking.gemm
    down, across = blocking.tiles
    blocks = np.minimum(gpu.sms, down * across)
    band = np.minimum(blocking.knobs["band"], down)
    columns = np.minimum(across, blocks / band)
    row_bytes = gemm.left.nbytes / gemm.batch / gemm.rows
    column_bytes = gemm.depth * gemm.mma.right.itemsize
    return blocks / columns * blocking.rows * row_bytes + columns * blocking.columns * column_bytes


def _side_by_side(*cycles: Quantity) -> Quantity:
    return sum(np.power(each, _OVERLAP, dtype=float) for each in cycles) ** (1 / _OVERLAP)
