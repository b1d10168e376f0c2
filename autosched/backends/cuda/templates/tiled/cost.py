"""Works out the cost of tiled schedules."""

import math

import numpy as np

from autosched.backends.cuda.cost import GpuCost
from autosched.backends.cuda.templates.tiled.tiling import (
    MOST_UNROLLED_FETCHES,
    WIDEST_FETCH,
    Number,
    Staged,
    Tiling,
)
from autosched.devices.gpu import Gpu

_BANKS = 32
_SECTOR_BYTES = 32  # What global memory moves at the least.


def tiled_cost(tiling: Tiling, gpu: Gpu) -> GpuCost:
    knobs = tiling.knobs
    operands = tiling.staged.values()
    terms = np.clip(knobs["unroll"] // tiling.accumulators, 1, tiling.step_terms)
    loads, cycles = _shared_reads(tiling, terms)
    most_rounds = np.maximum(*(staged.rounds for staged in operands))
    most_unrolled = np.clip(knobs["unroll"], 1, MOST_UNROLLED_FETCHES)
    itemsize = tiling.problem.dtype.itemsize
    sector = _SECTOR_BYTES // itemsize
    return GpuCost(
        gpu=gpu,
        threads=tiling.threads,
        blocks=tiling.blocks,
        steps=tiling.steps,
        accumulators=tiling.accumulators,
        virtual_threads=math.prod(tiling.level(a, "virtual") for a in tiling.problem.spatial),
        registers=tiling.registers,
        shared_bytes=tiling.shared_bytes,
        fmas=tiling.accumulators * tiling.step_terms,
        shared_loads=loads,
        shared_cycles=cycles,
        fetches=sum(staged.rounds for staged in operands),
        fetched_bytes=sum(itemsize * s.size * _overfetch(s.stretch, sector) for s in operands),
        useful_fetched_bytes=sum(itemsize * staged.size for staged in operands),
        stored_bytes=itemsize * tiling.threads * tiling.accumulators * _store_waste(tiling, sector),
        unrolled=terms * tiling.accumulators,
        fetches_unrolled=knobs["prefetch"] | (most_rounds <= most_unrolled),
        prefetch=knobs["prefetch"],
        split=tiling.split,
        portable=knobs["portable"],
    )


def _shared_reads(tiling: Tiling, unrolled_terms: Number) -> tuple[Number, Number]:
    """Returns a thread's loads from shared memory in one step, and the cycles that they take."""
    lanes = _lane_indices(tiling)
    loads = 0
    cycles = 0
    for staged in tiling.staged.values():
        elements = _elements_read(staged, unrolled_terms / tiling.step_terms)
        width = np.where(tiling.knobs["portable"], 1, _read_width(staged, unrolled_terms > 1))
        loads += elements / width
        cycles += elements / width * np.maximum(_conflicts(staged, lanes), width / 2)
    return loads, cycles


def _store_waste(tiling: Tiling, sector: int) -> Number:
    """Returns how many elements global memory moves for each one that is stored."""
    last = list(tiling.problem.spatial)[-1]
    gap = tiling.level(last, "outer") * tiling.level(last, "inner")
    return np.minimum(sector, gap * _overfetch(tiling.level(last, "threads"), sector))


def _overfetch(stretch: Number, sector: int) -> Number:
    """Returns how many elements are moved for each one of a stretch.

    A stretch that is no multiple of a sector starts anywhere within one.
    """
    return 1 + (sector - np.gcd(stretch, sector)) / stretch


def _elements_read(staged: Staged, unrolled_share: Number) -> Number:
    """Returns how many shared elements one thread reads in one step.

    Overlapping windows share loads where the taps are unrolled.
    """
    tiling = staged.tiling
    apart = staged.held * tiling.step_terms
    spans = {a: tiling.level(a, "outer") * tiling.level(a, "inner") for a in tiling.extents}
    distinct = math.prod(
        tiling.level(dimension.factors[0][0], "virtual")
        * np.minimum(
            math.prod(spans[a] for a, _ in dimension.factors), staged.reach(dimension, spans) + 1
        )
        for dimension in staged.dimensions
    )
    return np.where(unrolled_share * tiling.step_terms >= 3, distinct, apart)


def _read_width(staged: Staged, terms_unrolled: Number) -> Number:
    """Returns the width of the vectors that a compiler can read an aligned shared array in."""
    tiling = staged.tiling
    axis = staged.dimensions[-1].factors[0][0]
    if axis in tiling.problem.reduced:
        return np.where(terms_unrolled, np.gcd(np.gcd(staged.row, staged.pad), WIDEST_FETCH), 1)
    span = tiling.level(axis, "outer") * tiling.level(axis, "inner")
    return np.where(
        staged.strides[axis] == 1, np.gcd(np.gcd(span, staged.box[-1]), WIDEST_FETCH), 1
    )


def _lane_indices(tiling: Tiling) -> dict[str, np.ndarray]:
    """Returns where in the tile each thread of the first warp starts, by point and lane."""

    def column(values: Number) -> np.ndarray:
        return np.reshape(values, (-1, 1)).astype(np.int32)

    rest = np.arange(_BANKS, dtype=np.int32)
    indices = {}
    for axis in reversed(list(tiling.problem.spatial)):
        rest, thread = np.divmod(rest, column(tiling.level(axis, "threads")))
        indices[axis] = thread * column(tiling.level(axis, "outer") * tiling.level(axis, "inner"))
    return indices


def _conflicts(staged: Staged, lanes: dict[str, np.ndarray]) -> np.ndarray:
    """Returns the most distinct addresses that the warp asks of one bank."""
    strides = ((lanes[a], np.reshape(s, (-1, 1))) for a, s in staged.strides.items() if a in lanes)
    addresses = np.sort(sum(index * stride for index, stride in strides), axis=1)
    new = np.diff(addresses, axis=1, prepend=-1) != 0
    banks = addresses % _BANKS + _BANKS * np.arange(len(addresses))[:, None]
    return np.bincount(banks[new], minlength=addresses.size).reshape(-1, _BANKS).max(axis=1)
