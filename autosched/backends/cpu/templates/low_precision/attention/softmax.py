"""Masks a row of scores and turns it into powers, and finds the keys that a mask hides anyway."""

import math
from collections.abc import Mapping

from tvm import tirx

from autosched.backends.cpu.emitter import Emitter, Expr, index, larger, load, splat
from autosched.backends.cpu.templates.low_precision.attention.factors import narrowed
from autosched.backends.cpu.templates.low_precision.attention.tiling import Tiling
from autosched.backends.cpu.templates.low_precision.sweeps import Rows
from autosched.backends.cpu.vector_math import apply_function
from autosched.workloads.attention import ADDS
from autosched.workloads.tensor import BFLOAT16, BUFFER_DTYPES

# Beside a key whose mask is over the first, one whose mask is under the second has no weight.
_LEAST_SHOWN = -1e20
_MOST_HIDDEN = -1e30


class Softmax:
    def __init__(self, code: Emitter, tiling: Tiling, rows: Mapping[str, Rows]) -> None:
        self._code = code
        self._tiling = tiling
        self._workload = tiling.workload
        self._rows = rows
        self._length = code.size(tiling.workload.length)

    def keys_needed(self, first_query: Expr, queries: Expr) -> Expr:
        """Returns a count of keys past which the mask hides all, as causality and padding do."""
        if len(self._workload.masks) != 1:
            return self._length
        code, mask, lanes = self._code, self._rows["mask0"], self._tiling.dot.lanes
        counts = code.registers(3, 1, BUFFER_DTYPES["int64"])
        needed, shown, end = range(3)
        counts[needed] = index(1)
        is_shared = self._workload.view("mask0").strides[-1] == 0
        with code.loop(1 if is_shared else queries) as number:
            # The last query of a causal mask sees the most, which spares the others their search.
            start = code.let(mask.at(first_query + queries - 1 - number))
            counts[shown] = index(0)
            is_dim = load(mask.buffer, start + counts[shown], 1) < _LEAST_SHOWN
            with code.as_long_as(tirx.if_then_else(counts[shown] < self._length, is_dim, False)):
                counts[shown] = counts[shown] + 1
            counts[end] = index(self._length)
            may_skip = tirx.all(counts[shown] < self._length, counts[end] - lanes >= counts[needed])
            hidden = load(mask.buffer, start + counts[end] - lanes, lanes) < _MOST_HIDDEN
            all_hidden = tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.and", hidden)
            with code.as_long_as(tirx.if_then_else(may_skip, all_hidden, False)):
                counts[end] = counts[end] - lanes
            counts[needed] = larger(counts[needed], counts[end])
        return code.let(counts[needed])

    def exponentiate(self, first_query: Expr, queries: Expr, keys: Expr) -> None:
        """Turns a chunk's scores into powers, and stores the inverse of each row's sum."""
        code, maxima = self._code, self._rows["maxima"]
        # In loops of their own, the rows' long chains of dependent steps overlap.
        with code.loop(code.opaque(queries)) as row:
            start = code.let(self._rows["scores"].at(row))
            most = self._masked_maximum(first_query + row, start, keys)
            code.store(maxima.buffer, maxima.at(row), most, 1)
        with code.loop(code.opaque(queries)) as row:
            self._store_powers(row, load(maxima.buffer, maxima.at(row), 1), keys)

    def _store_powers(self, row: Expr, maximum: Expr, keys: Expr) -> None:
        """Stores a row's powers, with zeros up to a whole block, and the inverse of their sum."""
        code, tiling, width = self._code, self._tiling, self._tiling.score_lanes
        scores, powers, inverses = (self._rows[n] for n in ("scores", "powers", "inverse_sums"))
        source, target = code.let(scores.at(row)), code.let(powers.at(row))
        most = code.let(splat(maximum, width))
        vectors = code.ceil_div(keys, tiling.score_block) * (tiling.score_block // width)
        factor = tiling.dot.broadcast
        decay = "rough_decay" if self._workload.dtype == BFLOAT16 else "decay"
        sums = code.registers(1, width)
        sums[0] = code.constant(0, width)
        with code.loop(code.opaque(vectors)) as vector:
            shifted = load(scores.buffer, source + vector * width, width) - most
            values = code.let(apply_function(code, width, decay, shifted))
            sums[0] = sums[0] + values
            factors = narrowed(code, tiling.dot, values, factor, width)
            code.store(powers.buffer, target + vector * width, factors, width)
        total = code.let(code.across_lanes(sums[0], width, tirx.Add))
        code.store(inverses.buffer, inverses.at(row), code.constant(1, 1) / total, 1)
        with code.when(self._workload.clears_nan and tirx.isnan(total)):
            code.store(inverses.buffer, inverses.at(row), code.constant(0, 1), 1)
            with code.loop(code.opaque(vectors)) as vector:
                zeros = code.constant(0, width, factor)
                code.store(powers.buffer, target + vector * width, zeros, width)

    def _masked_maximum(self, query: Expr, start: Expr, keys: Expr) -> Expr:
        """Applies the masks to a row and pads it with minus infinity. Returns its largest score."""
        code, scores, width = self._code, self._rows["scores"].buffer, self._tiling.score_lanes
        least = code.constant(-math.inf, width)
        most = code.registers(1, width)
        most[0] = least

        def keep(values: Expr, key: Expr, lanes: int) -> None:
            if self._workload.masks:
                code.store(scores, start + key, values, lanes)
            # It passes over a NaN, which reaches the sum through its own power.
            most[0] = tirx.Max(values if lanes > 1 else splat(values, width), most[0])

        with code.when(keys >= width):
            # The last vector overlaps the one before, so it is read before that is masked.
            last = code.hold(self._masked(query, start, keys - width, width))
            with code.loop(code.opaque(code.divmod(keys - 1, width)[0])) as vector:
                keep(self._masked(query, start, vector * width, width), vector * width, width)
            keep(last, keys - width, width)
        with code.when(keys < width), code.loop(code.opaque(keys)) as key:
            keep(self._masked(query, start, key, 1), key, 1)
        for at in range(0, self._tiling.score_block, width):
            code.store(scores, start + keys + at, least, width)
        return code.across_lanes(most[0], width, tirx.Max)

    def _masked(self, query: Expr, start: Expr, key: Expr, lanes: int) -> Expr:
        code, scores = self._code, self._rows["scores"].buffer
        values = code.let(load(scores, start + key, lanes))
        for name, mask in zip(self._workload.mask_names, self._workload.masks, strict=True):
            terms = code.let(load(self._rows[name].buffer, self._rows[name].at(query) + key, lanes))
            function = "add" if mask.kind == ADDS else "ifnan"
            values = code.let(apply_function(code, lanes, function, terms, values))
        return values
