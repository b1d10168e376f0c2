"""Compiles CUDA text to a cubin, which needs neither a GPU nor a driver."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from autosched.errors import AutoschedError, BuildError

_FIRST_WITH_A_CACHE = 12, 9
_ONLY_IN_CUDA_12 = {f"sm_{number}" for number in (50, 52, 53, 60, 61, 62, 70, 72)}
_OLDER_NVRTC = (
    ". In an environment without the `gpu` extra, run pip install 'autosched[cuda]' to build for "
    "this card, or 'autosched[gpu-cu12]' to tune on it too"
)


@dataclass(frozen=True)
class Cubin:
    """Holds machine code, and the most that any kernel in it takes of each resource."""

    image: bytes
    registers: int
    shared_bytes: int
    spilled_bytes: int  # The size of each thread's stack frame.


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise AutoschedError(
            "building CUDA kernels needs NVRTC; run pip install 'autosched[cuda]', "
            f"or 'autosched[gpu]' beside a current PyTorch ({str(error)[:120]})"
        ) from error
    return nvrtc


def release() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


def toolchain() -> str:
    return "NVRTC {}.{}".format(*release())


def expect_buildable(arch: str) -> None:
    known = [f"sm_{number}" for number in _nvrtc().nvrtcGetSupportedArchs()[1]]
    if arch.rstrip("af") not in known:
        fix = _OLDER_NVRTC if arch in _ONLY_IN_CUDA_12 else ""
        raise AutoschedError(
            f"{toolchain()} cannot build for {arch}; it serves {known[0]} to {known[-1]}{fix}"
        )


def compile_cubin(source: str, arch: str) -> Cubin:
    nvrtc = _nvrtc()
    status, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    if status:
        raise BuildError(f"NVRTC failed: {status.name}")
    try:
        options = [f"--gpu-architecture={arch}".encode(), b"--ptxas-options=-v"]
        if release() >= _FIRST_WITH_A_CACHE:
            options.append(b"--no-cache")  # A hit in the cache reports no registers.
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        raw_log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        log = raw_log.decode(errors="replace")
        if status:
            errors = [line for line in log.splitlines() if "error" in line] or [status.name]
            raise BuildError(f"NVRTC failed: {errors[0][:400]}")
        image = _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    if "__global__" in source and not re.search(r"\d+ registers", log):
        raise BuildError(f"{toolchain()} did not report the registers that the kernel takes")
    return Cubin(
        image,
        registers=_most_reported(log, "registers"),
        shared_bytes=_most_reported(log, "bytes smem"),
        spilled_bytes=_most_reported(log, "bytes stack frame"),
    )


def _most_reported(log: str, unit: str) -> int:
    return max(map(int, re.findall(rf"(\d+) {unit}", log)), default=0)


def _read(program: Any, size_of: Any, fill: Any) -> bytes:
    buffer = bytearray(size_of(program)[1])
    fill(program, buffer)
    return bytes(buffer)
