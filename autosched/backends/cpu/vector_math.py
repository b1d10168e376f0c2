"""Computes elementwise functions on whole float32 vectors.

LLVM would call the C library once for each lane.
Unless it says otherwise, each is good to about 1e-6 of its value.
"""

import math
from collections.abc import Sequence

from tvm import tirx

from autosched.backends.cpu.emitter import Emitter, Expr, splat, vector_type
from autosched.spaces.nans import keeping_nan
from autosched.workloads.elements import MOST_BYTE
from autosched.workloads.tensor import FLOAT32

# ln 2 in two parts, the first short enough that its whole multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_LEAST_EXPONENT = -87.3  # Below this, exp is subnormal.
_MOST_EXPONENT = 89.0  # By this, exp has overflowed.
_LEAST_POWER_OF_TWO = -151.0
_EXPONENT_BIAS = 127
_FRACTION_BITS = 23
_EXP_SERIES = [1 / math.factorial(power) for power in range(8)]
# A minimax fit of 2**x from -0.5 to 0.5.
_EXP2_SERIES = [1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151265, 0.00132647271]
_ROUGH_EXP2_SERIES = [math.log(2) ** power / math.factorial(power) for power in range(5)]
# Abramowitz and Stegun, formula 7.1.26.
_ERF_SCALE = 0.3275911
_ERF_SERIES = [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
# That formula's error is absolute, so Taylor's series serves near zero, as it does for tanh.
_ERF_NEAR_SERIES = [
    (-1) ** n * 2 / (math.sqrt(math.pi) * math.factorial(n) * (2 * n + 1)) for n in range(5)
]
# A minimax fit of erf(x) / x in x * x. It is raised by 2.5e-7, so that it reaches 1 by its end.
_ERF_NUMERATOR = [1.1283794, 0.19040703, 0.052748809, 0.0037656411, 0.00028488351, 2.0500863e-06]
_ERF_DENOMINATOR = [1.0, 0.50207653, 0.11410933, 0.014969263, 0.0011625415, 3.8091737e-05]
_ERF_END = 3.92  # From here on, erf rounds to 1.
_TANH_SERIES = [1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835]
# Each series serves below its bound.
_TANH_NEAR = 0.25
_ERF_NEAR_SQUARE = 0.2
_EXTREMES = {"max": tirx.Max, "min": tirx.Min}


def apply_function(code: Emitter, lanes: int, name: str, *operands: Expr) -> Expr:
    """Applies a function of `workloads.formula` to vectors. A float stands for itself."""
    vectors = [code.constant(x, lanes) if isinstance(x, float) else x for x in operands]
    if name in _EXTREMES and isinstance(operands[1], float):
        # TVM gives the second operand for a NaN, so a bound that comes first keeps it.
        return _EXTREMES[name](vectors[1], vectors[0])
    return getattr(_Math(code, lanes), name)(*vectors)


class _Math:
    def __init__(self, code: Emitter, lanes: int) -> None:
        self._let = code.let
        self._hold = code.hold
        self._lanes = lanes

    add, sub, mul, div = map(staticmethod, (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div))
    abs, sqrt, log = map(staticmethod, (tirx.abs, tirx.sqrt, tirx.log))

    def round(self, x: Expr) -> Expr:
        return tirx.nearbyint(x)

    def saturate(self, x: Expr) -> Expr:
        return tirx.Min(tirx.Max(x, self._all(0.0)), self._all(float(MOST_BYTE)))

    def neg(self, x: Expr) -> Expr:
        return x * self._all(-1.0)

    # The second operand is the one that is tested, as it is often a bound that never changes.
    def max(self, x: Expr, y: Expr) -> Expr:
        return keeping_nan(tirx.Max, y, x)

    def min(self, x: Expr, y: Expr) -> Expr:
        return keeping_nan(tirx.Min, y, x)

    def ifnan(self, x: Expr, y: Expr) -> Expr:
        return tirx.Select(tirx.isnan(x), y, x)

    def exp(self, x: Expr) -> Expr:
        """Computes exp(x) as 2**n * exp(r), with r small. Two half powers let it overflow properly.

        A subnormal result becomes zero: working one out stalls the core for a hundred cycles.
        """
        x = self._let(x)
        vanishes = x < self._all(_LEAST_EXPONENT)
        capped = tirx.Min(self._all(_MOST_EXPONENT), x)
        x = self._let(tirx.Select(vanishes, self._all(0.0), capped))
        n = self._let(tirx.floor(x * self._all(1 / math.log(2)) + self._all(0.5)))
        r = self._let(n * self._all(-_LN2_LOW) + self._let(n * self._all(-_LN2_HIGH) + x))
        # A NaN must reach the result through r, and not become an undefined integer.
        bounded = tirx.Max(n, self._all(_LEAST_POWER_OF_TWO))
        whole = self._let(tirx.Cast(vector_type("int32", self._lanes), bounded))
        half = self._let(whole >> self._integer(1))
        scaled = self._let(self._series(r, _EXP_SERIES) * self._two_to(half))
        return tirx.Select(vanishes, self._all(0.0), scaled * self._two_to(whole - half))

    def decay(self, x: Expr) -> Expr:
        """Computes exp(x) of an x that is not positive, to 2e-7 of 1, in half the instructions."""
        return self._decay(x, _EXP2_SERIES)

    def rough_decay(self, x: Expr) -> Expr:
        """Computes that to 6e-5, which is ample for BF16."""
        return self._decay(x, _ROUGH_EXP2_SERIES)

    def _decay(self, x: Expr, series: Sequence[float]) -> Expr:
        # At the least exponent, the power of two has no bit set, and so is zero.
        x = self._let(tirx.Max(self._all(-_EXPONENT_BIAS * math.log(2)), x))
        in_bits = self._all(1 / math.log(2))
        # Adding this rounds the exponent, and leaves its biased whole part in the last bits.
        shift = self._all(1.5 * 2**_FRACTION_BITS + _EXPONENT_BIAS)
        shifted = self._hold(x * in_bits + shift)  # Else TVM's own pipeline cancels the shift.
        rest = self._let(x * in_bits + self._let(shift - shifted))
        bits = tirx.reinterpret(vector_type("int32", self._lanes), shifted)
        power = bits << self._integer(_FRACTION_BITS)
        whole = tirx.reinterpret(vector_type(FLOAT32.name, self._lanes), power)
        return self._series(rest, series) * whole

    def sigmoid(self, x: Expr) -> Expr:
        return self._all(1.0) / (self._all(1.0) + self.exp(self.neg(x)))

    def tanh(self, x: Expr) -> Expr:
        far = self._all(1.0) - self._all(2.0) / (self.exp(x + x) + self._all(1.0))
        near = x * self._series(self._let(x * x), _TANH_SERIES)
        return tirx.Select(tirx.abs(x) < self._all(_TANH_NEAR), self._let(near), self._let(far))

    def long_erf(self, x: Expr) -> Expr:
        t = self._let(self._all(1.0) / (tirx.abs(x) * self._all(_ERF_SCALE) + self._all(1.0)))
        square = self._let(x * x)
        tail = self._let(self._series(t, _ERF_SERIES) * self.exp(self.neg(square)))
        far = tirx.Select(x < self._all(0.0), tail - self._all(1.0), self._all(1.0) - tail)
        near = x * self._series(square, _ERF_NEAR_SERIES)
        return tirx.Select(square < self._all(_ERF_NEAR_SQUARE), self._let(near), self._let(far))

    def erf(self, x: Expr) -> Expr:
        """Computes erf as accurately, with a third of the instructions."""
        x = self._within(x, _ERF_END)
        square = self._let(x * x)
        ratio = x * self._series(square, _ERF_NUMERATOR) / self._series(square, _ERF_DENOMINATOR)
        return self._within(ratio, 1.0)

    def _within(self, x: Expr, bound: float) -> Expr:
        # A bound that comes first keeps a NaN.
        return self._let(tirx.Max(self._all(-bound), tirx.Min(self._all(bound), x)))

    def _series(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        total = self._all(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = self._let(total * x + self._all(coefficient))
        return total

    def _two_to(self, power: Expr) -> Expr:
        bits = (power + self._integer(_EXPONENT_BIAS)) << self._integer(_FRACTION_BITS)
        return tirx.reinterpret(vector_type(FLOAT32.name, self._lanes), bits)

    def _all(self, value: float) -> Expr:
        return splat(tirx.const(value, FLOAT32.name), self._lanes)

    def _integer(self, value: int) -> Expr:
        return splat(tirx.const(value, "int32"), self._lanes)
