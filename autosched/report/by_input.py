"""Groups the DB's results by machine and by input, and finds the input that `--input` means."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autosched.db.connection import Connection
from autosched.db.inputs import (
    InputFile,
    StoredInput,
    locate,
    path_text,
    shapes_text,
    stored_inputs,
)
from autosched.db.store import Store
from autosched.db.summary import KernelResult, summarize
from autosched.devices.machine import Machine
from autosched.errors import InputError
from autosched.report.totals import total_ms


@dataclass(frozen=True)
class InputResults:
    input: StoredInput
    kernels: list[KernelResult]  # Those that have records, with this input's counts.

    @property
    def untimed(self) -> int:
        return len(self.input.counts) - sum(bool(kernel.best_ms) for kernel in self.kernels)

    @property
    def total_ms(self) -> float | None:
        """Returns the total, or None if a kernel has no time: a partial sum would flatter."""
        return None if self.untimed else total_ms(self.kernels, "best_ms")


@dataclass(frozen=True)
class MachineResults:
    machine: Machine
    kernels: list[KernelResult]
    inputs: list[InputResults]


def results_by_input(store: Store, selected: Sequence[StoredInput] = ()) -> list[MachineResults]:
    """Returns everything, or only the selected inputs, of which a machine has at most one."""
    inputs = selected or stored_inputs(store.connection)
    # A machine that only `batch` has planned for has inputs, and no kernels.
    machines = [*store.machines(), *(stored.machine for stored in inputs)]
    results = []
    for machine in {machine.key: machine for machine in machines}.values():
        own = [stored for stored in inputs if stored.machine.key == machine.key]
        ids = store.kernels(machine)
        if selected:
            wanted = [ids[line] for stored in own for line in stored.counts if line in ids]
        else:
            wanted = sorted(ids.values())
        kernels = summarize(store, wanted) if wanted else []
        of_inputs = [_of_input(stored, kernels) for stored in own]
        if selected and own:
            kernels = of_inputs[0].kernels
        if kernels or own:
            results.append(MachineResults(machine, kernels, of_inputs))
    return results


def _of_input(stored: StoredInput, kernels: Sequence[KernelResult]) -> InputResults:
    by_line = {kernel.workload: kernel for kernel in kernels}
    listed = (line for line in stored.counts if line in by_line)
    return InputResults(stored, [replace(by_line[k], count=stored.counts[k]) for k in listed])


def select_input(connection: Connection, wanted: InputFile) -> list[StoredInput]:
    """Returns the input that a path, a name or a number means, on each machine that has it."""
    inputs = stored_inputs(connection)
    text = path_text(wanted.path)
    if numbered := [stored for stored in inputs if str(stored.id) == text]:
        return numbered
    current = [stored for stored in inputs if stored.path and not stored.superseded]
    matches = _at_path(current, connection, wanted.path)
    matches = matches or [stored for stored in current if stored.name == text]
    if shapes := shapes_text(wanted.shapes):
        matches = [stored for stored in matches if stored.shapes == shapes]
        text = f"{text} {shapes}"
    elif len({stored.path for stored in matches}) == 1:
        matches = [s for s in matches if not (s.shapes or s.nnfusion)] or matches
    if not matches:
        held = f"Its inputs are:{_listing(inputs)}" if inputs else "It remembers no input"
        raise InputError(f"{text} was not tuned into {connection.path}. {held}")
    if len({stored.name for stored in matches}) > 1:
        raise InputError(
            f"{text} may mean several inputs; give the number of one, or more of its path, or its "
            f"--shape:{_listing(matches)}"
        )
    return matches


def _at_path(
    inputs: Sequence[StoredInput], connection: Connection, path: Path
) -> list[StoredInput]:
    """Looks for that very file, then for it in a folder that has moved, then for such a name."""
    whole, from_db = locate(connection, path)
    return (
        [stored for stored in inputs if stored.path == whole]
        or [stored for stored in inputs if from_db and stored.path_from_db == from_db]
        or [stored for stored in inputs if stored.path.endswith(f"/{path_text(path)}")]
    )


def _listing(inputs: Sequence[StoredInput]) -> str:
    return "".join(f"\n  {stored.id}  {stored.title}, on {stored.machine}" for stored in inputs)
