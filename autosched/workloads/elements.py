"""Names the types that a workload's elements can have, and converts NumPy arrays between them."""

from collections.abc import Iterable

import numpy as np

from autosched.errors import InputError
from autosched.workloads.fields import Fields, join
from autosched.workloads.tensor import BFLOAT16, FLOAT16, FLOAT32, INT8, UINT8, DType

# This is how a kernel list spells each type.
TYPE_WORDS = {
    FLOAT32: "float32",
    BFLOAT16: "bfloat16",
    FLOAT16: "float16",
    UINT8: "uint8",
    INT8: "int8",
}
PRECISIONS = {FLOAT32: "float32", BFLOAT16: "bf16", FLOAT16: "fp16", UINT8: "int8", INT8: "int8"}
MOST_BYTE = 255
SIGNED_SHIFT = 128  # Adding it turns a signed byte into an unsigned one.
BFLOAT16_DROPPED_BITS = 16  # BF16 is float32 without so many of its last bits.
BFLOAT16_STEP = 2.0**-7  # Its neighbouring values differ by at most this share.
# This holds that share for each float of 16 bits.
HALF_STEPS = {BFLOAT16: BFLOAT16_STEP, FLOAT16: 2.0**-10}


def read_types(fields: Fields, default: tuple[DType, ...], *allowed: DType) -> tuple[DType, ...]:
    """Reads the field `t`, which has a type for each input and then one for the output."""
    if "t" not in fields:
        return default
    by_word = {TYPE_WORDS[dtype]: dtype for dtype in allowed}
    words = fields.words("t")
    if len(words) != len(default) or not by_word.keys() >= set(words):
        raise InputError(
            f"field 't' should name {len(default)} of the types {', '.join(by_word)}, "
            f"as in t+{join(TYPE_WORDS[dtype] for dtype in default)}"
        )
    return tuple(by_word[word] for word in words)


def types_field(types: Iterable[DType]) -> str:
    return "|t+" + join(TYPE_WORDS[dtype] for dtype in types)


def as_numbers(array: np.ndarray) -> np.ndarray:
    """Returns what the elements stand for. Floats of 16 bits become float32."""
    if array.dtype == FLOAT16.name:
        return array.astype(np.float32)
    if array.dtype != BFLOAT16.name:
        return array
    return (array.astype(np.uint32) << BFLOAT16_DROPPED_BITS).view(np.float32)


def as_elements(numbers: np.ndarray, dtype: DType) -> np.ndarray:
    """Returns the nearest elements of the type. Ties go to even, and integers saturate."""
    if dtype == BFLOAT16:
        return _bfloat16_bits(np.asarray(numbers, np.float32))
    if np.dtype(dtype.name).kind == "f":
        with np.errstate(over="ignore"):
            return np.asarray(numbers, dtype.name)
    limits = np.iinfo(dtype.name)
    return np.clip(np.rint(np.nan_to_num(numbers)), limits.min, limits.max).astype(dtype.name)


def random_elements(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """Returns integers from the whole range of their type."""
    limits = np.iinfo(dtype.name)
    return rng.integers(limits.min, limits.max, shape, np.dtype(dtype.name), endpoint=True)


def _bfloat16_bits(numbers: np.ndarray) -> np.ndarray:
    # A NaN with every bit set would round over into the sign.
    bits = np.where(np.isnan(numbers), np.float32(np.nan), numbers).view(np.uint32)
    is_odd = (bits >> BFLOAT16_DROPPED_BITS) & 1
    just_under_half = 2 ** (BFLOAT16_DROPPED_BITS - 1) - 1
    return ((bits + just_under_half + is_odd) >> BFLOAT16_DROPPED_BITS).astype(BFLOAT16.name)
