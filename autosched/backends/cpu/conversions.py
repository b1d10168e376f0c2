"""Converts vectors between float32 and the types that tensors are stored in."""

import numpy as np
from tvm import tirx

from autosched.backends.cpu.emitter import (
    Emitter,
    Expr,
    Vectors,
    as_vectors,
    cast,
    joined,
    reinterpret,
    splat,
    vector_type,
)
from autosched.devices.cpu import VECTOR_UNITS
from autosched.workloads.elements import BFLOAT16_DROPPED_BITS
from autosched.workloads.tensor import BFLOAT16, FLOAT32, INT16, INT32, UINT8, DType

_UINT32 = DType("uint32", 4, "unsigned")
_QUIET_NAN_BITS = 0x7FC00000
_BEYOND_ANY_BYTE = 1024.0
# These narrow two vectors into one with saturation: to signed 16 bits, and to unsigned bytes.
_PACKS = {
    "avx2": ("llvm.x86.avx2.packssdw", "llvm.x86.avx2.packuswb"),
    "avx512": ("llvm.x86.avx512.packssdw.512", "llvm.x86.avx512.packuswb.512"),
}
_BFLOAT16_LANES = 16
_ROUND_TO_BFLOAT16 = """
declare <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float>)

define <16 x i16> @autosched_to_bf16(<16 x float> %values) alwaysinline {
  %rounded = call <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float> %values)
  %bits = bitcast <16 x bfloat> %rounded to <16 x i16>
  ret <16 x i16> %bits
}
"""


def to_float32(code: Emitter, values: Expr, dtype: DType, lanes: int) -> Expr:
    if dtype == FLOAT32:
        return values
    if dtype != BFLOAT16:
        # By way of a signed integer, which x86 converts in one instruction.
        return cast(code.let(cast(values, INT32, lanes)), FLOAT32, lanes)
    bits = cast(values, _UINT32, lanes) << code.constant(BFLOAT16_DROPPED_BITS, lanes, _UINT32)
    return reinterpret(bits, FLOAT32, lanes)


def from_float32(code: Emitter, values: Expr, dtype: DType, lanes: int) -> Expr:
    """Returns the nearest values of the type. Ties go to even, and bytes saturate."""
    if dtype == FLOAT32:
        return values
    if dtype == BFLOAT16:
        return _to_bfloat16(code, values, lanes)
    return saturated(code, nearest_integers(code, values, lanes), dtype, lanes)


def nearest_integers(code: Emitter, values: Expr, lanes: int) -> Expr:
    """Rounds values that are to become bytes. Those far outside that range stay outside it."""
    # On x86, a value that is too large for 32 bits would become the least integer.
    capped = tirx.Min(code.constant(_BEYOND_ANY_BYTE, lanes, FLOAT32), values)
    return tirx.call_llvm_pure_intrin(vector_type(INT32.name, lanes), "llvm.lrint", capped)


def saturated(code: Emitter, integers: Expr, dtype: DType, lanes: int) -> Expr:
    limits = np.iinfo(dtype.name)
    low, high = (code.constant(int(bound), lanes, INT32) for bound in (limits.min, limits.max))
    return cast(tirx.Min(tirx.Max(integers, low), high), dtype, lanes)


def shifted_bytes(code: Emitter, integers: Vectors, zero: Expr, width: int, arch: str) -> Expr:
    """Returns the first `width` integers plus the scalar `zero`, saturated to unsigned bytes."""
    lanes = VECTOR_UNITS[arch].vector_bytes // INT32.itemsize
    if arch not in _PACKS or len(integers) == 1:
        shifted = [values + splat(zero, lanes) for values in integers]
        return joined([saturated(code, values, UINT8, lanes) for values in shifted], width)
    # LLVM would narrow each vector alone, which takes up to three times the instructions.
    fours = (integers[at : at + 4] for at in range(0, len(integers), 4))
    return joined([_packed(code, four, zero, lanes, arch) for four in fours], width)


def _packed(code: Emitter, integers: Vectors, zero: Expr, lanes: int, arch: str) -> Expr:
    """Narrows up to four vectors into one vector of bytes."""
    call = tirx.call_llvm_pure_intrin
    to_words, to_bytes = _PACKS[arch]
    words_type = vector_type(INT16.name, 2 * lanes)
    zeros = splat(cast(zero, INT16, 1), 2 * lanes)
    words = []
    for at in range(0, len(integers), 2):
        pair = integers[at : at + 2]
        narrowed = call(words_type, to_words, pair[0], pair[-1])
        words.append(code.let(call(words_type, "llvm.sadd.sat", narrowed, zeros)))
    packed = call(vector_type(UINT8.name, 4 * lanes), to_bytes, words[0], words[-1])
    # Packing stays within each 128 bits, which leaves four bytes of each vector side by side.
    order = [4 * part + vector for vector in range(4) for part in range(lanes // 4)]
    return reinterpret(tirx.Shuffle([reinterpret(packed, INT32, lanes)], order), UINT8, 4 * lanes)


def rounded_to_bfloat16(code: Emitter, values: Expr, lanes: int) -> Expr:
    """Rounds whole vectors with the instruction of AVX-512 BF16, and any other in the usual way."""
    if lanes % _BFLOAT16_LANES:
        return _to_bfloat16(code, values, lanes)
    code.import_llvm(_ROUND_TO_BFLOAT16)
    result_type = vector_type(BFLOAT16.name, _BFLOAT16_LANES)
    vectors = as_vectors(code.let(values), lanes, _BFLOAT16_LANES)
    return joined(
        [tirx.call_pure_extern(result_type, "autosched_to_bf16", v) for v in vectors], lanes
    )


def _to_bfloat16(code: Emitter, values: Expr, lanes: int) -> Expr:
    def word(number: int) -> Expr:
        return code.constant(number, lanes, _UINT32)

    values = code.let(values)
    # A NaN with every bit set would round over into the sign.
    bits = tirx.Select(
        tirx.isnan(values), word(_QUIET_NAN_BITS), reinterpret(values, _UINT32, lanes)
    )
    bits = code.let(bits)
    dropped = word(BFLOAT16_DROPPED_BITS)
    is_odd = (bits >> dropped) & word(1)
    just_under_half = word(2 ** (BFLOAT16_DROPPED_BITS - 1) - 1)
    return cast((bits + just_under_half + is_odd) >> dropped, BFLOAT16, lanes)
