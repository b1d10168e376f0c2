"""Which templates serve a workload. A new template is registered here."""

from collections.abc import Iterable

from autosched.backends.cpu.templates.direct.space import DirectConv2d
from autosched.backends.cpu.templates.matmul.space import TiledMatmul
from autosched.backends.cpu.templates.pointwise.space import PointwiseConv2d
from autosched.backends.cpu.templates.streams.space import (
    StreamedConcat,
    StreamedElementwise,
    StreamedReduction,
)
from autosched.backends.cpu.templates.window.space import SlidingWindow
from autosched.backends.cpu.templates.winograd.space import WinogradConv2d
from autosched.backends.cuda.nnfusion import Portable
from autosched.backends.cuda.templates.streams.space import PerElement, TeamReduction
from autosched.backends.cuda.templates.tensor_core.space import TensorCores
from autosched.backends.cuda.templates.tiled.space import (
    Tiled,
    TiledBatchMatmul,
    TiledConv2d,
    TiledDense,
    TiledDepthwise,
)
from autosched.backends.cuda.templates.winograd import WinogradF2, WinogradF4
from autosched.devices.machine import Machine
from autosched.devices.precision import LOOSEST, Precision
from autosched.errors import InputError
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space
from autosched.workloads.base import Workload
from autosched.workloads.uses import nnfusion_can_name

# The first template that serves a workload gives its default schedule.
TEMPLATES: list[type[Space]] = [
    DirectConv2d,
    WinogradConv2d,
    PointwiseConv2d,
    TiledMatmul,
    SlidingWindow,
    StreamedElementwise,
    StreamedReduction,
    StreamedConcat,
    TiledConv2d,
    TiledDepthwise,
    TiledDense,
    TiledBatchMatmul,
    WinogradF2,
    WinogradF4,
    TensorCores,
    PerElement,
    TeamReduction,
]


def spaces_for(workload: Workload, machine: Machine) -> list[Space]:
    spaces = [space(workload, machine) for space in _serving(workload, machine)]
    if not spaces:
        need = (
            "a CPU"
            if machine.on_gpu
            else f"channels in multiples of {machine.device.channel_block}"
        )
        raise InputError(
            f"no template builds {workload.op} {workload.name} for {machine.device.arch}; "
            f"blocked layouts need {need}"
        )
    return spaces


def portable_spaces_for(workload: Workload, machine: Machine) -> list[Space]:
    """Returns the spaces whose every schedule NNFusion can take."""
    whole = spaces_for(workload, machine)[0]
    return [Portable(whole)] if isinstance(whole, Tiled) and nnfusion_can_name(workload) else []


def is_served(workload: Workload, machine: Machine) -> bool:
    return bool(_serving(workload, machine))


def _serving(workload: Workload, machine: Machine) -> list[type[Space]]:
    kind, allows = machine.device.kind, machine.precision.allows
    return [
        t
        for t in TEMPLATES
        if t.kind == kind and allows(t.algorithm) and t.serves(workload, machine)
    ]


def space_of(schedule: Schedule, spaces: Iterable[Space]) -> Space | None:
    return next((space for space in spaces if space.template == schedule.template), None)


def current_versions(precision: Precision = LOOSEST) -> dict[str, int]:
    return {t.template: t.version for t in TEMPLATES if precision.allows(t.algorithm)}
