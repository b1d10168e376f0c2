"""Compiles CUDA text to a cubin, which needs neither a GPU nor a driver."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from autosched.errors import AutoschedError


class BuildError(AutoschedError):
    pass


@dataclass(frozen=True)
class Cubin:
    image: bytes
    registers: int  # The most of any kernel in it, as are the next two.
    shared_bytes: int
    spilled_bytes: int  # Of each thread's stack frame.


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise AutoschedError(
            "building CUDA kernels needs NVRTC; "
            f"run pip install 'autosched[cuda]' ({str(error)[:120]})"
        ) from error
    return nvrtc


def toolchain() -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"NVRTC {major}.{minor}"


def expect_buildable(arch: str) -> None:
    known = [f"sm_{number}" for number in _nvrtc().nvrtcGetSupportedArchs()[1]]
    if arch.rstrip("af") not in known:
        raise AutoschedError(
            f"{toolchain()} cannot build for {arch}; it serves {known[0]} to {known[-1]}"
        )


def compile_cubin(source: str, arch: str) -> Cubin:
    nvrtc = _nvrtc()
    status, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    if status:
        raise BuildError(f"NVRTC failed: {status.name}")
    try:
        options = [f"--gpu-architecture={arch}".encode(), b"--ptxas-options=-v"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(
            errors="replace"
        )
        if status:
            errors = [line for line in log.splitlines() if "error" in line] or [status.name]
            raise BuildError(f"NVRTC failed: {errors[0][:400]}")
        image = _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    patterns = r"(\d+) registers", r"(\d+) bytes smem", r"(\d+) bytes stack frame"
    return Cubin(image, *(max(map(int, re.findall(p, log)), default=0) for p in patterns))


def _read(program: Any, size_of: Any, fill: Any) -> bytes:
    buffer = bytearray(size_of(program)[1])
    fill(program, buffer)
    return bytes(buffer)
