"""Detects this machine's CPU, and how much of it this process may use."""

import logging
import os
import platform
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from autosched.devices.cpu import FEATURES, Cpu
from autosched.devices.machine import Machine
from autosched.errors import AutoschedError, InputError

_AVX2 = {"avx2", "fma", "bmi1", "bmi2", "f16c", "movbe"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
# Linux's flags for each instruction set, the widest first.
NEEDED_FLAGS = {"avx512": _AVX512, "avx2": _AVX2, "sse2": {"sse2"}, "neon": {"asimd"}}
_ASSUMED_CACHES = {1: 32 * 2**10, 2: 512 * 2**10, 3: 8 * 2**20}
_ROOT = Path("/")

_log = logging.getLogger(__name__)


def local_machine(threads: int | None) -> Machine:
    """Returns this CPU with `threads` threads, or with one for each core that may be used."""
    device = detect_cpu()
    allowed = len(os.sched_getaffinity(0))
    if threads is not None and not 1 <= threads <= allowed:
        raise InputError(
            f"cannot use {threads} threads: this process may run on {allowed} CPUs; "
            f"choose from 1 to {allowed}"
        )
    return Machine(device, threads or usable_cores())


@cache
def detect_cpu(root: Path = _ROOT) -> Cpu:
    info = _processor(root)
    flags = _flags(info)
    arch = next((arch for arch, needed in NEEDED_FLAGS.items() if needed <= flags), None)
    if arch is None:
        raise AutoschedError(f"no kernels for this {platform.machine()} CPU: use x86-64 or Arm64")
    # Arm's kernel gives numbers in place of a product name.
    name = info.get("model name") or f"Arm {info.get('CPU implementer')}:{info.get('CPU part')}"
    l1, l2, l3 = _cache_sizes(root)
    return Cpu(name, arch, l1, l2, l3, frozenset(flags & FEATURES.keys()))


def lacking_instructions(arch: str, features: Iterable[str]) -> list[str]:
    """Returns the flags that this CPU lacks, of an instruction set and its optional features."""
    return sorted(NEEDED_FLAGS[arch].union(features) - _flags(_processor(_ROOT)))


def _processor(root: Path) -> dict[str, str]:
    if sys.platform != "linux":
        raise AutoschedError(f"autosched runs on Linux, and this is {sys.platform}")
    first_processor = _read(root / "proc/cpuinfo").split("\n\n")[0]
    pairs = (line.partition(":") for line in first_processor.splitlines())
    return {key.strip(): " ".join(value.split()) for key, _, value in pairs}


def _flags(processor: dict[str, str]) -> set[str]:
    return set(processor.get("flags", processor.get("Features", "")).split())


def _cache_sizes(root: Path) -> list[int]:
    found = {}
    for index in (root / "sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = _read(index / "size")
        if size[:-1].isdigit() and _read(index / "type") != "Instruction":
            level = int(_read(index / "level"))
            unit = 2**20 if size[-1] == "M" else 2**10
            found[level] = int(size[:-1]) * unit
    if not found.keys() >= {1, 2}:
        _log.warning("the system does not report its cache sizes; assuming common ones")
        found = _ASSUMED_CACHES | found
    return [found[1], found[2], found.get(3, found[2])]


def core_leaders(root: Path = _ROOT) -> list[int]:
    """Returns one allowed CPU for each physical core: sibling threads share their FMA units."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(cpu), cpu)
    return list(cores.values())


def usable_cores(root: Path = _ROOT) -> int:
    return _within_quota(len(core_leaders(root)), root)


def _within_quota(cores: int, root: Path) -> int:
    for group in _control_groups(root, "cpu"):
        quota = _read(group / "cpu.max").split() or [
            _read(group / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        if quota[0].isdigit():
            cores = min(cores, max(1, int(quota[0]) // int(quota[1])))
    return cores


class Cores(NamedTuple):
    cpus: tuple[int, ...]  # One of each physical core, and then their siblings.
    physical: int
    usable: int  # The CPUs that can be busy at once, within any quota.


def allowed_cores() -> Cores:
    """Returns what the calling thread may run on."""
    leaders = core_leaders()
    cpus = (*leaders, *sorted(os.sched_getaffinity(0).difference(leaders)))
    return Cores(cpus, len(leaders), _within_quota(len(cpus), _ROOT))


def usable_memory_bytes(root: Path = _ROOT) -> int:
    limits = [
        _read(group / name)
        for group in _control_groups(root, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min([psutil.virtual_memory().available, *(int(n) for n in limits if n.isdigit())])


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the cgroup folders, of either version, whose limits bind this process."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
