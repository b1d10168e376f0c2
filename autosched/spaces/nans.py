"""Writes a maximum and a minimum that keep NaN. TVM's own drop it from one operand or from both."""

from typing import Any

import tvm_ffi
from tvm import s_tir, tirx


def keeping_nan(extreme: Any, first: Any, second: Any) -> Any:
    """Returns `tirx.Max` or `tirx.Min` of two operands for a CPU, or NaN if either is NaN."""
    # On a CPU, TVM gives the second operand when either is NaN. Given a plain `first` in place of
    # the sum, LLVM would merge both choices and no longer use the instruction for an extreme.
    return tirx.Select(tirx.isnan(first), first + first, extreme(first, second))


def with_nans_kept(function: Any, *, in_reductions: bool) -> Any:
    """Returns one of TVM's own functions, with each maximum and minimum of floats keeping NaN."""

    def mend_extreme(extreme: Any) -> Any:
        if "float" not in str(extreme.ty):
            return extreme
        either = tirx.Or(tirx.isnan(extreme.a), tirx.isnan(extreme.b))
        return tirx.Select(either, extreme.a + extreme.b, extreme)

    def mend_block(block: Any) -> Any:
        if not isinstance(block.body, tirx.BufferStore) or (block.init and not in_reductions):
            return block
        return tvm_ffi.structural_map(block, ((tirx.Max, tirx.Min), mend_extreme))

    body = tvm_ffi.structural_map(function.body, (s_tir.SBlock, mend_block))
    return function.with_body(body)
