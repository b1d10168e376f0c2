"""Drafts the usual shapes of tile, of which the default schedule is one."""

from collections.abc import Mapping

import numpy as np

from autosched.backends.cuda.templates.tiled.tiling import Tiling
from autosched.spaces.multilevel import SPATIAL_LEVELS
from autosched.workloads.contraction import Contraction

_MOST_DRAFTS = 6000
_MOST_OWNED = 8
_MOST_SUMS = 64
_LEAST_THREADS = 32
_MOST_THREADS = 256
_STEP_TERMS = 16, 32, 72
_LEAST_STEPS = 2
_SMALL_WINDOW = 11
_PREFETCHED_REGISTERS = 128  # Well short of spilling, as the estimate is rough.
_GOLDEN_FRACTION = 0.6180339887


def default_drafts(
    problem: Contraction, groups: Mapping[tuple[str, ...], np.ndarray], plain: Mapping[str, int]
) -> dict[str, np.ndarray]:
    """Returns columns of knobs. They are the same on every run, and need not all be valid."""
    plainest = {name: np.array([value]) for name, value in plain.items()}
    drafts = _crossed(plainest, _spatial_tiles(problem, groups))

    window = 1
    for axis, extent in problem.reduced.items():
        if axis in "rs" and extent <= _SMALL_WINDOW:
            drafts[f"{axis}_inner"][:] = extent
            window *= extent
    for axis in problem.reduced.keys() - set("rs"):
        depths = np.unique(groups[f"{axis}_outer", f"{axis}_inner"].prod(axis=1))
        picks = {
            depths[np.argmin(np.abs(np.log(depths * window / terms)))] for terms in _STEP_TERMS
        }
        drafts = _crossed(drafts, {f"{axis}_inner": np.array(sorted(picks))})
    drafts = _thinned(drafts)
    splits = groups["split",][:, 0]
    powers_of_two = splits[splits & (splits - 1) == 0]
    drafts = _crossed(drafts, {"split": powers_of_two})
    tiling = Tiling(problem, drafts)
    drafts = _thinned(_kept(drafts, (tiling.split == 1) | (tiling.steps >= _LEAST_STEPS)))

    settled = {"fetch_data": 4, "fetch_weights": 4, "portable": 0, "prefetch": 1, "unroll": 1024}
    for name, value in (settled | {"gather": groups["gather",].max()}).items():
        drafts[name][:] = value
    data, weights = Tiling(problem, drafts).staged.values()
    drafts["pad"][:] = np.where(np.maximum(data.row, weights.row) % 8 == 0, 4, 0)
    drafts["prefetch"] *= Tiling(problem, drafts).registers <= _PREFETCHED_REGISTERS
    return drafts


def _spatial_tiles(
    problem: Contraction, groups: Mapping[tuple[str, ...], np.ndarray]
) -> dict[str, np.ndarray]:
    tiles: dict[str, np.ndarray] = {}
    threads: np.ndarray = np.ones(1, dtype=int)
    sums = threads
    last = list(problem.spatial)[-1]
    for names, rows in groups.items():
        if len(names) == len(SPATIAL_LEVELS):
            virtual, _, outer, inner = rows.T
            is_last = names[0].startswith(last)
            # Along the last axis, virtual threads keep loads and stores side by side.
            spread = (inner == 1) | (inner == 4) if is_last else virtual == 1
            usual = rows[spread & (outer == 1) & (virtual * inner <= _MOST_OWNED)]
            usual_virtual, usual_threads, _, usual_inner = usual.T
            threads = np.outer(threads, usual_threads)
            sums = np.outer(sums, usual_virtual * usual_inner)
            fitting = (threads <= _MOST_THREADS) & (sums <= _MOST_SUMS)
            if is_last:
                fitting &= threads >= min(_LEAST_THREADS, threads[fitting].max())
            old, new = (index[_scatter(len(index))] for index in np.nonzero(fitting))
            threads = threads[old, new]
            sums = sums[old, new]
            tiles = _kept(tiles, old) | dict(zip(names, usual[new].T, strict=True))
    return tiles


def _crossed(
    drafts: Mapping[str, np.ndarray], options: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Returns every draft with every option."""
    have, new = (len(next(iter(columns.values()))) for columns in (drafts, options))
    repeated = {name: np.repeat(values, new) for name, values in drafts.items()}
    return repeated | {name: np.tile(values, have) for name, values in options.items()}


def _kept(drafts: Mapping[str, np.ndarray], which: np.ndarray) -> dict[str, np.ndarray]:
    return {name: values[which] for name, values in drafts.items()}


def _thinned(drafts: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return _kept(drafts, _scatter(len(drafts["split"])))


def _scatter(count: int) -> np.ndarray:
    """Returns evenly spread indices below `count`, no more than about `_MOST_DRAFTS` of them.

    They are chosen by the golden ratio, which falls in step with no knob.
    """
    share = _MOST_DRAFTS / max(count, 1)
    return np.flatnonzero(np.arange(count) * _GOLDEN_FRACTION % 1 < share)
