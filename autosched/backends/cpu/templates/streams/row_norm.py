"""Writes a norm that passes over each row three times, while the row stays in the first cache."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from autosched.backends.cpu.emitter import Emitter, Expr, load, splat
from autosched.backends.cpu.long_sums import summing_in_parts
from autosched.backends.cpu.vector_math import apply_function
from autosched.spaces.sums import is_long
from autosched.workloads.ranges import largest
from autosched.workloads.row_norm import LAYER, SOFTMAX, RowNorm

Term = Callable[[Expr, int], Expr]  # It takes a place in the row, and a count of lanes.


@dataclass(frozen=True)
class RowNormCode:
    norm: RowNorm
    width: int
    threads: int

    def lower(self) -> Any:
        return _RowNormWriter(self).write()


class _RowNormWriter:
    def __init__(self, stage: RowNormCode) -> None:
        self.norm = norm = stage.norm
        self.threads = stage.threads
        self.width = min(stage.width, 2 ** int(math.log2(largest(norm.length))))
        self.code = code = Emitter(norm.dtype)
        tensors = norm.inputs | {"output": norm.output}
        self.buffers = {name: code.parameter(name, t.size) for name, t in tensors.items()}
        self.length = code.size(norm.length)

    def write(self) -> Any:
        with self.code.loop(self.code.size(self.norm.rows), parallel=self.threads > 1) as row:
            start = self.code.let(row * self.length)
            if self.norm.function == SOFTMAX:
                self._softmax(start)
            else:
                self._standardize(start)
        return self.code.function()

    def _softmax(self, start: Expr) -> None:
        code, data, output = self.code, self.buffers["data"], self.buffers["output"]
        most = code.registers(1, self.width)
        most[0] = code.constant(-math.inf, self.width)
        for at, lanes in code.vectors(self.norm.length, self.width):
            # It passes over a NaN, which reaches the sum through its own power.
            values = load(data, start + at, self.width, step=int(lanes > 1))
            most[0] = tirx.Max(values, most[0])
        shift = code.let(code.across_lanes(most[0], self.width, tirx.Max))

        def power(at: Expr, lanes: int) -> Expr:
            shifted = load(data, start + at, lanes) - splat(shift, lanes)
            values = code.let(apply_function(code, lanes, "exp", shifted))
            code.store(output, start + at, values, lanes)
            return values

        inverse = code.let(code.constant(1, 1) / self._total(power))
        for at, lanes in self._each_once():
            shares = load(output, start + at, lanes) * splat(inverse, lanes)
            code.store(output, start + at, shares, lanes)

    def _standardize(self, start: Expr) -> None:
        code, buffers = self.code, self.buffers
        share = code.constant(1 / self.norm.length, 1)
        mean = code.constant(0, 1)
        if self.norm.function == LAYER:
            total = self._total(lambda at, lanes: load(buffers["data"], start + at, lanes))
            mean = code.let(total * share)

        def centred(at: Expr, lanes: int) -> Expr:
            return code.let(load(buffers["data"], start + at, lanes) - splat(mean, lanes))

        def square(at: Expr, lanes: int) -> Expr:
            values = centred(at, lanes)
            return values * values

        variance = self._total(square) * share + load(buffers["epsilon"], 0, 1)
        inverse = code.let(code.constant(1, 1) / tirx.sqrt(variance))
        for at, lanes in code.vectors(self.norm.length, self.width):
            gain, shift = (load(buffers[name], at, lanes) for name in ("gain", "shift"))
            result = centred(at, lanes) * splat(inverse, lanes) * gain + shift
            code.store(buffers["output"], start + at, result, lanes)

    def _total(self, term: Term) -> Expr:
        code, width = self.code, self.width
        vectors, rest = code.divmod(self.length, width)
        sums = code.registers(1, width)
        sums[0] = code.constant(0, width)
        if is_long(largest(self.norm.length) // width):
            parts = summing_in_parts(code, sums, 1, width, rows=(1, 0), columns=(vectors, 0))
            with parts as (_, vector):
                sums[0] = sums[0] + term(vector * width, width)
        else:
            with code.loop(code.opaque(vectors)) as vector:
                sums[0] = sums[0] + term(vector * width, width)
        total = code.registers(1, 1)
        total[0] = code.across_lanes(sums[0], width, tirx.Add)
        with code.loop(code.opaque(rest), vectors * width) as at:
            total[0] = total[0] + term(at, 1)
        return total[0]

    def _each_once(self) -> Iterator[tuple[Expr, int]]:
        """Emits the loop body for whole vectors, and then for the single elements that are left."""
        vectors, rest = self.code.divmod(self.length, self.width)
        with self.code.loop(vectors) as vector:
            yield vector * self.width, self.width
        with self.code.loop(self.code.opaque(rest), vectors * self.width) as at:
            yield at, 1
