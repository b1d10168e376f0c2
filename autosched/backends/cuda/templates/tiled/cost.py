"""The profile of tiled schedules."""

import math

import numpy as np

from autosched.backends.cuda.cost import GpuCost
from autosched.backends.cuda.templates.tiled.tiling import WIDEST_FETCH, Number, Staged, Tiling
from autosched.devices.gpu import Gpu

_BANKS = 32
_SECTOR_BYTES = 32  # What global memory moves at the least.


def tiled_cost(tiling: Tiling, gpu: Gpu) -> GpuCost:
    knobs, operands = tiling.knobs, tiling.staged.values()
    terms = np.clip(knobs["unroll"] // tiling.accumulators, 1, tiling.step_terms)
    lanes = _lane_indices(tiling)
    loads, cycles = 0, 0
    for staged in operands:
        elements = _elements_read(staged, terms / tiling.step_terms)
        width = np.where(knobs["portable"], 1, _read_width(staged, terms > 1))
        loads += elements / width
        cycles += elements / width * np.maximum(_conflicts(staged, lanes), width / 2)
    last = list(tiling.problem.spatial)[-1]
    side_by_side = (
        tiling.level(last, "threads") * tiling.level(last, "outer") * tiling.level(last, "inner")
    )
    store_gap = side_by_side // tiling.level(last, "threads")
    most_rounds = np.maximum(*(staged.rounds for staged in operands))
    itemsize = tiling.problem.dtype.itemsize
    sector = _SECTOR_BYTES // itemsize
    store_waste = np.minimum(sector, store_gap * _overfetch(tiling.level(last, "threads"), sector))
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
        fetched_bytes=sum(itemsize * s.size * _overfetch(s.run, sector) for s in operands),
        useful_fetched_bytes=sum(itemsize * staged.size for staged in operands),
        stored_bytes=itemsize * tiling.threads * tiling.accumulators * store_waste,
        unrolled=terms * tiling.accumulators,
        fetches_unrolled=knobs["prefetch"] | (most_rounds <= np.clip(knobs["unroll"], 1, 32)),
        prefetch=knobs["prefetch"],
        split=tiling.split,
        portable=knobs["portable"],
    )


def _overfetch(run: Number, sector: int) -> Number:
    """A run that is no multiple of a sector starts anywhere within one."""
    return 1 + (sector - np.gcd(run, sector)) / run


def _elements_read(staged: Staged, unrolled_share: Number) -> Number:
    """By one thread in one step. Overlapping windows share loads where the taps are unrolled."""
    tiling, apart = staged.tiling, staged.held * staged.tiling.step_terms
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
    """The vectors that a compiler can read an aligned shared array in."""
    tiling, axis = staged.tiling, staged.dimensions[-1].factors[0][0]
    if axis in tiling.problem.reduced:
        return np.where(terms_unrolled, np.gcd(np.gcd(staged.row, staged.pad), WIDEST_FETCH), 1)
    span = tiling.level(axis, "outer") * tiling.level(axis, "inner")
    return np.where(
        staged.strides[axis] == 1, np.gcd(np.gcd(span, staged.box[-1]), WIDEST_FETCH), 1
    )


def _lane_indices(tiling: Tiling) -> dict[str, np.ndarray]:
    """Where in the tile each thread of the first warp starts, by point and lane."""

    def column(values: Number) -> np.ndarray:
        return np.reshape(values, (-1, 1)).astype(np.int32)

    rest, indices = np.arange(_BANKS, dtype=np.int32), {}
    for axis in reversed(list(tiling.problem.spatial)):
        rest, thread = np.divmod(rest, column(tiling.level(axis, "threads")))
        indices[axis] = thread * column(tiling.level(axis, "outer") * tiling.level(axis, "inner"))
    return indices


def _conflicts(staged: Staged, lanes: dict[str, np.ndarray]) -> np.ndarray:
    """The most distinct addresses that the warp asks of one bank."""
    strides = ((lanes[a], np.reshape(s, (-1, 1))) for a, s in staged.strides.items() if a in lanes)
    addresses = np.sort(sum(index * stride for index, stride in strides), axis=1)
    new = np.diff(addresses, axis=1, prepend=-1) != 0
    banks = addresses % _BANKS + _BANKS * np.arange(len(addresses))[:, None]
    return np.bincount(banks[new], minlength=addresses.size).reshape(-1, _BANKS).max(axis=1)
