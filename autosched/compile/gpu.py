"""Checks a model's CUDA text at once. With no GPU here, TVM only compiles it when it is loaded."""

import re
from typing import Any

from autosched.devices.gpu import Gpu
from autosched.errors import AutoschedError
from autosched.measure.cuda.nvrtc import BuildError, compile_cubin, expect_buildable

# In place of TVM's headers, which NVRTC has only beside a full CUDA toolkit.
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
_CONSTANTS = (
    "#define CUDART_INF_F __int_as_float(0x7f800000)\n"
    "#define CUDART_NAN_F __int_as_float(0x7fffffff)\n"
)
_HEADERS = re.compile(r"^ *(#include|using cuda::std::).*", re.MULTILINE)


def expect_kernels_compile(executable: Any, gpu: Gpu) -> None:
    expect_buildable(gpu.arch)
    for source in cuda_sources(executable.mod):
        try:
            compile_cubin(_TYPES + _CONSTANTS + _HEADERS.sub("", source), gpu.arch)
        except BuildError as error:
            raise AutoschedError(
                f"the model's CUDA text does not compile for {gpu.arch}: {error}"
            ) from None


def cuda_sources(module: Any) -> list[str]:
    own = [module.inspect_source()] if module.kind == "cuda" else []
    return own + [source for imported in module.imports for source in cuda_sources(imported)]
