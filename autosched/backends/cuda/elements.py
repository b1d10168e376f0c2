"""Writes the CUDA text that reads and stores elements of any type, with no header.

Floats of 16 bits are held as their bits. All arithmetic is in float32.
"""

from autosched.backends.cuda.text import Text
from autosched.workloads.tensor import BFLOAT16, FLOAT16, DType

WIDEST_ACCESS = 16  # A thread loads or stores at most so many bytes at once.

_PTX_TYPES = {FLOAT16: "f16", BFLOAT16: "bf16"}


def c_type(dtype: DType) -> str:
    return "unsigned short" if dtype in _PTX_TYPES else dtype.c_name


def widened(text: Text, element: str, dtype: DType) -> str:
    """Returns the expression for an element's value. C itself widens a byte."""
    if dtype == BFLOAT16:
        return f"__uint_as_float((unsigned){element} << 16)"
    if dtype != FLOAT16:
        return element
    text.define(
        "auto from_f16 = [](unsigned short bits) { float value; "
        'asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits)); return value; };'
    )
    return f"from_f16({element})"


def narrowed(text: Text, value: str, dtype: DType) -> str:
    """Returns the expression for the nearest float of the type. Ties go to even."""
    if not (name := _PTX_TYPES.get(dtype)):
        return value
    text.define(
        f"auto to_{name} = [](float value) {{ unsigned short bits; "
        f'asm("cvt.rn.{name}.f32 %0, %1;" : "=h"(bits) : "f"(value)); return bits; }};'
    )
    return f"to_{name}({value})"


def pack_type(text: Text, dtype: DType, count: int) -> str:
    """Returns a struct of `count` elements, named `at`, which is copied in whole vectors."""
    name = f"{dtype.name}x{count}"
    alignment = min(WIDEST_ACCESS, count * dtype.itemsize)
    text.define(f"struct __align__({alignment}) {name} {{ {c_type(dtype)} at[{count}]; }};")
    return name
