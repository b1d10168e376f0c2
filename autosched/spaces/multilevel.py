"""Describes the multi-level tiling that TVM's three tuners share, which imported records are in."""

from enum import IntEnum

from autosched.workloads.contraction import Contraction

# Outermost first. Blocks, and steps of a reduction, take whatever these leave over.
SPATIAL_LEVELS = ("virtual", "threads", "outer", "inner")

REDUCED_LEVELS = ("outer", "inner")


class Binding(IntEnum):
    """Says how axes meet blockIdx and threadIdx. Only imported records use the last two."""

    FUSED = 0
    LAST_ON_X = 1  # The last axis on x, the one before on y, and the others on z.
    LAST_ON_Y = 2


# What a knob is when a schedule does without it. Every other knob is a factor, and then is 1.
_OFF = {"binding": Binding.FUSED.value, "gather": 0, "pad": 0, "prefetch": 0, "unroll": 0}


def plain_knobs(problem: Contraction) -> dict[str, int]:
    """Returns every knob, sorted, for one thread that computes one result in the plainest way."""
    tiled = [axis for axis in problem.spatial if axis not in problem.untiled]
    names = [f"{axis}_{level}" for axis in tiled for level in SPATIAL_LEVELS]
    names += [f"{axis}_{level}" for axis in problem.reduced for level in REDUCED_LEVELS]
    ones = dict.fromkeys([*names, "fetch_data", "fetch_weights", "split", "portable"], 1)
    return dict(sorted((ones | _OFF).items()))
