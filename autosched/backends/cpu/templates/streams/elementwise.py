"""Writes the loops of elementwise kernels. `width` is the lanes in flight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from autosched.backends.cpu.conversions import from_float32, rounded_to_bfloat16, to_float32
from autosched.backends.cpu.emitter import Emitter, Expr, cast, load
from autosched.backends.cpu.templates.streams.code import parts_of_a_row
from autosched.backends.cpu.vector_math import apply_function
from autosched.workloads.elementwise import Elementwise, View
from autosched.workloads.ranges import largest
from autosched.workloads.tensor import BFLOAT16, FLOAT32, INT32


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
        further = [code.parameter(name, t.size) for name, t in formula.further_outputs.items()]
        # The last two axes are plain loops: rows may be too short to pay for a division each.
        *outer, rows, length = (1, 1, *formula.shape)
        row_parts = parts_of_a_row(math.prod(outer), self.threads, largest(rows))
        vectors = largest(length) // self.width
        parts = parts_of_a_row(math.prod(outer) * row_parts, self.threads, vectors)
        *outer, rows = map(code.size, (*outer, rows))
        with (
            code.tasks(*outer, row_parts, parts, parallel=self.threads > 1) as task,
            code.loop(*code.share(task[-2], row_parts, rows)) as row,
        ):
            *outer_indices, _, part = task
            position = _position((*outer_indices, row), (*outer, rows))
            for at, lanes in code.vectors(length, self.width, part, parts):
                indices = (*outer_indices, row, at)[2:]  # The two added axes have no strides.
                operands = []
                for source, view in zip(sources, formula.views, strict=True):
                    offset, step = _offset(code, view, indices), code.size(view.strides[-1])
                    operands.append(code.let(load(source, offset, lanes, step)))
                results = _evaluated(code, formula, operands, lanes, has_bfloat16=self.has_bfloat16)
                for target, result in zip([output, *further], results, strict=True):
                    code.store(target, position * code.size(length) + at, result, lanes)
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
            position = _position(indices, outer)
            for at, lanes in code.vectors(rows, self.width, part, self.threads):
                planes = []
                for channel in range(channels):
                    operands = []
                    for source, view in zip(sources, formula.views, strict=True):
                        offset = _offset(code, view, (*indices, at, channel))
                        operands.append(code.let(load(source, offset, lanes, view.strides[-2])))
                    (result,) = _evaluated(code, formula, operands, lanes)
                    planes.append(code.let(result))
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
        parts = parts_of_a_row(math.prod(outer), self.threads, rows // lanes)
        # Shuffles are cheapest on lanes of 32 bits.
        carrier = FLOAT32 if view.dtype == FLOAT32 else INT32
        with code.tasks(*outer, parts, parallel=self.threads > 1) as (*indices, part):
            position = _position(indices, outer)
            for top, _ in code.vectors(rows, lanes, part, parts):
                for left, _ in code.vectors(length, lanes):
                    corner = code.let(_offset(code, view, (*indices, top, left)))
                    starts = (corner + n * view.strides[-1] for n in range(lanes))
                    columns = [cast(load(source, at, lanes), carrier, lanes) for at in starts]
                    target = code.let((position * rows + top) * length + left)
                    for n, row in enumerate(code.transposed(columns)):
                        (result,) = _evaluated(code, formula, [cast(row, view.dtype, lanes)], lanes)
                        code.store(output, target + n * length, result, lanes)
        return code.function()


def _position(indices: Sequence[Expr], extents: Sequence[int]) -> Expr:
    position = 0
    for number, extent in zip(indices, extents, strict=True):
        position = position * extent + number
    return position


def _offset(code: Emitter, view: View, indices: Sequence[Expr]) -> Expr:
    pairs = zip(indices, map(code.size, view.strides), strict=True)
    return sum((number * stride for number, stride in pairs), code.size(view.offset))


def _evaluated(
    code: Emitter,
    formula: Elementwise,
    operands: list[Expr],
    lanes: int,
    *,
    has_bfloat16: bool = False,
) -> list[Expr]:
    """Returns the formula's results for a vector of each view. All have their tensors' types."""
    if not formula.steps and formula.views[0].dtype == formula.output_type:
        return operands * (1 + len(formula.further_results))
    typed = zip(operands, formula.views, strict=True)
    values = [to_float32(code, operand, view.dtype, lanes) for operand, view in typed]
    values += (code.constant(number, lanes, FLOAT32) for number in formula.literals)
    for function, arguments in formula.steps:
        taken = [values[number] for number in arguments]
        # Float32 kernels keep the longer erf, since their stored times were measured with it.
        name = "long_erf" if function == "erf" and formula.is_float32 else function
        values.append(code.hold(apply_function(code, lanes, name, *taken)))
    if has_bfloat16 and formula.output_type == BFLOAT16:
        return [rounded_to_bfloat16(code, values[-1], lanes)]
    further = (values[number] for number in formula.further_results)
    return [from_float32(code, values[-1], formula.output_type, lanes), *further]
