"""Builds a GPU's candidates on whichever of a cluster's workers have NVRTC."""

from contextlib import suppress

from autosched.backends.cuda import nvrtc
from autosched.backends.cuda.cubins import kernels_of
from autosched.errors import AutoschedError
from autosched.spaces.program import Program


class NvrtcRemoteBuilder:
    def is_available(self) -> bool:
        with suppress(AutoschedError):
            return bool(nvrtc.toolchain())
        return False

    def sources(self, program: Program) -> dict[str, str]:
        return {kernel.digest: kernel.source() for kernel in kernels_of(program)}

    def build(self, source: str, arch: str) -> bytes:
        return nvrtc.compile_cubin(source, arch).image
