"""Gives a CUDA model machine code, built by NVRTC as in tuning and with no CUDA toolkit.

Left to itself, TVM needs a toolkit's headers and builds with fast math. Where its CUDA runtime is
loaded, it asks `use_nvrtc`'s callback for machine code. Elsewhere it keeps the text, and
`with_machine_code` replaces that as the library is linked.
"""

import struct
from typing import Any

import tvm
import tvm_ffi

from autosched.backends.cuda.nvrtc import compile_cubin
from autosched.backends.cuda.tvm_text import standalone_source
from autosched.errors import AutoschedError, BuildError

COMPILE_CALLBACK = "tvm_callback_cuda_compile"

_LENGTH = struct.Struct("<Q")


def machine_code(source: str, arch: str) -> bytes:
    """Builds a model's text. The text follows the cubin, for whoever inspects the library."""
    try:
        cubin = compile_cubin(standalone_source(source), arch)
    except BuildError as error:
        raise AutoschedError(
            f"the model's CUDA text does not compile for {arch}: {error}"
        ) from None
    return cubin.image + b"\0" + source.encode()


def use_nvrtc() -> None:
    """Makes TVM's builds in this process go through `machine_code`."""

    def for_current_target(source: str) -> bytes:
        return machine_code(source, str(tvm.target.Target.current().attrs["arch"]))

    tvm_ffi.register_global_func(COMPILE_CALLBACK, for_current_target, override=True)


def with_machine_code(module: Any, arch: str) -> bytes:
    """Returns a module's imports as TVM packs them, with a cubin in place of any CUDA text."""
    packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
    imports = packed[_LENGTH.size :]
    # A CUDA module is its kind and its size, and then its format, its functions and its code.
    text_format = _sized(b"cuda")
    for source in _unbuilt_sources(module):
        code = _sized(source.encode())
        code_start = imports.rindex(code)
        end = code_start + len(code)
        start = imports.rindex(text_format, 0, code_start)
        functions = imports[start + len(text_format) : code_start]
        built = _sized(b"cubin") + functions + _sized(machine_code(source, arch))
        imports = imports[: start - _LENGTH.size] + _sized(built) + imports[end:]
    return _sized(imports)


def _unbuilt_sources(module: Any) -> list[str]:
    is_text = module.kind == "cuda" and not module.is_runnable()
    own = [module.inspect_source()] if is_text else []
    return own + [source for imported in module.imports for source in _unbuilt_sources(imported)]


def _sized(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data
