"""Computes the features of features/cpu.json: a schedule's cost, relative to the device."""

from typing import Any

import numpy as np

from autosched.backends.cpu.cost import CpuCost
from autosched.spaces.space import Space


def feature_columns(space: Space, points: np.ndarray) -> dict[str, Any]:
    device = space.machine.device
    cost = space.cost(points)
    assert isinstance(cost, CpuCost)
    work = space.workload.flops / (2 * cost.lanes)
    accumulators = cost.tile_pixels * cost.tile_vectors
    operands = np.minimum(cost.tile_pixels, cost.tile_vectors) + 1
    step = np.asarray(cost.input_step_bytes, dtype=np.int64)
    return {
        "cycles": cost.cycles,
        "estimated_speed": work / (2 * space.machine.threads * cost.cycles),
        "accumulators": accumulators / device.registers,
        "spare_registers": device.registers - accumulators - operands,
        "mean_accumulators": cost.fmas / (cost.tiles * cost.tile_steps),
        "tile_pixels": cost.tile_pixels,
        "tile_vectors": cost.tile_vectors,
        "loads_per_fma": cost.loads / cost.fmas,
        "useful_lanes": work / cost.fmas,
        "pixel_pointers": cost.pixel_pointers,
        "input_block": cost.input_block / cost.lanes,
        "input_step": step,
        "step_alignment": step & -step,
        "unroll": cost.unroll,
        "inner_turns": cost.inner_steps / cost.unroll,
        "prefetch": cost.prefetch,
        "tile_steps": cost.tile_steps,
        "passes": cost.passes,
        "tile_weights_l1": cost.tile_weight_bytes / device.l1_bytes,
        "tile_data_l1": (cost.tile_weight_bytes + cost.tile_input_bytes) / device.l1_bytes,
        "chunk_input_l1": cost.chunk_input_bytes / device.l1_bytes,
        "chunk_data_l2": (cost.chunk_input_bytes + cost.chunk_output_bytes) / device.l2_bytes,
        "chunk_weights_l2": cost.chunk_weight_bytes / device.l2_bytes,
        "weight_reuse": cost.weight_reuse,
        "input_reuse": cost.input_reuse,
        "l2_traffic": cost.l2_traffic_bytes / work,
        "l3_traffic": cost.l3_traffic_bytes / work,
        "packing": cost.packed_elements / work,
        "unpacking": cost.unpacked_elements / work,
        "transposing": cost.transposed_elements / work,
        "threads": cost.threads,
        "tasks_per_thread": cost.tasks / cost.threads,
        "balance": 1 / (cost.busiest_share * cost.threads),
        "weight_splits": cost.weight_splits,
        "output_tile": cost.output_tile,
        "transforming": cost.transform_cycles / work,
        "weight_stream": cost.weight_bytes / cost.fmas,
        "weights_l3": cost.weight_bytes / device.l3_bytes,
        "work": work,
        "footprint_l2": space.workload.tensor_bytes / device.l2_bytes,
        "element_bytes": space.itemsize,
        "weight_element_bytes": cost.weight_itemsize,
        "dot_products": cost.dot_products,
    }
