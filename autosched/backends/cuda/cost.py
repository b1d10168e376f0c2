"""Describes what a schedule makes a GPU do, in terms that all templates share, and its cost."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autosched.devices.gpu import MOST_THREAD_REGISTERS, Gpu
from autosched.spaces.cost import Quantity

# These are rough, and the same for every card, so that cards which differ only in their clocks
# have the same default schedules.
LAUNCH = 3500  # Cycles.
FETCH_LATENCY = 550  # Cycles.
_BARRIERS = 70  # Cycles in each step.
_L2_RATE = 24  # Bytes for each cycle of one SM.
_ISSUE_RATE = 4  # Instructions for each cycle of one SM.


@dataclass(frozen=True, kw_only=True)
class GpuCost:
    """Holds one value for each point, or one for all. Counts are for one thread in one step."""

    gpu: Gpu
    threads: Quantity
    blocks: Quantity
    steps: Quantity = 1
    accumulators: Quantity = 1
    virtual_threads: Quantity = 1
    registers: Quantity = 32
    shared_bytes: Quantity = 0
    fmas: Quantity
    shared_loads: Quantity = 0
    shared_cycles: Quantity = 0  # What those loads take a warp, with their bank conflicts.
    fetches: Quantity  # Instructions that read global memory.
    fetched_bytes: Quantity  # What a block fetches in a step, in whole sectors.
    useful_fetched_bytes: Quantity
    stored_bytes: Quantity  # What a block stores, in whole sectors.
    unrolled: Quantity = 1  # Multiplications in the body of the innermost rolled loop.
    fetches_unrolled: Quantity = 1
    prefetch: Quantity = 0
    split: Quantity = 1
    portable: Quantity = 1
    other_launches: int = 0  # The stages around this one.
    other_bytes: int = 0  # What those stages move.
    gain: float = 1  # The peak rate of `fmas`, over that of the float32 cores.
    stages: Quantity = 1  # The steps that shared memory holds.
    swizzle: Quantity = 0
    store_bytes: Quantity = 0  # The size of one store, where that is a knob.
    wave_bytes: Quantity = 0  # What one block on each SM reads, where their order is a knob.

    @cached_property
    def warps(self) -> Quantity:
        return np.ceil(self.threads / self.gpu.warp_size)

    @cached_property
    def resident(self) -> Quantity:
        """Returns how many blocks one SM can hold."""
        gpu = self.gpu
        slots = self.warps * gpu.warp_size
        registers = np.minimum(self.registers, MOST_THREAD_REGISTERS) * slots
        fitting = np.minimum(gpu.threads_per_sm // slots, gpu.registers_per_sm // registers)
        fitting = np.minimum(fitting, gpu.shared_bytes_per_sm // np.maximum(self.shared_bytes, 1))
        return np.clip(fitting, 1, gpu.blocks_per_sm)

    @cached_property
    def busiest_blocks(self) -> Quantity:
        return np.ceil(self.blocks / self.gpu.sms)

    @cached_property
    def active(self) -> Quantity:
        return np.minimum(self.resident, self.busiest_blocks)

    @cached_property
    def spilled(self) -> Quantity:
        """Returns the share of the sums that live in local memory."""
        room = np.minimum(MOST_THREAD_REGISTERS, self.gpu.registers_per_sm / self.threads)
        return np.clip((self.registers - room) / self.accumulators, 0, 1)

    @cached_property
    def instructions(self) -> Quantity:
        loop_overhead = 4 * self.fmas / self.unrolled
        return (
            self.fmas * (1 + 4 * self.spilled)
            + self.shared_loads
            + loop_overhead
            + 8 * self.fetches
        )

    @cached_property
    def throughput_cycles(self) -> Quantity:
        """Returns the cycles that one step of one block takes from the busiest unit of its SM."""
        arithmetic = self.fmas * self.gpu.warp_size / self.gpu.cores_per_sm
        memory = self.shared_cycles + 2 * self.fetches + 4 * self.fmas * self.spilled
        each = np.maximum(np.maximum(arithmetic, memory), self.instructions / _ISSUE_RATE)
        blend = 0.2 * (arithmetic + memory)
        return np.maximum(self.warps * (each + blend), self.fetched_bytes / _L2_RATE)

    @cached_property
    def latency_cycles(self) -> Quantity:
        """Returns the cycles that one step takes a warp that has the SM to itself."""
        chain = np.maximum(2 * self.instructions, 4 * self.fmas / self.accumulators)
        chain = chain + 20 * self.fmas / self.unrolled
        waits = FETCH_LATENCY * np.where(self.fetches_unrolled, 1, np.maximum(1, self.fetches / 2))
        return _BARRIERS + np.where(self.prefetch, np.maximum(chain, waits), chain + waits)

    @cached_property
    def cycles(self) -> Quantity:
        """Returns an estimate of the whole program's cycles.

        It only has to put drafts in a sensible order until there are measurements to learn from.
        Defaults and look-up rank with it too, so a change here needs new versions of the CUDA
        templates.
        """
        step = np.hypot(self.active * self.throughput_cycles, self.latency_cycles)
        wave = self.steps * step + FETCH_LATENCY + self.active * self.stored_bytes / _L2_RATE
        joining = LAUNCH + self.busiest_blocks * self.stored_bytes / _L2_RATE
        waves = np.ceil(2 * self.busiest_blocks / self.active) / 2
        others = self.other_launches * LAUNCH + self.other_bytes / (_L2_RATE * self.gpu.sms)
        return LAUNCH + others + waves * wave + np.where(self.split > 1, joining, 0)
