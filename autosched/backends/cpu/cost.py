"""Describes what a schedule makes a CPU do, in terms that every template shares."""

from dataclasses import dataclass

import numpy as np

from autosched.spaces.cost import Quantity
from autosched.workloads.tensor import FLOAT32

# These are the kinds of `prefetch`, beside 0 for none.
PREFETCH_EACH = 1  # Every row tile fetches the next weights.
PREFETCH_SHARED = 2  # The row tiles fetch them between them.

USABLE_CACHE_SHARE = 0.75  # A loop's data stays in a cache while it fills less of it than this.

_LEAST_STEP_CYCLES = 4.5  # Each step waits for the sums of the one before it.
_TILE_CYCLES = 20  # The cost of starting and finishing a register tile.
_PACK_CYCLES = 4  # The cost of packing or unpacking a vector.
_TRANSPOSE_CYCLES = 2  # The cost of storing a vector transposed, straight from the registers.
_LAUNCH_CYCLES = 5000  # The cost of waking the other threads.


@dataclass(frozen=True, kw_only=True)
class CpuCost:
    """Holds one value for each point, or one for all. Totals cover one call on all threads.

    The defaults describe a kernel that keeps nothing in a cache and changes no layout.
    """

    lanes: int
    tile_pixels: Quantity = 1
    tile_vectors: Quantity
    pixel_pointers: Quantity = 1  # Address registers that the inner loop keeps for its input.
    input_block: Quantity = 1  # Channels that lie side by side in the input.
    input_step_bytes: Quantity  # How far the input advances in a step of the inner loop.
    unroll: Quantity = 1
    prefetch: Quantity = 0
    inner_steps: Quantity = 1  # The length of the innermost loop.
    tile_steps: Quantity  # The steps between loading a tile's accumulators and storing them.
    passes: Quantity = 1  # The passes over the output that the reduction takes.
    tiles: Quantity  # Register tiles computed, counting each pass.
    fmas: Quantity  # Vector instructions, counting padded lanes.
    loads: Quantity  # Vector loads and broadcasts that feed the FMAs.
    tile_weight_bytes: Quantity = 0
    tile_input_bytes: Quantity = 0
    chunk_input_bytes: Quantity = 0
    chunk_output_bytes: Quantity = 0
    chunk_weight_bytes: Quantity = 0
    weight_reuse: Quantity = 1  # Tiles in a row that use the same weights.
    input_reuse: Quantity = 1  # Times that a chunk of input is read before moving on.
    l2_traffic_bytes: Quantity
    l3_traffic_bytes: Quantity
    packed_elements: Quantity = 0
    unpacked_elements: Quantity = 0
    transposed_elements: Quantity = 0  # Stored as NCHW straight from the registers.
    tasks: Quantity
    threads: Quantity
    busiest_share: Quantity  # The share of the work that the busiest thread gets.
    weight_splits: Quantity = 1  # Parts of the weights that the tasks divide among them.
    weight_bytes: Quantity = 0
    output_tile: Quantity = 1  # The side of a tile of results in Winograd's algorithm.
    transform_cycles: Quantity = 0
    weight_itemsize: Quantity = FLOAT32.itemsize  # The bytes of one weight, as it is packed.
    dot_products: Quantity = 1  # The products that one step adds to each lane.

    @property
    def cycles(self) -> Quantity:
        """Estimates the time on a core with two FMA units, two load ports and 4-cycle latency.

        It only has to put drafts in a sensible order until there are measurements to learn from.
        Look-up and Winograd's default rank with it too, so the digests hold it still.
        """
        steps = self.tiles * self.tile_steps
        issue = np.maximum(np.maximum(self.fmas, self.loads) / 2, _LEAST_STEP_CYCLES * steps)
        issue = issue + self.loads / 16
        overhead = _TILE_CYCLES * self.tiles + self.fmas / self.tile_steps + self.transform_cycles
        # Hardware prefetching hides most of a fetch behind the arithmetic.
        fetches = self.l2_traffic_bytes / 256 + self.l3_traffic_bytes / 64
        # Weights are another matter: a tile wants them all at once, unless they were fetched ahead.
        fetched_ahead = self.prefetch == PREFETCH_SHARED
        fetches = fetches + np.where(fetched_ahead, steps / 8, self.weight_bytes / 12)
        repacked = self.packed_elements + self.unpacked_elements
        copies = (
            _PACK_CYCLES * repacked + _TRANSPOSE_CYCLES * self.transposed_elements
        ) / self.lanes
        launch = np.where(self.threads > 1, _LAUNCH_CYCLES, 0)
        return (issue + overhead + fetches) * self.busiest_share + copies / self.threads + launch
