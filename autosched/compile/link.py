"""Links a built model into a shared library."""

import errno
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tvm

from autosched.backends.models import ModelBuilder
from autosched.devices.cpu import Cpu
from autosched.errors import AutoschedError
from autosched.serving.record import Record, write_record
from autosched.system.output import printable
from autosched.system.storage import blaming_full_disks

_CODE_BYTES = 2**20  # Room for the kernels, beside the weights.


def link(executable: Any, path: Path, linker: str, builder: ModelBuilder, record: Record) -> Record:
    """Writes the library to `path`, which lies in a staging folder beside the user's file.

    Returns the record as the library holds it.
    """
    output_folder = path.resolve().parent.parent
    with blaming_full_disks(path), _workspace() as folder:
        _expect_room(executable)
        try:
            builder.export_library(executable, str(path.resolve()), linker=linker, workspace=folder)
        except (RuntimeError, OSError) as error:
            cause = " ".join(str(error).split())
            # The linker deletes its output, so the disk may no longer look full.
            if any(os.strerror(code) in cause for code in (errno.ENOSPC, errno.EDQUOT)):
                raise AutoschedError(
                    f"no space is left for the library: the disk of {output_folder} is too full; "
                    "free some disk space, or name another place with -o"
                ) from error
            raise AutoschedError(f"the linker {linker} failed: {cause[:400]}") from error
        return write_record(path, record)


@contextmanager
def _workspace() -> Iterator[str]:
    """Yields a temporary folder, under a name that TVM can take."""
    with tempfile.TemporaryDirectory() as folder:
        if printable(folder) == folder:
            yield folder
            return
        handle = os.open(folder, os.O_RDONLY)
        try:
            yield f"/proc/{os.getpid()}/fd/{handle}"
        finally:
            os.close(handle)


def _expect_room(executable: Any) -> None:
    """Raises if the temporary folder has no room for the library.

    LLVM ends the whole process if the disk fills while it writes an object file.
    """
    (weight_bytes,) = tvm.get_global_func("runtime.ModulePackImportsToTensor")(executable.mod).shape
    needed = weight_bytes + _CODE_BYTES
    folder = tempfile.gettempdir()
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free < needed:
        raise AutoschedError(
            f"the temporary folder {folder} is too full for the library's {needed / 2**20:.0f} "
            "MiB; free some space there, or set TMPDIR to another folder"
        )


def find_linker(host: Cpu) -> str:
    triple = host.tvm_target["mtriple"]
    if triple.startswith(platform.machine()):
        names = ["g++", "gcc", "clang++", "clang", "c++", "cc"]
        package = "g++"
    else:
        names = [f"{triple}-g++", f"{triple}-gcc"]
        package = f"g++-{triple.replace('_', '-')}"
    if chosen := os.environ.get("CXX"):
        names = [chosen]
    if linker := next(filter(None, map(shutil.which, names)), None):
        return linker
    raise AutoschedError(
        f"no linker found: writing a library needs {names[0]}; install it (the package {package} "
        "on Debian), or set CXX to a compiler that exists"
    )
