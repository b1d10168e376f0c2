"""The formulas of features/cpu.json: a schedule's profile, relative to the device."""

from functools import lru_cache

import numpy as np

from autosched.features.definitions import feature_set
from autosched.spaces.profile import Profile, Quantity
from autosched.spaces.space import Space

FEATURES = feature_set("cpu")
ESTIMATED_GAIN = FEATURES.names.index("estimated_gain")


def featurize(space: Space, points: np.ndarray) -> np.ndarray:
    """One row for each point, in the order of `FEATURES.names`."""
    device, p = space.machine.device, space.profile(points)
    work = space.workload.flops / (2 * device.lanes)
    accumulators = p.tile_pixels * p.tile_vectors
    operands = np.minimum(p.tile_pixels, p.tile_vectors) + 1
    cycles = _estimated_cycles(p, device.lanes)
    step = np.asarray(p.input_step_bytes, dtype=np.int64)
    values = {
        "estimated_speed": work / (2 * space.machine.threads * cycles),
        "estimated_gain": _default_cycles(space) / cycles,
        "accumulators": accumulators / device.registers,
        "spare_registers": device.registers - accumulators - operands,
        "mean_accumulators": p.fmas / (p.tiles * p.tile_steps),
        "tile_pixels": p.tile_pixels,
        "tile_vectors": p.tile_vectors,
        "loads_per_fma": p.loads / p.fmas,
        "useful_lanes": work / p.fmas,
        "pixel_pointers": p.pixel_pointers,
        "input_block": p.input_block / device.lanes,
        "input_step": step,
        "step_alignment": step & -step,
        "unroll": p.unroll,
        "inner_turns": p.inner_steps / p.unroll,
        "prefetch": p.prefetch,
        "tile_steps": p.tile_steps,
        "passes": p.passes,
        "tile_weights_l1": p.tile_weight_bytes / device.l1_bytes,
        "tile_data_l1": (p.tile_weight_bytes + p.tile_input_bytes) / device.l1_bytes,
        "chunk_input_l1": p.chunk_input_bytes / device.l1_bytes,
        "chunk_data_l2": (p.chunk_input_bytes + p.chunk_output_bytes) / device.l2_bytes,
        "chunk_weights_l2": p.chunk_weight_bytes / device.l2_bytes,
        "weight_reuse": p.weight_reuse,
        "input_reuse": p.input_reuse,
        "l2_traffic": p.l2_traffic_bytes / work,
        "l3_traffic": p.l3_traffic_bytes / work,
        "packing": p.packed_elements / work,
        "unpacking": p.unpacked_elements / work,
        "transposing": p.transposed_elements / work,
        "threads": p.threads,
        "tasks_per_thread": p.tasks / p.threads,
        "balance": 1 / (p.busiest_share * p.threads),
        "weight_splits": p.weight_splits,
        "work": work,
        "footprint_l2": space.workload.tensor_bytes / device.l2_bytes,
    }
    table = np.empty((len(points), len(FEATURES.names)), dtype=np.float32)
    for column, name in enumerate(FEATURES.names):
        table[:, column] = values[name]
    return table


def estimated_cycles(space: Space, points: np.ndarray) -> np.ndarray:
    cycles = _estimated_cycles(space.profile(points), space.machine.device.lanes)
    return np.broadcast_to(cycles, len(points))


@lru_cache(maxsize=256)
def _default_cycles(space: Space) -> float:
    return float(estimated_cycles(space, space.points([space.default]))[0])


def _estimated_cycles(p: Profile, lanes: int) -> Quantity:
    """A rough cost on a core with two FMA units, two load ports and four cycles of latency.

    It only has to put drafts in a sensible order until there are measurements to learn from.
    Look-up ranks with it too, so a change here needs a new `RANKER_VERSION` there.
    """
    steps = p.tiles * p.tile_steps
    issue = np.maximum(np.maximum(p.fmas, p.loads) / 2, 4.5 * steps) + p.loads / 16
    tile_overhead = 20 * p.tiles + p.fmas / p.tile_steps
    # Hardware prefetching hides most of a fetch behind the arithmetic.
    fetches = p.l2_traffic_bytes / 256 + p.l3_traffic_bytes / 64
    copies = (4 * (p.packed_elements + p.unpacked_elements) + 2 * p.transposed_elements) / lanes
    launch = np.where(p.threads > 1, 5000, 0)
    return (issue + tile_overhead + fetches) * p.busiest_share + copies / p.threads + launch
