"""Writes the loops of reduction and concat kernels. `width` is the lanes in flight."""

import math
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from autosched.backends.cpu.emitter import Emitter, Expr, load
from autosched.backends.cpu.long_sums import summing_in_parts
from autosched.spaces.nans import keeping_nan
from autosched.spaces.sums import is_long
from autosched.workloads.concat import Concat
from autosched.workloads.ranges import largest, quotient, smallest
from autosched.workloads.reduction import Reduction

# With this many rows for each thread, an uneven share hardly matters.
_AMPLE_ROWS = 8


def parts_of_a_row(rows: int, threads: int, most: int) -> int:
    """Returns how many pieces to cut each row into, where whole rows do not share out evenly."""
    if quotient(rows, threads) is not None or smallest(rows) >= _AMPLE_ROWS * threads:
        return 1
    return max(1, min(threads, most))


@dataclass(frozen=True)
class ReductionCode:
    reduction: Reduction
    width: int
    threads: int

    def lower(self) -> Any:
        code = Emitter(self.reduction.dtype)
        outer, length, inner = self.reduction.sizes
        data = code.parameter("data", outer * length * inner)
        output = code.parameter("output", outer * inner)
        parts = parts_of_a_row(outer, self.threads, inner // self.width)
        with code.tasks(code.size(outer), parts, parallel=self.threads > 1) as (row, part):
            start = row * (length * inner)
            if inner == 1:
                total = self._along(code, data, start)
                code.store(output, row, self._finish(code, total, lanes=1), lanes=1)
            else:
                for at, lanes in code.vectors(inner, self.width, part, parts):
                    total = self._fold(code, data, start + at, steps=length, gap=inner, lanes=lanes)
                    code.store(output, row * inner + at, self._finish(code, total, lanes), lanes)
        return code.function()

    def _along(self, code: Emitter, data: Any, start: Expr) -> Expr:
        """Reduces a contiguous row: whole vectors, then their lanes, then what is left."""
        length = self.reduction.length
        lanes = min(self.width, 2 ** int(math.log2(length)))
        steps, rest = divmod(length, lanes)
        total = self._fold(code, data, start, steps=steps, gap=lanes, lanes=lanes)
        total = code.across_lanes(total, lanes, self._combine)
        if rest:
            tail = self._fold(code, data, start + (length - rest), steps=rest, gap=1, lanes=1)
            total = self._combine(total, tail)
        return total

    def _fold(
        self, code: Emitter, data: Any, start: Expr, *, steps: int, gap: int, lanes: int
    ) -> Expr:
        total = code.registers(1, lanes)
        total[0] = load(data, start, lanes)
        if self.reduction.function == "max" or not is_long(steps):
            with code.loop(steps - 1, start=1) as step:
                total[0] = self._combine(total[0], load(data, start + step * gap, lanes))
        else:
            with summing_in_parts(
                code, total, count=1, lanes=lanes, rows=(1, 0), columns=(steps - 1, 1)
            ) as (_, step):
                total[0] = total[0] + load(data, start + step * gap, lanes)
        return code.let(total[0])

    def _combine(self, total: Expr, value: Expr) -> Expr:
        is_max = self.reduction.function == "max"
        return keeping_nan(tirx.Max, value, total) if is_max else total + value

    def _finish(self, code: Emitter, total: Expr, lanes: int) -> Expr:
        mean = self.reduction.function == "mean"
        return total * code.constant(1 / self.reduction.length, lanes) if mean else total


@dataclass(frozen=True)
class ConcatCode:
    concat: Concat
    width: int
    threads: int

    def lower(self) -> Any:
        code = Emitter(self.concat.dtype)
        rows, joined = self.concat.output_shape
        sources = [code.parameter(name, t.size) for name, t in self.concat.inputs.items()]
        output = code.parameter("output", rows * joined)
        parts = parts_of_a_row(rows, self.threads, largest(joined) // self.width)
        with code.tasks(code.size(rows), parts, parallel=self.threads > 1) as (row, part):
            target = row * code.size(joined)
            for source, length in zip(sources, self.concat.widths, strict=True):
                for at, lanes in code.vectors(length, self.width, part, parts):
                    values = load(source, row * code.size(length) + at, lanes)
                    code.store(output, target + at, values, lanes)
                target = code.let(target + code.size(length))
        return code.function()
