"""Computes the features of features/cuda.json: a schedule's cost, relative to the GPU."""

from typing import Any

import numpy as np

from autosched.backends.cuda.cost import GpuCost
from autosched.spaces.space import Space


def feature_columns(space: Space, points: np.ndarray) -> dict[str, Any]:
    gpu = space.machine.device
    cost = space.cost(points)
    assert isinstance(cost, GpuCost)
    fmas = space.workload.flops / 2
    cores = gpu.cores_per_sm * cost.gain
    result_bytes = space.workload.output.dtype.itemsize
    peak_cycles = fmas / (gpu.sms * cores)
    memory_rate = 1e3 * gpu.memory_gb_per_s / (gpu.clock_mhz * gpu.sms)
    return {
        "cycles": cost.cycles,
        "estimated_speed": peak_cycles / cost.cycles,
        "warps": cost.warps,
        "full_lanes": cost.threads / (cost.warps * gpu.warp_size),
        "occupancy": cost.active * cost.warps * gpu.warp_size / gpu.threads_per_sm,
        "active_blocks": cost.active,
        "waves": cost.blocks / (cost.resident * gpu.sms),
        "blocks_per_sm": cost.blocks / gpu.sms,
        "balance": cost.blocks / gpu.sms / cost.busiest_blocks,
        "useful_fmas": fmas / cost.blocks / cost.threads / cost.steps / cost.fmas,
        "accumulators": cost.accumulators,
        "virtual_threads": cost.virtual_threads,
        "registers": cost.registers,
        "spilled": cost.spilled,
        "shared_memory": cost.shared_bytes / gpu.shared_bytes_per_sm,
        "steps": cost.steps,
        "step_fmas": cost.fmas,
        "shared_loads_per_fma": cost.shared_loads / cost.fmas,
        "bank_conflicts": cost.shared_cycles / np.maximum(cost.shared_loads, 1e-9),
        "fetches": cost.fetches,
        "fetch_width": cost.useful_fetched_bytes / cost.threads / cost.fetches,
        "coalescing": cost.useful_fetched_bytes / cost.fetched_bytes,
        "store_coalescing": result_bytes * cost.threads * cost.accumulators / cost.stored_bytes,
        "roofline": cost.fetched_bytes / memory_rate * cores / cost.threads / cost.fmas,
        "latency_bound": cost.latency_cycles / (cost.active * cost.throughput_cycles),
        "unrolled": cost.unrolled,
        "fetches_unrolled": cost.fetches_unrolled,
        "prefetch": cost.prefetch,
        "split": cost.split,
        "portable": cost.portable,
        "work": peak_cycles / gpu.clock_mhz,
        "footprint_l2": space.workload.tensor_bytes / gpu.l2_bytes,
        "element_bytes": space.itemsize,
        "tensor_core_gain": cost.gain,
        "stages": cost.stages,
        "swizzle": cost.swizzle,
        "store_bytes": cost.store_bytes,
        "wave_l2": cost.wave_bytes / gpu.l2_bytes,
    }
