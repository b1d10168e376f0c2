"""Counts the work and the traffic of a product of panels, for the analytical estimate."""

import numpy as np

from autosched.backends.cpu.cost import PREFETCH_SHARED, USABLE_CACHE_SHARE, CpuCost
from autosched.backends.cpu.dot_instructions import MATRIX_ROWS, Form
from autosched.backends.cpu.templates.low_precision.blocking import Blocking
from autosched.devices.cpu import Cpu
from autosched.spaces.cost import Quantity
from autosched.workloads.base import Workload
from autosched.workloads.sizes import ceil_div, round_up
from autosched.workloads.tensor import FLOAT32

_FINISH_CYCLES = 2.0  # The cost of turning a vector of sums into results.
_COPY_CYCLES = 1.5  # The cost of copying a vector into the panel.
_COLUMN_TILE_CYCLES = 40  # The cost of working out a column tile's factors.
_LOAD_CYCLES = 0.1  # These loops are short of issue slots, so even a load that hits has a cost.


def product_cost(
    workload: Workload,
    cpu: Cpu,
    blocking: Blocking,
    *,
    copied: Quantity,
    other_cycles: Quantity,
) -> CpuCost:
    """Returns the cost, given the elements that go into panels once, and any other work."""
    sizes, knobs, lanes, threads = blocking.sizes, blocking.knobs, blocking.lanes, blocking.threads
    row_tiles, column_tiles = blocking.row_tiles, blocking.column_tiles
    row_chunks, column_chunks = blocking.row_chunks, blocking.column_chunks
    of = blocking.of_instruction

    products = sizes.groups * sizes.points
    vectors = ceil_div(sizes.columns, lanes)
    at_once = of(lambda dot: dot.rows_at_once)
    padded_rows = row_tiles * round_up(knobs["tile_pixels"], at_once)
    rows = np.where(at_once > 1, padded_rows, sizes.rows)
    groups = 1.0 * products * sizes.depth / of(lambda dot: dot.depth)
    parts = of(lambda dot: dot.weight_parts)
    loads = groups * (rows * column_tiles + row_tiles * vectors * parts)
    loads = np.where(at_once == MATRIX_ROWS, loads / MATRIX_ROWS, loads)

    itemsize = of(lambda dot: dot.broadcast.itemsize)
    weight_itemsize = parts * of(lambda dot: dot.vector.itemsize)
    column_bytes = sizes.depth * weight_itemsize
    tile_weights = column_bytes * knobs["tile_vectors"] * lanes
    weights = 1.0 * products * column_bytes * vectors * lanes
    chunk_rows = sizes.rows / row_chunks
    panel = chunk_rows * blocking.row_bytes
    all_panels = panel * sizes.groups * row_chunks
    chunk_output = chunk_rows * sizes.columns * workload.output.dtype.itemsize
    l1, l2 = (USABLE_CACHE_SHARE * size for size in (cpu.l1_bytes, cpu.l2_bytes))
    from_l2 = weights * row_chunks
    from_l2 = from_l2 + all_panels * np.where(panel + tile_weights < l1, 0, column_tiles)
    own_weights = weights / (sizes.groups * column_chunks)
    from_l3 = weights * np.where(own_weights + panel < l2, 1, row_chunks)
    from_l3 = from_l3 + all_panels * np.where(panel + 2 * tile_weights < l2, 0, column_tiles)

    copied_vectors = copied * column_chunks * itemsize / (lanes * FLOAT32.itemsize)
    is_crossed = of(lambda dot: dot.form is Form.CROSSED)
    crossed_rows = np.where(is_crossed, products * sizes.rows, 0)
    crossing = crossed_rows * (column_chunks * (4 + sizes.depth / (2 * lanes)) + vectors / 2)
    other_cycles = other_cycles + crossing + _COPY_CYCLES * copied_vectors
    other_cycles += _FINISH_CYCLES * workload.output.size / lanes
    other_cycles += _COLUMN_TILE_CYCLES * products * row_chunks * column_tiles
    other_cycles += _LOAD_CYCLES * loads
    # A single vector narrows to bytes with nearly as many instructions as two do.
    lone_vectors = np.where(knobs["tile_vectors"] == 1, workload.output.size / lanes, 0)
    other_cycles += _FINISH_CYCLES * lone_vectors
    tasks = sizes.groups * row_chunks * column_chunks
    unevenness = round_up(row_tiles, row_chunks) / row_tiles
    unevenness = unevenness * round_up(column_tiles, column_chunks) / column_tiles
    slots = of(lambda dot: dot.slots)
    steps = sizes.depth / of(lambda dot: dot.step)
    return CpuCost(
        lanes=lanes,
        tile_pixels=knobs["tile_pixels"],
        tile_vectors=knobs["tile_vectors"],
        input_block=sizes.depth,
        input_step_bytes=itemsize * of(lambda dot: dot.step),
        unroll=knobs["unroll"],
        prefetch=np.where(knobs["prefetch"], PREFETCH_SHARED, 0),
        inner_steps=steps,
        tile_steps=steps,
        tiles=products * row_tiles * column_tiles,
        fmas=groups * rows * vectors * slots,
        loads=loads,
        tile_weight_bytes=tile_weights,
        tile_input_bytes=knobs["tile_pixels"] * sizes.depth * itemsize,
        chunk_input_bytes=panel,
        chunk_output_bytes=chunk_output,
        chunk_weight_bytes=own_weights,
        weight_reuse=row_tiles / row_chunks,
        input_reuse=column_tiles / column_chunks,
        l2_traffic_bytes=from_l2,
        l3_traffic_bytes=from_l3,
        tasks=tasks,
        threads=threads,
        busiest_share=np.minimum(1, (ceil_div(tasks, threads) + unevenness - 1) / tasks),
        weight_splits=column_chunks,
        weight_bytes=weights,
        transform_cycles=other_cycles,
        weight_itemsize=weight_itemsize,
        dot_products=of(lambda dot: dot.step * dot.rows_at_once),
    )
