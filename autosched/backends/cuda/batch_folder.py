"""Writes built candidates, with their timer, to a folder for a GPU machine that has no TVM."""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from autosched.backends.cuda import batch_timer, nvrtc
from autosched.backends.cuda.batch_timer import CUBINS, MANIFEST, TIMER
from autosched.backends.cuda.cubins import CubinBuilder
from autosched.backends.cuda.extras import timer_packages
from autosched.backends.cuda.template_list import TEMPLATES
from autosched.devices.host import usable_cores
from autosched.devices.machine import Machine
from autosched.errors import AutoschedError, InputError
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import spaces_among
from autosched.system.output import write_whole
from autosched.system.storage import blaming_full_disks, cannot_write
from autosched.workloads.base import Workload

_PACKAGE = Path(__file__).parents[2]


class BatchFolder:
    """Collects a batch's kernels in a folder.

    Making one writes nothing. It raises if there is no NVRTC, or if the folder is taken.
    """

    def __init__(self, folder: Path, machine: Machine) -> None:
        nvrtc.expect_buildable(machine.device.arch)
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} is not an empty folder; name a new one with -o")
        self._folder = folder
        self._machine = machine
        self._cubins = CubinBuilder(folder / CUBINS, machine.device.arch, usable_cores())
        self._kernels: list[dict[str, Any]] = []

    @property
    def command(self) -> str:
        """Returns the command that times the batch on the other machine."""
        packages = shlex.join(timer_packages(self._machine.device.capability))
        return f"pip install {packages} && python {shlex.quote(str(self._folder / TIMER))}"

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Makes the folder, and completes it once every kernel has been added."""
        try:
            self._cubins.folder.mkdir(parents=True)
        except OSError as error:
            raise InputError(cannot_write(self._folder, error)) from None
        with blaming_full_disks(self._folder / MANIFEST), closing(self._cubins):
            yield
            self._write_timer()
        manifest = {
            "device": self._machine.device.description,
            "toolchain": nvrtc.toolchain(),
            "nvrtc_major": nvrtc.release()[0],
            "kernels": self._kernels,
        }
        write_whole(self._folder / MANIFEST, json.dumps(manifest))

    def add(
        self,
        workload: Workload,
        count: int,
        candidates: Sequence[Schedule],
        incumbents: Sequence[Schedule],
    ) -> int:
        """Builds a kernel's candidates, and returns how many of them built.

        The incumbents, of which the default is the first, enter the finals without a trial.
        """
        spaces = {s.template: s for s in spaces_among(TEMPLATES, workload, self._machine)}
        programs = {s: spaces[s.template].program(s) for s in [*incumbents, *candidates]}
        self._cubins.request(programs.values())
        failures = {schedule: self._cubins.failure(p) for schedule, p in programs.items()}
        default = incumbents[0]
        if cause := failures[default]:
            raise AutoschedError(f"cannot build the default schedule of {workload.name}: {cause}")
        built = [schedule for schedule in candidates if not failures[schedule]]
        self._kernels.append(
            {
                "workload": workload.line,
                "count": count,
                "schedules": [schedule.as_dict() for schedule in built],
                "incumbents": [schedule.as_dict() for schedule in incumbents],
            }
        )
        return len(built)

    def _write_timer(self) -> None:
        with ZipFile(self._folder / TIMER, "w", ZIP_DEFLATED) as archive:
            for source in sorted(_PACKAGE.rglob("*.py")):
                archive.write(source, source.relative_to(_PACKAGE.parent))
            archive.writestr("__main__.py", f"from {batch_timer.__name__} import main\n\nmain()\n")
