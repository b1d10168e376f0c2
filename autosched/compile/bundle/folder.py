"""Gathers a bundle's files, which replace the earlier ones only once all of them are written."""

import mmap
import os
import platform
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import distribution
from pathlib import Path

from autosched.backends.models import ModelBuilder
from autosched.compile.bundle.model_header import model_header
from autosched.errors import AutoschedError, InputError
from autosched.serving.elf import Elf
from autosched.serving.library import DEVICE_KINDS, HOST
from autosched.serving.numpy_functions import NUMPY_FUNCTIONS
from autosched.serving.record import Record
from autosched.serving.tvm_runtime import EXTRA_RUNTIME, RUNTIME, package_folder
from autosched.system.output import staged_file
from autosched.system.storage import cannot_write

LIBRARY = "model.so"
_HEADER = "autosched.h"
_MODEL_HEADER = "autosched_model.h"
_SOURCES = Path(__file__).parent


def build_command() -> str:
    """Returns the line that builds the example, from the head of its own source."""
    (command,) = re.findall(r"^ \* +(cc .*)", (_SOURCES / "example.c").read_text(), re.MULTILINE)
    return command


def refuse_impossible(folder: Path, builder: ModelBuilder) -> None:
    """Raises if this bundle cannot be written. It is for before any work is done."""
    device = builder.machine.device
    if DEVICE_KINDS[device.kind] is not HOST:
        raise InputError(
            f"--bundle is for a CPU, and this model is for a {device.noun}; leave it out, and "
            "call the library with autosched.load_model"
        )
    triple = builder.host.tvm_target["mtriple"]
    if not triple.startswith(platform.machine()):
        raise InputError(
            f"--bundle copies this machine's TVM libraries, which do not run on {triple}; "
            "make the bundle on a machine of that architecture"
        )
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(f"the bundle {folder} is a file; name a folder")
    if not (folder / _HEADER).exists():
        # A library of this name may be from `compile -o`, which would replace it too.
        for name in (_MODEL_HEADER, *_copied_files([RUNTIME, EXTRA_RUNTIME])):
            if os.path.lexists(folder / name):
                raise InputError(
                    f"{folder / name} is no part of an earlier bundle, and would be replaced; "
                    "move it, or name another folder for --bundle"
                )


@contextmanager
def staged_bundle(folder: Path, library: Path, output: Path, record: Record) -> Iterator[None]:
    """Writes the files aside, and puts them in place if the block ends well.

    `library` is the linked file, which is about to become `output`.
    """
    _refuse_python_operators(record)
    runtimes = [RUNTIME, EXTRA_RUNTIME] if _sorts(library) else [RUNTIME]
    copies = _copied_files(runtimes)
    if output.resolve() != (folder / LIBRARY).resolve():
        copies[LIBRARY] = library
    with library.open("rb") as file:
        header = model_header(record, runtimes, Elf(file).loaded)
    with ExitStack() as staging:
        try:
            staging.enter_context(staged_file(folder / _MODEL_HEADER)).write_text(header)
            for name, source in copies.items():
                shutil.copyfile(source, staging.enter_context(staged_file(folder / name)))
        except OSError as error:
            raise AutoschedError(cannot_write(folder, error)) from None
        yield


def _refuse_python_operators(record: Record) -> None:
    if needed := [NUMPY_FUNCTIONS[name][1] for name in record.functions if name in NUMPY_FUNCTIONS]:
        raise InputError(
            f"a bundle cannot hold this model: TVM runs {' and '.join(needed)} in Python; "
            "split the model there, or leave out --bundle and use autosched.load_model"
        )


def _sorts(library: Path) -> bool:
    """Tells whether a kernel calls TVM's sorting, which it looks up by name when it first runs."""
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as contents:
        return contents.find(b"tvm.contrib.sort.") >= 0


def _copied_files(runtimes: list[str]) -> dict[str, Path]:
    """Returns the source of each file that is the same for every model."""
    tvm, ffi = package_folder("tvm"), package_folder("tvm_ffi")
    headers = ("include/tvm/ffi/c_api.h", "include/dlpack/dlpack.h")
    return {
        **{path.name: path for path in sorted(_SOURCES.glob("*.[ch]"))},
        **{name: tvm / "lib" / name for name in runtimes},
        **{name: ffi / name for name in headers},
        "libtvm_ffi.so": ffi / "lib" / "libtvm_ffi.so",
        "licenses/tvm/LICENSE": tvm / "LICENSE",
        "licenses/tvm/NOTICE": tvm / "NOTICE",
        "licenses/tvm/LICENSE.builtin_fp16.txt": tvm / "licenses" / "LICENSE.builtin_fp16.txt",
        **{f"licenses/tvm-ffi/{path.name}": path for path in _licenses_of("apache-tvm-ffi")},
        "licenses/tvm-ffi/LICENSE.libbacktrace": ffi / "3rdparty" / "libbacktrace" / "LICENSE",
    }


def _licenses_of(package: str) -> list[Path]:
    files = distribution(package).files or []
    return [Path(str(file.locate())) for file in files if file.parent.name == "licenses"]
