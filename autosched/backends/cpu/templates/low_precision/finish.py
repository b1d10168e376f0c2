"""Declares a kernel's operands, and turns its sums into results while they are in registers."""

from collections.abc import Callable
from functools import partial

from tvm import tirx

from autosched.backends.cpu.conversions import (
    from_float32,
    nearest_integers,
    shifted_bytes,
    to_bfloat16_by_instruction,
    to_float32,
)
from autosched.backends.cpu.dot_instructions import DotInstruction
from autosched.backends.cpu.emitter import Emitter, Expr, cast, load, splat
from autosched.backends.cpu.templates.low_precision.windows import shift_for
from autosched.backends.cpu.vector_math import apply_function
from autosched.workloads.elements import MOST_BYTE
from autosched.workloads.epilogue import SUM
from autosched.workloads.formula import evaluate
from autosched.workloads.low_precision import LowPrecision
from autosched.workloads.quantized import quantization_of
from autosched.workloads.tensor import BFLOAT16, FLOAT32, INT32, UINT8, Tensor

# It takes an offset in the output, and the float32 sums that belong there.
Store = Callable[[Expr, Expr], None]


class Finisher:
    """Its parameters are the workload's operands, and then the output.

    Values are counted in steps of whatever they are rounded to next, so that every scale folds
    into one factor for each channel.
    """

    def __init__(
        self, code: Emitter, workload: LowPrecision, weights: Tensor | None, dot: DotInstruction
    ) -> None:
        """Takes any `weights` as they are packed, and the instruction that gives the sums."""
        self._dot = dot
        self._code = code
        self._workload = workload
        tensors = workload.operands | ({"weights": weights} if weights else {})
        tensors["output"] = workload.output
        self.buffers = {n: code.parameter(n, t.size, t.dtype) for n, t in tensors.items()}
        self._is_requantized = self._is_quantized("sum")
        # An activation needs true values, so only without one can the output's scale come early.
        self._scales_early = self._is_quantized("output") and not workload.epilogue.activation

    def zero_point(self, tensor: str) -> Expr:
        """Returns it as a float32 scalar, which is zero for a tensor that is not quantized."""
        return self._quantization(tensor, place=1, default=0.0)

    def lacking(self) -> Expr:
        """Returns what a byte, as it is multiplied, lacks of its distance from the zero point."""
        return shift_for(self._dot.broadcast) - cast(self.zero_point("data"), INT32, 1)

    def columns(self, first: Expr, width: int) -> Store:
        """Works out the factors of some output channels, and returns what stores their results."""
        code, buffers = self._code, self.buffers

        def every(scalar: Expr) -> Expr:
            return code.let(splat(scalar, width))

        last_step = self._scale("output") if self._scales_early else code.constant(1.0, 1)
        first_step = self._scale("sum") if self._is_requantized else last_step
        factors = every(self._scale("data") / first_step) if self._is_quantized("data") else None
        if "weight_scales" in buffers:
            factors = code.let(factors * load(buffers["weight_scales"], first, width))
        bias = None
        if "bias" in buffers:
            bias = load(buffers["bias"], first, width)
            if factors is not None:
                bias = bias * every(code.constant(1.0, 1) / first_step)
            bias = code.let(bias)
        add_residual = self._residual_adder(width, first_step, last_step)
        narrow = self._narrower(width)

        def store(offset: Expr, sums: Expr) -> None:
            values = sums if factors is None else sums * factors
            values = code.let(values if bias is None else values + bias)
            values = self._activated(add_residual(offset, values), width)
            code.store(buffers["output"], offset, narrow(values), width)

        return store

    def _residual_adder(
        self, width: int, first_step: Expr, last_step: Expr
    ) -> Callable[[Expr, Expr], Expr]:
        """Returns what rounds the biased sums if the model does, and then adds any residual."""
        code = self._code
        residual = self._workload.inputs.get("residual")
        ratio = self._scale("residual") / last_step
        factors = {
            "sum": first_step / last_step,
            "low": -self.zero_point("sum"),
            "high": MOST_BYTE - self.zero_point("sum"),
            "residual": ratio,
            "offset": -self.zero_point("residual") * ratio,
        }
        every = {name: code.let(splat(scalar, width)) for name, scalar in factors.items()}

        def add(offset: Expr, values: Expr) -> Expr:
            terms = []
            if residual:
                stored = load(self.buffers["residual"], offset, width)
                term = to_float32(code, stored, residual.dtype, width)
                if residual.dtype == UINT8:
                    term = term * every["residual"] + every["offset"]
                elif self._scales_early:
                    term = term * every["residual"]
                terms.append(code.let(term))
            if self._is_requantized:
                clipped = tirx.Min(tirx.Max(values, every["low"]), every["high"])
                values = code.let(tirx.nearbyint(clipped)) * every["sum"]
            return code.let(sum(terms, values))

        return add

    def _activated(self, values: Expr, width: int) -> Expr:
        if not (activation := self._workload.epilogue.activation):
            return values
        return evaluate(
            activation.applied_to(SUM),
            leaf=lambda leaf: values if leaf == SUM else leaf,
            step=partial(apply_function, self._code, width),
        )

    def _narrower(self, width: int) -> Callable[[Expr], Expr]:
        """Returns what gives finished values the output's type."""
        code = self._code
        dtype = self._workload.output.dtype
        if dtype == self._dot.vector == BFLOAT16:
            return lambda values: to_bfloat16_by_instruction(code, values, width)
        if dtype != UINT8:
            return lambda values: from_float32(code, values, dtype, width)
        steps = code.let(splat(code.constant(1.0, 1) / self._scale("output"), width))
        zero = code.let(cast(self.zero_point("output"), INT32, 1))

        def narrow(values: Expr) -> Expr:
            counted = values if self._scales_early else values * steps
            # The zero point comes after the rounding, or an odd one would turn ties the other way.
            rounded = nearest_integers(code, counted, width)
            return shifted_bytes(code, rounded, zero, width, self._dot.arch)

        return narrow

    def _is_quantized(self, tensor: str) -> bool:
        return quantization_of(tensor) in self.buffers

    def _scale(self, tensor: str) -> Expr:
        return self._quantization(tensor, place=0, default=1.0)

    def _quantization(self, tensor: str, place: int, default: float) -> Expr:
        if not self._is_quantized(tensor):
            return self._code.constant(default, 1, FLOAT32)
        return load(self.buffers[quantization_of(tensor)], place, 1)
