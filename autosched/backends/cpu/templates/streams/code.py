"""Writes the loops of elementwise, reduction and concat kernels. `width` is the lanes in flight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from autosched.backends.cpu.conversions import from_float32, rounded_to_bfloat16, to_float32
from autosched.backends.cpu.emitter import Emitter, Expr, cast, load
from autosched.backends.cpu.long_sums import summing_in_parts
from autosched.backends.cpu.vector_math import apply_function
from autosched.spaces.nans import keeping_nan
from autosched.spaces.sums import is_long
from autosched.workloads.concat import Concat
from autosched.workloads.elementwise import Elementwise, View
from autosched.workloads.reduction import Reduction
from autosched.workloads.tensor import BFLOAT16, FLOAT32, INT32

# With this many rows for each thread, an uneven share hardly matters.
_AMPLE_ROWS = 8


def _parts(rows: int, threads: int, most: int) -> int:
    """Returns how many pieces to cut each row into, where whole rows do not share out evenly."""
    if rows % threads == 0 or rows >= _AMPLE_ROWS * threads:
        return 1
    return max(1, min(threads, most))


@dataclass(frozen=True)
class ElementwiseCode:
    formula: Elementwise
    width: int
    threads: int
    has_bfloat16: bool = False  # Whether the CPU has the instruction that rounds to it.

    def lower(self) -> Any:
        formula = self.formula
        code = Emitter(formula.dtype)
        sources = [code.parameter(name, t.size, t.dtype) for name, t in formula.inputs.items()]
        output = code.parameter("output", math.prod(formula.shape), formula.output_type)
        # The last two axes are plain loops: rows may be too short to pay for a division each.
        *outer, rows, length = (1, 1, *formula.shape)
        row_parts = _parts(math.prod(outer), self.threads, rows)
        parts = _parts(math.prod(outer) * row_parts, self.threads, length // self.width)
        with (
            code.tasks(*outer, row_parts, parts, parallel=self.threads > 1) as task,
            code.loop(*code.share(task[-2], row_parts, rows)) as row,
        ):
            *outer_indices, _, part = task
            position = 0
            for extent, number in zip((*outer, rows), (*outer_indices, row), strict=True):
                position = position * extent + number
            for at, lanes in code.vectors(length, self.width, part, parts):
                indices = (*outer_indices, row, at)[2:]  # The two added axes have no strides.
                operands = []
                for source, view in zip(sources, formula.views, strict=True):
                    offset = _offset(view, indices)
                    operands.append(code.let(load(source, offset, lanes, view.strides[-1])))
                result = _evaluated(code, formula, operands, lanes, has_bfloat16=self.has_bfloat16)
                code.store(output, position * length + at, result, lanes)
        return code.function()


@dataclass(frozen=True)
class InterleavingCode:
    """Writes a formula of [rows, a few channels] with its vectors along the rows.

    That is how an image with three channels enters a model that keeps its channels last.
    """

    formula: Elementwise
    width: int
    threads: int

    def lower(self) -> Any:
        formula = self.formula
        code = Emitter(formula.dtype)
        sources = [code.parameter(name, t.size, t.dtype) for name, t in formula.inputs.items()]
        output = code.parameter("output", math.prod(formula.shape), formula.output_type)
        *outer, rows, channels = formula.shape
        with code.tasks(*outer, self.threads, parallel=self.threads > 1) as (*indices, part):
            position = 0
            for extent, number in zip(outer, indices, strict=True):
                position = position * extent + number
            for at, lanes in code.vectors(rows, self.width, part, self.threads):
                planes = []
                for channel in range(channels):
                    operands = []
                    for source, view in zip(sources, formula.views, strict=True):
                        offset = _offset(view, (*indices, at, channel))
                        operands.append(code.let(load(source, offset, lanes, view.strides[-2])))
                    planes.append(code.let(_evaluated(code, formula, operands, lanes)))
                order = [channel * lanes + i for i in range(lanes) for channel in range(channels)]
                target = (position * rows + at) * channels
                code.store(output, target, tirx.Shuffle(planes, order), len(order))
        return code.function()


@dataclass(frozen=True)
class TransposingCode:
    """Writes a copy that swaps the last two axes, with a square of vectors at a time."""

    formula: Elementwise
    lanes: int
    threads: int

    def lower(self) -> Any:
        formula, lanes = self.formula, self.lanes
        (view,) = formula.views
        code = Emitter(formula.dtype)
        source = code.parameter("x0", view.size, view.dtype)
        output = code.parameter("output", math.prod(formula.shape), formula.output_type)
        *outer, rows, length = formula.shape
        parts = _parts(math.prod(outer), self.threads, rows // lanes)
        # Shuffles are cheapest on lanes of 32 bits.
        carrier = FLOAT32 if view.dtype == FLOAT32 else INT32
        with code.tasks(*outer, parts, parallel=self.threads > 1) as (*indices, part):
            position = 0
            for extent, number in zip(outer, indices, strict=True):
                position = position * extent + number
            for top, _ in code.vectors(rows, lanes, part, parts):
                for left, _ in code.vectors(length, lanes):
                    corner = code.let(_offset(view, (*indices, top, left)))
                    starts = (corner + n * view.strides[-1] for n in range(lanes))
                    columns = [cast(load(source, at, lanes), carrier, lanes) for at in starts]
                    target = code.let((position * rows + top) * length + left)
                    for n, row in enumerate(code.transposed(columns)):
                        result = _evaluated(code, formula, [cast(row, view.dtype, lanes)], lanes)
                        code.store(output, target + n * length, result, lanes)
        return code.function()


def _offset(view: View, indices: Sequence[Expr]) -> Expr:
    pairs = zip(indices, view.strides, strict=True)
    return sum((number * stride for number, stride in pairs), view.offset)


def _evaluated(
    code: Emitter,
    formula: Elementwise,
    operands: list[Expr],
    lanes: int,
    *,
    has_bfloat16: bool = False,
) -> Expr:
    """Returns the formula's result for a vector of each view. All have their tensors' types."""
    if not formula.steps and formula.views[0].dtype == formula.output_type:
        return operands[0]
    typed = zip(operands, formula.views, strict=True)
    values = [to_float32(code, operand, view.dtype, lanes) for operand, view in typed]
    for function, arguments in formula.steps:
        taken = [values[number] for number in arguments]
        # Float32 kernels keep the longer erf, since their stored times were measured with it.
        name = "rational_erf" if function == "erf" and not formula.is_float32 else function
        values.append(code.hold(apply_function(code, lanes, name, *taken)))
    if has_bfloat16 and formula.output_type == BFLOAT16:
        return rounded_to_bfloat16(code, values[-1], lanes)
    return from_float32(code, values[-1], formula.output_type, lanes)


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
        parts = _parts(outer, self.threads, inner // self.width)
        with code.tasks(outer, parts, parallel=self.threads > 1) as (row, part):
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
        parts = _parts(rows, self.threads, joined // self.width)
        with code.tasks(rows, parts, parallel=self.threads > 1) as (row, part):
            target = row * joined
            for source, length in zip(sources, self.concat.widths, strict=True):
                for at, lanes in code.vectors(length, self.width, part, parts):
                    code.store(output, target + at, load(source, row * length + at, lanes), lanes)
                target = code.let(target + length)
        return code.function()
