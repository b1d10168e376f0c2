"""Loads a library that this machine can run, once however many models use it."""

import ctypes
import itertools
import mmap
import os
import stat
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autosched.devices.host import lacking_instructions
from autosched.errors import AutoschedError, InputError
from autosched.serving.record import WEIGHTS_SYMBOL, Record, read_record
from autosched.serving.tvm_runtime import EXTRA_RUNTIME, RUNTIME, load_runtime, runtime_function
from autosched.system.versions import installed_tvm


@dataclass(frozen=True)
class DeviceKind:
    code: int  # DLPack's number for it.
    runtime: str | None = None  # The library of TVM's that drives it, if it is not the host.
    needs: str = ""


HOST = DeviceKind(1)
DEVICE_KINDS = {
    "cpu": HOST,
    "cuda": DeviceKind(
        2,
        "libtvm_runtime_cuda.so",
        "an NVIDIA GPU, a driver from 580 on, and libcudart.so.13 on LD_LIBRARY_PATH",
    ),
}
_EXISTS = 0  # The attribute of a device that says so.


@dataclass(frozen=True)
class Library:
    record: Record
    device: DeviceKind
    executable: Any  # It holds the weights, which virtual machines on the host share.


_loaded = weakref.WeakValueDictionary[tuple[int, int], Library]()
_loading = threading.Lock()
_loads = itertools.count()


def load_library(path: Path) -> Library:
    """Checks and loads through one descriptor, so a compile that ends meanwhile cannot mix in."""
    try:
        # Opening a pipe would wait for a writer.
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path} is not a file; name the .so that `autosched compile` wrote")
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read the library {path}: {error.strerror}") from None
    with file, _loading:
        record = read_record(file, path)
        _expect_same_tvm(record, path)
        _expect_instructions(record, path)
        status = os.fstat(file.fileno())
        identity = status.st_dev, status.st_ino
        library = _loaded.get(identity)
        if library is None:
            device = _opened_device(record, path)
            library = _loaded[identity] = Library(record, device, _executable(file.fileno(), path))
        elif library.record != record:
            raise InputError(
                f"{path} was overwritten in place while this process had it loaded; restart the "
                "process, and replace a library that is in use with mv, not with cp"
            )
        return library


def _expect_same_tvm(record: Record, path: Path) -> None:
    series = record.tvm.split(".")[:2]
    if installed_tvm().split(".")[:2] != series:
        raise InputError(
            f"{path} was built with TVM {record.tvm}, and {installed_tvm()} is installed; compile "
            f"the model again, or run pip install 'apache-tvm=={'.'.join(series)}.*'"
        )


def _expect_instructions(record: Record, path: Path) -> None:
    if lacking := lacking_instructions(record.instruction_set, record.features):
        raise InputError(
            f"{path} was built for {record.device_name} ({record.instruction_set}), and this CPU "
            f"lacks {', '.join(lacking)}; compile the model on this machine, or name this CPU "
            "with `autosched compile --device`"
        )


def _opened_device(record: Record, path: Path) -> DeviceKind:
    device = DEVICE_KINDS[record.device]
    load_runtime(RUNTIME)
    load_runtime(EXTRA_RUNTIME)
    if device.runtime:
        needs = f"{path} was built for {record.device_name}, and needs {device.needs}"
        attribute = runtime_function("runtime.GetDeviceAttr")
        try:
            load_runtime(device.runtime)
        except AutoschedError as error:
            raise AutoschedError(f"{needs} ({error})") from None
        if not attribute(device.code, 0, _EXISTS):
            raise AutoschedError(f"{needs}; TVM finds no such device")
    return device


def _executable(descriptor: int, path: Path) -> Any:
    # Given a name that it has seen, the loader returns that library and never opens the file.
    # So each load spells its path in a new way.
    detour = f"{next(_loads):b}".replace("0", "//").replace("1", "/.")
    name = f"/proc/self/fd{detour}/{descriptor}"
    try:
        executable = runtime_function("ffi.Module.load_from_file.so")(name, "so")
    except RuntimeError as error:
        cause = " ".join(str(error).replace(name, "").split())
        raise AutoschedError(f"TVM cannot load {path}: {cause}") from None
    _release_packed_weights(name)
    return executable


def _release_packed_weights(name: str) -> None:
    """Unmaps the file's pages of weights. TVM has copied them, and they would count twice."""
    library, libc = ctypes.CDLL(name), ctypes.CDLL(None)
    size = ctypes.c_uint64.in_dll(library, WEIGHTS_SYMBOL)  # The weights follow their size.
    before_page = -ctypes.addressof(size) % mmap.PAGESIZE
    pages = max(0, size.value - before_page) // mmap.PAGESIZE
    start = ctypes.c_void_p(ctypes.addressof(size) + before_page)
    libc.madvise(start, ctypes.c_size_t(pages * mmap.PAGESIZE), mmap.MADV_DONTNEED)
    libc.dlclose(ctypes.c_void_p(library._handle))
