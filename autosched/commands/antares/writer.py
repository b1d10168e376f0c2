"""Writes each reply's kernels in a child process, since that may take TVM, LightGBM and NVRTC."""

import json
import sys
from contextlib import closing
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

from autosched.backends.registry import CUDA, spaces_for
from autosched.commands.antares.setup import Setup
from autosched.db.connection import Connection
from autosched.db.store import PREDICTED, Store
from autosched.devices.machine import Machine, device_of
from autosched.devices.precision import Precision
from autosched.errors import BuildError
from autosched.formats.exports.antares_reply import reply_source
from autosched.lookup.choose import default_choice
from autosched.measure.measurer import describe
from autosched.measure.process import WorkerLostError, WorkerProcess
from autosched.search.settings import Settings
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import space_of
from autosched.system.children import open_replies
from autosched.workloads.antares.translation import translate
from autosched.workloads.base import Workload
from autosched.workloads.expression.workload import Expression
from autosched.workloads.kernel_list import ListedKernel

_MODULE = "autosched.commands.antares.writer"
_LONGEST_S = 120
_KEPT_SOURCES = 4096
_SLOW_IMPORTS = "autosched.search.suggest", "autosched.sketches.generator"


class Writer:
    """Keeps the child. One thread must make all of its calls, since the child ends with that."""

    def __init__(self, setup: Setup) -> None:
        self._context = {
            "db": str(setup.db),
            "device": setup.machine.device.description,
            "tf32": setup.machine.precision.tf32,
            "predicts": setup.predicts,
        }
        self._child = WorkerProcess(_MODULE)
        self.source = lru_cache(_KEPT_SOURCES)(self._source)

    def close(self) -> None:
        self._child.close()

    def _source(self, expression: str, schedule: Schedule | None) -> str:
        """Returns the kernels of a measured schedule, or else of a predicted or the default one."""
        if not self._child.alive:
            self._child.close()
            self._child = WorkerProcess(_MODULE)
        request = {"expression": expression, "schedule": schedule and schedule.as_dict()}
        try:
            self._child.send(self._context | request)
            reply = self._child.receive(_LONGEST_S)
        except WorkerLostError as lost:
            raise BuildError(str(lost)) from None
        if "error" in reply:
            raise BuildError(reply["error"])
        return str(reply["source"])


def _write(request: dict[str, Any]) -> str:
    precision = Precision(winograd=False, repacking=False, tf32=request["tf32"])
    machine = Machine(device_of(request["device"])).allowing(precision)
    translation = translate(request["expression"])
    workload = translation.workload
    spaces = spaces_for(workload, machine)
    if request["schedule"]:
        schedule = Schedule.of(**request["schedule"])
    elif request["predicts"] and not spaces[0].needs_measuring:
        schedule = _predicted(workload, machine, Path(request["db"]))
    else:
        schedule = default_choice(workload, machine).schedule
    space = space_of(schedule, spaces)
    assert space
    source = reply_source(translation, space.program(schedule))
    # TVM's text was timed after a preamble, which NNFusion drops.
    if not request["schedule"] or isinstance(workload, Expression):
        CUDA.expect_to_build(source, machine.device)
    return source


def _predicted(workload: Workload, machine: Machine, db: Path) -> Schedule:
    """Returns what `suggest` stored for the kernel, or else what it stores now."""
    from autosched.search.suggest import suggest_schedules
    from autosched.search.transfer import choose_sources

    with closing(Connection(db, create=False)) as connection:
        store = Store(connection)
        kernel = store.find_kernel(machine, workload.line)
        if kernel and (stored := store.allowed_on(machine).of_origin(PREDICTED).trials(kernel)):
            return next(iter(stored.values())).schedule
        sources = choose_sources(store, machine, [workload])
        listed = [ListedKernel(workload, 1, workload.name)]
        (suggestion,) = suggest_schedules(listed, machine, store, sources, Settings())
        return Schedule.of(**suggestion.schedule)


def main() -> None:
    replies = open_replies()
    for module in _SLOW_IMPORTS:  # They load while the first fetch is still to come.
        import_module(module)
    for line in sys.stdin:
        try:
            reply = {"source": _write(json.loads(line))}
        except Exception as error:
            reply = {"error": describe(error)}
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main()
