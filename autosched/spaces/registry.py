"""Which templates serve a workload. A new template is registered here."""

from collections.abc import Iterable

from autosched.devices.cpu import Machine
from autosched.errors import InputError
from autosched.spaces.cpu.conv2d import DirectConv2d
from autosched.spaces.cpu.matmul import TiledMatmul
from autosched.spaces.cpu.streams import StreamedConcat, StreamedElementwise, StreamedReduction
from autosched.spaces.cpu.window import SlidingWindow
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space
from autosched.workloads.base import Workload

# The first template that serves a workload gives its default schedule.
TEMPLATES: list[type[Space]] = [
    DirectConv2d,
    TiledMatmul,
    SlidingWindow,
    StreamedElementwise,
    StreamedReduction,
    StreamedConcat,
]


def spaces_for(workload: Workload, machine: Machine) -> list[Space]:
    spaces = [space(workload, machine) for space in TEMPLATES if space.serves(workload, machine)]
    if not spaces:
        raise InputError(
            f"no template builds {workload.op} {workload.name} for {machine.device.arch}; "
            f"blocked layouts need channels in multiples of {machine.device.lanes}"
        )
    return spaces


def is_served(workload: Workload, machine: Machine) -> bool:
    return any(space.serves(workload, machine) for space in TEMPLATES)


def space_of(schedule: Schedule, spaces: Iterable[Space]) -> Space | None:
    return next((space for space in spaces if space.template == schedule.template), None)


def current_versions() -> dict[str, int]:
    return {space.template: space.version for space in TEMPLATES}
