"""Checks what a user asks of `tune`, and works out the machine and the kernels that it means."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from autosched.backends.registry import spaces_for
from autosched.cluster.client import ClusterClient
from autosched.cluster.link import Address
from autosched.commands.inputs import (
    Input,
    Shapes,
    Submitted,
    TvmProgram,
    is_model,
    read_input,
    refuse_impossible,
)
from autosched.devices.machine import Machine
from autosched.devices.target import Target
from autosched.errors import InputError
from autosched.lookup.machines import MachineFlags, resolve_target
from autosched.search.settings import Settings
from autosched.workloads.base import Workload
from autosched.workloads.kernel_list import ListedKernel

CACHE_MODES = ("auto", "warm", "cold")
_COLD_CACHES = 4  # Cold weights take turns in so many times the last cache.
_MOST_COLD_BYTES = 256 * 2**20


@dataclass(frozen=True, kw_only=True)
class TuneRequest:
    source: Path | TvmProgram | Submitted
    shapes: Shapes
    db: Path
    settings: Settings
    flags: MachineFlags
    prior: str
    transfer_from: str
    cache: str
    cluster: Address | None

    def __post_init__(self) -> None:
        if self.cache not in CACHE_MODES:
            raise InputError(f"unknown cache mode {self.cache!r}; choose {', '.join(CACHE_MODES)}")
        if isinstance(self.source, TvmProgram) and (self.shapes or self.settings.nnfusion):
            raise InputError("`shapes` and `nnfusion` are for a file; leave them out")
        if self.flags.device and not self.cluster:
            raise InputError(
                "--device chooses among a cluster's devices; add --cluster, or use --target"
            )


@dataclass(frozen=True)
class TunePlan:
    target: Target
    input: Input
    cold_bytes: int  # So many bytes of other weights pass between two runs of a kernel.
    cluster: ClusterClient | None

    @property
    def listed(self) -> list[ListedKernel]:
        return self.input.listed


@contextmanager
def open_plan(request: TuneRequest, say: Callable[[str], None]) -> Iterator[TunePlan]:
    """Opens any cluster and reads the input. It refuses bad input before anything is written."""
    with ExitStack() as opened:
        cluster = (
            opened.enter_context(closing(ClusterClient(request.cluster)))
            if request.cluster
            else None
        )
        target = resolve_target(request.flags, request.db, say, cluster=cluster)
        source, nnfusion = request.source, request.settings.nnfusion
        if isinstance(source, Path):
            given = read_input(source, request.shapes, target.machine, nnfusion=nnfusion)
        else:
            given = source.read(target.machine)
        refuse_impossible(given.listed, target.most_tensor_bytes)
        yield TunePlan(target, given, _cold_bytes(request, target, given.listed), cluster)


def _cold_bytes(request: TuneRequest, target: Target, listed: list[ListedKernel]) -> int:
    most = min(_MOST_COLD_BYTES, _COLD_CACHES * target.machine.device.last_cache_bytes)
    if request.cache == "auto" and isinstance(request.source, Path) and is_model(request.source):
        sizes = ((k.layers or k.count) * _packed_bytes(k.workload, target.machine) for k in listed)
        return min(most, sum(sizes))
    return most if request.cache == "cold" else 0


def _packed_bytes(workload: Workload, machine: Machine) -> int:
    """Returns the size of its weights in memory. Some instructions take two bytes for each byte."""
    if workload.is_float32:
        return workload.constant_bytes
    space = spaces_for(workload, machine)[0]
    _, weight_bytes = space.executed_work(space.default)
    return int(weight_bytes)
