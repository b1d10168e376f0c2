"""One tuned kernel as a Python function."""

import logging
import os
import threading
from contextlib import closing
from pathlib import Path

import numpy as np

from autosched.db.connection import Connection, db_path
from autosched.db.store import Store
from autosched.devices.cpu import Machine
from autosched.devices.host import local_machine
from autosched.errors import InputError
from autosched.measure.executable import Executable, aligned_copy, aligned_empty, output_buffer
from autosched.measure.threads import use_threads
from autosched.spaces.program import OUTPUT
from autosched.spaces.registry import space_of, spaces_for
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Space
from autosched.workloads.base import Shape, Workload
from autosched.workloads.lines import parse_line

_log = logging.getLogger(__name__)


def load_kernel(
    line: str,
    weights: np.ndarray,
    *,
    bias: np.ndarray | None = None,
    db: str | os.PathLike[str] | None = None,
    threads: int | None = None,
) -> "Kernel":
    """Builds the best known schedule for a kernel list line, and packs its OIHW weights.

    With no record for this device and thread count, it warns and builds the default schedule.
    """
    workload, machine = parse_line(line), local_machine(threads)
    given = {"weights": weights} if bias is None else {"weights": weights, "bias": bias}
    if given.keys() != workload.constants.keys():
        raise InputError(f"{workload.name} takes {' and '.join(workload.constants)}")
    constants = {name: _checked(name, given[name], s) for name, s in workload.constants.items()}
    spaces = spaces_for(workload, machine)
    schedule, source = _look_up(db_path(db), workload, machine, spaces)
    return Kernel(space_of(schedule, spaces) or spaces[0], schedule, source, constants)


class Kernel:
    """Call it with NCHW arrays. `source` is `tuned`, `default` or `stale`."""

    def __init__(
        self, space: Space, schedule: Schedule, source: str, constants: dict[str, np.ndarray]
    ) -> None:
        self.source = source
        self._workload, self._threads = space.workload, space.machine.threads
        self._inputs, self._output_shape = self._workload.inputs, self._workload.output_shape
        self._program = program = space.program(schedule)
        self._executable = Executable(program, space.machine.device)
        self._executable.bind({name: aligned_empty(n) for name, n in program.workspace.items()})
        for name, tensor in constants.items():
            self._executable.bind({name: aligned_copy(program.arrangements[name].arrange(tensor))})
        self._workspace_lock = threading.Lock()

    def __call__(self, *inputs: np.ndarray) -> np.ndarray:
        if len(inputs) != len(self._inputs):
            raise InputError(f"{self._workload.name} takes {' and '.join(self._inputs)}")
        buffers = {OUTPUT: output_buffer(self._output_shape)}
        for (name, shape), tensor in zip(self._inputs.items(), inputs, strict=True):
            buffers[name] = self._program.arrangements[name].arrange(_checked(name, tensor, shape))
        use_threads(self._threads)
        with self._workspace_lock:
            self._executable.bind(buffers)
            self._executable.run()
        return self._program.output.restore(buffers[OUTPUT], self._output_shape)


def _look_up(
    path: Path, workload: Workload, machine: Machine, spaces: list[Space]
) -> tuple[Schedule, str]:
    best = stale = None
    if path.exists():
        with closing(Connection(path, create=False)) as connection:
            store = Store(connection)
            if (kernel := store.find_kernel(machine, workload.line)) is not None:
                best, stale = store.best_schedule(kernel), store.stale_best(kernel)
    if best and any(best in space for space in spaces):
        return best, "tuned"
    outdated = best or stale
    _log.warning(
        "%s has %s record of %s for %s, so it gets the default schedule; "
        "run `autosched tune` on it with --threads %d",
        *(path, "only a stale" if outdated else "no", workload.name, machine, machine.threads),
    )
    return spaces[0].default, "stale" if outdated else "default"


def _checked(name: str, tensor: np.ndarray, shape: Shape) -> np.ndarray:
    array = np.asarray(tensor)
    if array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}, but this kernel takes {shape}")
    if array.dtype != np.float32:
        raise InputError(f"{name} is {array.dtype}; convert it with .astype('float32')")
    flags = array.flags
    # NumPy will not share a read-only array through every version of DLPack.
    return array if flags.c_contiguous and flags.aligned and flags.writeable else array.copy("C")
