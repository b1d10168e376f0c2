"""The formulas of features/cuda.json: a schedule's profile, relative to the GPU."""

import numpy as np

from autosched.backends.cuda.cost import GpuCost
from autosched.costmodel.estimate import default_cycles
from autosched.costmodel.feature_sets import feature_set
from autosched.spaces.space import Space

FEATURES = feature_set("cuda")


def featurize(space: Space, points: np.ndarray) -> np.ndarray:
    """One row for each point, in the order of `FEATURES.names`."""
    gpu, p = space.machine.device, _cost(space, points)
    fmas = space.workload.flops / 2
    peak_cycles = fmas / (gpu.sms * gpu.cores_per_sm)
    memory_rate = 1e3 * gpu.memory_gb_per_s / (gpu.clock_mhz * gpu.sms)
    values = {
        "estimated_speed": peak_cycles / p.cycles,
        "estimated_gain": default_cycles(space.workload, space.machine) / p.cycles,
        "warps": p.warps,
        "full_lanes": p.threads / (p.warps * gpu.warp_size),
        "occupancy": p.active * p.warps * gpu.warp_size / gpu.threads_per_sm,
        "active_blocks": p.active,
        "waves": p.blocks / (p.resident * gpu.sms),
        "blocks_per_sm": p.blocks / gpu.sms,
        "balance": p.blocks / gpu.sms / p.busiest_blocks,
        "useful_fmas": fmas / p.blocks / p.threads / p.steps / p.fmas,
        "accumulators": p.accumulators,
        "virtual_threads": p.virtual_threads,
        "registers": p.registers,
        "spilled": p.spilled,
        "shared_memory": p.shared_bytes / gpu.shared_bytes_per_sm,
        "steps": p.steps,
        "step_fmas": p.fmas,
        "shared_loads_per_fma": p.shared_loads / p.fmas,
        "bank_conflicts": p.shared_cycles / np.maximum(p.shared_loads, 1e-9),
        "fetches": p.fetches,
        "fetch_width": p.useful_fetched_bytes / p.threads / p.fetches,
        "coalescing": p.useful_fetched_bytes / p.fetched_bytes,
        "store_coalescing": space.itemsize * p.threads * p.accumulators / p.stored_bytes,
        "roofline": p.fetched_bytes / memory_rate * gpu.cores_per_sm / p.threads / p.fmas,
        "latency_bound": p.latency_cycles / (p.active * p.throughput_cycles),
        "unrolled": p.unrolled,
        "fetches_unrolled": p.fetches_unrolled,
        "prefetch": p.prefetch,
        "split": p.split,
        "portable": p.portable,
        "work": peak_cycles / gpu.clock_mhz,
        "footprint_l2": space.workload.tensor_bytes / gpu.l2_bytes,
    }
    return FEATURES.table(values, len(points))


def _cost(space: Space, points: np.ndarray) -> GpuCost:
    cost = space.cost(points)
    assert isinstance(cost, GpuCost)
    return cost
