"""Applies one of Winograd's transforms to vectors."""

from collections.abc import Sequence

from autosched.backends.cpu.emitter import Emitter, Expr
from autosched.spaces.winograd import Transform
from autosched.workloads.tensor import DType


def transformed(
    code: Emitter, transform: Transform, inputs: Sequence[Expr], lanes: int, dtype: DType
) -> list[Expr]:
    values = [code.let(value) for value in inputs]
    for (factor, first), *others in transform.sums:
        total = values[first]
        if factor != 1:
            total = total * code.constant(factor, lanes, dtype)
        for factor, number in others:
            if factor == 1:
                total = total + values[number]
            elif factor == -1:
                total = total - values[number]
            else:
                total = values[number] * code.constant(factor, lanes, dtype) + total
        values.append(code.let(total))
    return [values[number] for number in transform.results]
