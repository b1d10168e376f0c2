"""What a schedule makes a CPU do, in terms that every template shares."""

from dataclasses import dataclass

import numpy as np

Quantity = np.ndarray | float


@dataclass(frozen=True)
class Profile:
    """One value for each point, or one for all. Totals are for one call, over all threads."""

    tile_pixels: Quantity
    tile_vectors: Quantity
    pixel_pointers: Quantity  # Address registers that the inner loop keeps for its input.
    input_block: Quantity  # Channels that lie side by side in the input.
    input_step_bytes: Quantity  # Between the input of two steps of the inner loop.
    unroll: Quantity
    prefetch: Quantity
    inner_steps: Quantity  # Of the innermost loop.
    tile_steps: Quantity  # Between loading a tile's accumulators and storing them.
    passes: Quantity  # Over the output, to finish the reduction.
    tiles: Quantity  # Register tiles computed, counting each pass.
    fmas: Quantity  # Vector instructions, counting padded lanes.
    loads: Quantity  # Vector loads and broadcasts that feed the FMAs.
    tile_weight_bytes: Quantity
    tile_input_bytes: Quantity
    chunk_input_bytes: Quantity
    chunk_output_bytes: Quantity
    chunk_weight_bytes: Quantity
    weight_reuse: Quantity  # Tiles in a row that use the same weights.
    input_reuse: Quantity  # Times that a chunk of input is read before moving on.
    l2_traffic_bytes: Quantity
    l3_traffic_bytes: Quantity
    packed_elements: Quantity
    unpacked_elements: Quantity
    transposed_elements: Quantity  # Stored as NCHW straight from the registers.
    tasks: Quantity
    threads: Quantity
    busiest_share: Quantity  # Of the work, on the thread that gets the most.
    weight_splits: Quantity  # Parts of the weights that the tasks divide among them.
