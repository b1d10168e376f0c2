"""What a user asks of `tune`, and the machine and the kernels that this comes to."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from autosched.backends.target import Target, local_target
from autosched.cluster.client import ClusterClient
from autosched.cluster.link import Address
from autosched.commands.inputs import Input, Shapes, is_model, read_input, refuse_impossible
from autosched.devices.precision import Precision
from autosched.errors import InputError
from autosched.search.settings import Settings
from autosched.workloads.kernel_list import ListedKernel

CACHE_MODES = ("auto", "warm", "cold")
_MOST_COLD_BYTES = 256 * 2**20


@dataclass(frozen=True, kw_only=True)
class TuneRequest:
    source: Path
    shapes: Shapes
    db: Path
    settings: Settings
    target: str
    threads: int | None
    prior: str
    transfer_from: str
    winograd: bool
    tf32: bool
    cache: str
    cluster: Address | None
    device: str | None

    def __post_init__(self) -> None:
        if self.cache not in CACHE_MODES:
            raise InputError(f"unknown cache mode {self.cache!r}; choose {', '.join(CACHE_MODES)}")
        if self.device and not self.cluster:
            raise InputError(
                "--device chooses among a cluster's devices; add --cluster, or use --target"
            )


@dataclass(frozen=True)
class TunePlan:
    place: Target
    input: Input
    cold_bytes: int  # Of the other weights that pass between two runs of a kernel.
    cluster: ClusterClient | None

    @property
    def listed(self) -> list[ListedKernel]:
        return self.input.listed


@contextmanager
def open_plan(request: TuneRequest, say: Callable[[str], None]) -> Iterator[TunePlan]:
    """Refuses bad input before anything is written."""
    with ExitStack() as opened:
        cluster = (
            opened.enter_context(closing(ClusterClient(request.cluster)))
            if request.cluster
            else None
        )
        if cluster:
            place = cluster.choose(request.target, request.device, request.threads, say)
        else:
            place = local_target(request.target, request.threads)
        place = replace(
            place,
            machine=place.machine.allowing(Precision(winograd=request.winograd, tf32=request.tf32)),
        )
        given = read_input(
            request.source, request.shapes, place.machine, nnfusion=request.settings.nnfusion
        )
        refuse_impossible(given.listed, place.most_tensor_bytes)
        yield TunePlan(place, given, _cold_bytes(request, place, given.listed), cluster)


def _cold_bytes(request: TuneRequest, place: Target, listed: list[ListedKernel]) -> int:
    device = place.machine.device
    last_cache_bytes = device.l2_bytes if place.machine.on_gpu else device.l3_bytes
    most = min(_MOST_COLD_BYTES, 4 * last_cache_bytes)
    if request.cache == "auto" and is_model(request.source):
        return min(most, sum(kernel.count * kernel.workload.constant_bytes for kernel in listed))
    return most if request.cache == "cold" else 0
