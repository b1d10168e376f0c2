"""The formulas of features/cpu.json: a schedule's profile, relative to the device."""

import numpy as np

from autosched.backends.cpu.cost import CpuCost
from autosched.costmodel.estimate import default_cycles
from autosched.costmodel.feature_sets import feature_set
from autosched.spaces.space import Space

FEATURES = feature_set("cpu")


def featurize(space: Space, points: np.ndarray) -> np.ndarray:
    """One row for each point, in the order of `FEATURES.names`."""
    device, p = space.machine.device, _cost(space, points)
    work = space.workload.flops / (2 * p.lanes)
    accumulators = p.tile_pixels * p.tile_vectors
    operands = np.minimum(p.tile_pixels, p.tile_vectors) + 1
    cycles = p.cycles
    step = np.asarray(p.input_step_bytes, dtype=np.int64)
    values = {
        "estimated_speed": work / (2 * space.machine.threads * cycles),
        "estimated_gain": default_cycles(space.workload, space.machine) / cycles,
        "accumulators": accumulators / device.registers,
        "spare_registers": device.registers - accumulators - operands,
        "mean_accumulators": p.fmas / (p.tiles * p.tile_steps),
        "tile_pixels": p.tile_pixels,
        "tile_vectors": p.tile_vectors,
        "loads_per_fma": p.loads / p.fmas,
        "useful_lanes": work / p.fmas,
        "pixel_pointers": p.pixel_pointers,
        "input_block": p.input_block / p.lanes,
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
        "output_tile": p.output_tile,
        "transforming": p.transform_cycles / work,
        "weight_stream": p.weight_bytes / p.fmas,
        "weights_l3": p.weight_bytes / device.l3_bytes,
        "work": work,
        "footprint_l2": space.workload.tensor_bytes / device.l2_bytes,
    }
    return FEATURES.table(values, len(points))


def _cost(space: Space, points: np.ndarray) -> CpuCost:
    cost = space.cost(points)
    assert isinstance(cost, CpuCost)
    return cost
