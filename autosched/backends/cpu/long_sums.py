"""Writes the loops that add up a long sum in partial sums, as `spaces.sums` describes."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from autosched.backends.cpu.emitter import Emitter, Expr, Registers, smaller, vector_type
from autosched.spaces.sums import PARTIAL_SUM_TERMS
from autosched.workloads.tensor import FLOAT64


@contextmanager
def summing_in_parts(
    code: Emitter,
    sums: Registers,
    count: int,
    lanes: int,
    rows: tuple[Expr, Expr],
    columns: tuple[Expr, Expr],
) -> Iterator[tuple[Expr, Expr]]:
    """Yields each row and column, for a body that adds their term to each of `count` sums.

    `rows` and `columns` are each an extent and a start. Afterwards `sums` holds the totals.
    """
    narrow = vector_type(code.dtype.name, lanes)
    wide = vector_type(FLOAT64.name, lanes)
    totals = code.registers(count, lanes, FLOAT64)
    for i in range(count):
        totals[i] = tirx.Cast(wide, sums[i])
    extent, start = columns
    parts, _ = code.divmod(extent + (PARTIAL_SUM_TERMS - 1), PARTIAL_SUM_TERMS)
    with code.loop(*rows) as row, code.loop(parts) as part:
        for i in range(count):
            sums[i] = code.constant(0.0, lanes)
        done = part * PARTIAL_SUM_TERMS
        with code.loop(smaller(PARTIAL_SUM_TERMS, extent - done), start + done) as column:
            yield row, column
        for i in range(count):
            totals[i] = totals[i] + tirx.Cast(wide, sums[i])
    for i in range(count):
        sums[i] = tirx.Cast(narrow, totals[i])
