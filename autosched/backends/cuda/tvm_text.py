"""Frees the CUDA text that TVM writes from its headers."""

import re

# These stand in for TVM's headers, which NVRTC has only beside a full CUDA toolkit.
_TYPES = "".join(
    f"typedef {meaning} {name};\n"
    for name, meaning in {
        "int8_t": "signed char",
        "uint8_t": "unsigned char",
        "int16_t": "short",
        "uint16_t": "unsigned short",
        "int32_t": "int",
        "uint32_t": "unsigned",
        "int64_t": "long long",
        "uint64_t": "unsigned long long",
    }.items()
)
_INFINITY, _NAN = "__int_as_float(0x7f800000)", "__int_as_float(0x7fffffff)"
_CONSTANTS = (
    f"#define CUDART_INF_F {_INFINITY}\n"
    f"#define CUDART_NAN_F {_NAN}\n"
    "#define INFINITY CUDART_INF_F\n"
)
_MACROS = {
    **{"CUDART_INF_F": _INFINITY, "INFINITY": _INFINITY, "CUDART_NAN_F": _NAN},
    **{"uint": "unsigned int", "uchar": "unsigned char", "ushort": "unsigned short"},
}
# A model computes in float32, so TVM's own kernels only move FP16 and convert it.
_HALF = """\
struct half {
  unsigned short bits;
  half() = default;
  __device__ half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};
#define __float2half_rn half
"""
_HALF_PREAMBLE = re.compile(
    r"^#if [^\n]*\n#include <cuda_fp16.h>.*?(?=^#if \(\(\(__CUDACC_VER_MAJOR__ == 11)",
    re.MULTILINE | re.DOTALL,
)
_HEXADECIMAL_FLOAT = re.compile(r"0x[0-9a-f.]+p[-+][0-9]+")
_PREAMBLE_END = "#define ushort unsigned short\n#endif\n"
_HEADERS = re.compile(r"^ *(#include|using cuda::std::).*", re.MULTILINE)


def standalone_source(source: str) -> str:
    """Returns text that TVM wrote, in a form that needs no header."""
    source, has_half = _HALF_PREAMBLE.subn("", source)
    if has_half:
        source = source.replace(_PREAMBLE_END, _PREAMBLE_END + _HALF, 1)
    return _TYPES + _CONSTANTS + _HEADERS.sub("", source)


def without_macros(source: str) -> str:
    """Returns text that TVM wrote, for a C++11 file that defines only the types of stdint.h."""
    source = _HEXADECIMAL_FLOAT.sub(lambda number: repr(float.fromhex(number[0])), source)
    return re.sub(r"\w+", lambda word: _MACROS.get(word[0], word[0]), source)
