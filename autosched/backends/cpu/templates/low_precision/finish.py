"""Declares a kernel's operands, and turns its sums into results while they are in registers."""

from collections.abc import Callable
from functools import partial

from tvm import tirx

from autosched.backends.cpu.conversions import (
    from_float32,
    nearest_integers,
    rounded_to_bfloat16,
    shifted_bytes,
    to_float32,
)
from autosched.backends.cpu.dot_instructions import DotInstruction
from autosched.backends.cpu.emitter import (
    Emitter,
    Expr,
    Vectors,
    cast,
    joined,
    load,
    load_vectors,
    splat,
)
from autosched.backends.cpu.templates.low_precision.windows import shift_for
from autosched.backends.cpu.vector_math import apply_function
from autosched.workloads.elements import MOST_BYTE
from autosched.workloads.epilogue import SUM
from autosched.workloads.formula import evaluate
from autosched.workloads.low_precision import LowPrecision
from autosched.workloads.quantized import quantization_of
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import BFLOAT16, FLOAT32, INT32, UINT8, DType, Tensor

# It takes an offset in the output, and the float32 sums that belong there.
Store = Callable[[Expr, Vectors], None]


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
        code = self._code
        last_step = self._scale("output") if self._scales_early else code.constant(1.0, 1)
        first_step = self._scale("sum") if self._is_requantized else last_step
        factors = self._factors(first, width, first_step)
        biases = self._biases(first, width, first_step)
        add_residual = self._residual_adder(width, first_step, last_step)
        narrow = self._narrower(width)

        def store(offset: Expr, sums: Vectors) -> None:
            if factors:
                sums = [values * factor for values, factor in zip(sums, factors, strict=True)]
            if biases:
                sums = [values + bias for values, bias in zip(sums, biases, strict=True)]
            results = add_residual(offset, [code.let(values) for values in sums])
            narrowed = narrow([self._activated(values) for values in results])
            code.store(self.buffers["output"], offset, narrowed, width)

        return store

    def vectors(self, name: str, offset: Expr, width: int) -> list[Expr]:
        """Loads so many elements of an operand."""
        return load_vectors(self.buffers[name], offset, width, self._dot.lanes)

    def _factors(self, first: Expr, width: int, step: Expr) -> Vectors:
        if not self._is_quantized("data"):
            return []
        factor = self._every(self._scale("data") / step)
        if "weight_scales" not in self.buffers:
            return [factor] * ceil_div(width, self._dot.lanes)
        scales = self.vectors("weight_scales", first, width)
        return [self._code.let(factor * scale) for scale in scales]

    def _biases(self, first: Expr, width: int, step: Expr) -> Vectors:
        if "bias" not in self.buffers:
            return []
        biases = self.vectors("bias", first, width)
        if self._is_quantized("data"):
            steps = self._every(self._code.constant(1.0, 1) / step)
            biases = [bias * steps for bias in biases]
        return [self._code.let(bias) for bias in biases]

    def _residual_adder(
        self, width: int, first_step: Expr, last_step: Expr
    ) -> Callable[[Expr, Vectors], Vectors]:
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
        every = {name: self._every(scalar) for name, scalar in factors.items()}

        def rounded(values: Expr) -> Expr:
            clipped = tirx.Min(tirx.Max(values, every["low"]), every["high"])
            return code.let(tirx.nearbyint(clipped)) * every["sum"]

        def term_of(stored: Expr, dtype: DType) -> Expr:
            term = to_float32(code, stored, dtype, self._dot.lanes)
            if dtype == UINT8:
                return code.let(term * every["residual"] + every["offset"])
            return code.let(term * every["residual"] if self._scales_early else term)

        def add(offset: Expr, sums: Vectors) -> Vectors:
            if self._is_requantized:
                sums = [rounded(values) for values in sums]
            if residual:
                pairs = zip(sums, self.vectors("residual", offset, width), strict=True)
                sums = [values + term_of(stored, residual.dtype) for values, stored in pairs]
            return [code.let(values) for values in sums]

        return add

    def _activated(self, values: Expr) -> Expr:
        if not (activation := self._workload.epilogue.activation):
            return values
        return evaluate(
            activation.applied_to(SUM),
            leaf=lambda leaf: values if leaf == SUM else leaf,
            step=partial(apply_function, self._code, self._dot.lanes),
        )

    def _narrower(self, width: int) -> Callable[[Vectors], Expr]:
        """Returns what joins finished values into `width` elements of the output's type."""
        code, lanes = self._code, self._dot.lanes
        dtype = self._workload.output.dtype
        if dtype == self._dot.vector == BFLOAT16:
            return lambda vectors: joined(
                [rounded_to_bfloat16(code, v, lanes) for v in vectors], width
            )
        if dtype != UINT8:
            return lambda vectors: joined(
                [from_float32(code, values, dtype, lanes) for values in vectors], width
            )
        steps = self._every(code.constant(1.0, 1) / self._scale("output"))
        zero = code.let(cast(self.zero_point("output"), INT32, 1))

        def narrow(vectors: Vectors) -> Expr:
            counted = vectors if self._scales_early else [values * steps for values in vectors]
            # The zero point comes after the rounding, or an odd one would turn ties the other way.
            rounded = [code.let(nearest_integers(code, values, lanes)) for values in counted]
            return shifted_bytes(code, rounded, zero, width, self._dot.arch)

        return narrow

    def _every(self, scalar: Expr) -> Expr:
        return self._code.let(splat(scalar, self._dot.lanes))

    def _is_quantized(self, tensor: str) -> bool:
        return quantization_of(tensor) in self.buffers

    def _scale(self, tensor: str) -> Expr:
        return self._quantization(tensor, place=0, default=1.0)

    def _quantization(self, tensor: str, place: int, default: float) -> Expr:
        if not self._is_quantized(tensor):
            return self._code.constant(default, 1, FLOAT32)
        return load(self.buffers[quantization_of(tensor)], place, 1)
