"""Links a built model into a shared library."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import tvm

from autosched.backends.cuda.machine_code import with_machine_code
from autosched.devices.gpu import Gpu
from autosched.devices.machine import Device
from autosched.errors import AutoschedError
from autosched.system.output import printable
from autosched.system.storage import blaming_full_disks

_CODE_BYTES = 2**20  # Room for the kernels, beside the weights.
_IMPORTS_ASSEMBLY = """\
.section .rodata
.globl __tvm_ffi__library_bin
.balign 64
__tvm_ffi__library_bin:
.incbin "{path}"
.section .note.GNU-stack, "", %progbits
"""


def _pack_imports(gpu: Gpu, module: Any, _system: bool, _prefix: str, folder: str) -> str:
    """Writes the source that embeds a GPU model's weights and kernels, and returns its path."""
    imports, source = Path(folder, "imports.bin"), Path(folder, "imports.s")
    imports.write_bytes(with_machine_code(module, gpu.arch))
    escaped = "".join(f"\\{byte:03o}" for byte in os.fsencode(imports))
    source.write_text(_IMPORTS_ASSEMBLY.format(path=escaped))
    return str(source)


def link(executable: Any, path: Path, linker: str, device: Device) -> None:
    """Writes the library to `path`, which lies in a staging folder beside the user's file."""
    pack = partial(_pack_imports, device) if isinstance(device, Gpu) else None
    target = path.resolve().parent.parent
    with blaming_full_disks(path), _workspace() as folder:
        _expect_room(executable)
        try:
            executable.export_library(
                str(path.resolve()), cc=linker, fpack_imports=pack, workspace_dir=folder
            )
        except (RuntimeError, OSError) as error:
            cause = " ".join(str(error).split())
            # The linker deletes its output, so the disk may no longer look full.
            if any(os.strerror(code) in cause for code in (errno.ENOSPC, errno.EDQUOT)):
                raise AutoschedError(
                    f"no space is left for the library: the disk of {target} is too full; "
                    "free some disk space, or name another place with -o"
                ) from error
            raise AutoschedError(f"the linker {linker} failed: {cause[:400]}") from error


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
    """LLVM ends the whole process if the disk fills while it writes an object file."""
    (weights,) = tvm.get_global_func("runtime.ModulePackImportsToTensor")(executable.mod).shape
    needed, folder = weights + _CODE_BYTES, tempfile.gettempdir()
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free < needed:
        raise AutoschedError(
            f"the temporary folder {folder} is too full for the library's {needed / 2**20:.0f} "
            "MiB; free some space there, or set TMPDIR to another folder"
        )
