"""Keeps built kernels in a folder, each named by the digest of its text."""

import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from autosched.backends.cuda.nvrtc import compile_cubin
from autosched.backends.cuda.source import CudaKernel
from autosched.errors import BuildError
from autosched.measure.builder import Binary
from autosched.spaces.program import Program

_LONGEST_BUILD_S = 120


def kernels_of(program: Program) -> list[CudaKernel]:
    return [stage.code for stage in program.stages if isinstance(stage.code, CudaKernel)]


class Cubins:
    """Reads cubins that were built elsewhere."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, kernel: CudaKernel) -> Path:
        return self.folder / f"{kernel.digest}.cubin"

    def request(self, programs: Iterable[Program]) -> None:
        """Hints that these are needed soon."""

    def failure(self, program: Program) -> str | None:
        """Waits until the program's cubins are there, or says why they will not be."""
        is_built = all(self.path(kernel).exists() for kernel in kernels_of(program))
        return None if is_built else "it was not built"

    def build(self, program: Program) -> Binary:
        if cause := self.failure(program):
            raise BuildError(cause)
        return Binary(program, tuple(self.path(k).read_bytes() for k in kernels_of(program)))

    def adopt(self, images: Mapping[str, bytes]) -> None:
        """Takes cubins that were built elsewhere, by the digest of their text."""
        for digest, image in images.items():
            (self.folder / f"{digest}.cubin").write_bytes(image)

    def close(self) -> None:
        pass


class CubinBuilder(Cubins):
    """Builds in threads, so the next candidates are built while the GPU times this one."""

    def __init__(self, folder: Path, arch: str, threads: int) -> None:
        super().__init__(folder)
        self._arch = arch
        self._pool = ThreadPoolExecutor(threads)
        self._builds: dict[Path, Future[None]] = {}
        self._lock = threading.Lock()  # Several GPUs ask at once.

    def request(self, programs: Iterable[Program]) -> None:
        for program in programs:
            for kernel in kernels_of(program):
                path = self.path(kernel)
                with self._lock:
                    if path not in self._builds:
                        self._builds[path] = self._pool.submit(self._build, kernel, path)

    def failure(self, program: Program) -> str | None:
        self.request([program])
        for kernel in kernels_of(program):
            try:
                error = self._builds[self.path(kernel)].exception(_LONGEST_BUILD_S)
            except TimeoutError:
                return f"NVRTC did not finish within {_LONGEST_BUILD_S} s"
            if isinstance(error, OSError):  # A full disk says nothing about the schedule.
                raise error
            if error:
                return str(error)
        return None

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _build(self, kernel: CudaKernel, path: Path) -> None:
        if not path.exists():  # Another machine may have built it.
            path.write_bytes(compile_cubin(kernel.source(), self._arch).image)


@contextmanager
def open_cubin_builder(arch: str, threads: int) -> Iterator[CubinBuilder]:
    """Opens a builder whose cubins last until it is closed."""
    with (
        tempfile.TemporaryDirectory(prefix="autosched-") as folder,
        closing(CubinBuilder(Path(folder), arch, threads)) as builder,
    ):
        yield builder
