"""Finds the kernel that a user means, by its name or by its line."""

import difflib
import shlex
from collections.abc import Collection, Sequence

from autosched.db.store import Store
from autosched.db.stored_kernels import StoredKernel, kernels_with_records
from autosched.devices.machine import Machine
from autosched.errors import InputError
from autosched.lookup.known_devices import machines_named
from autosched.workloads.antares.call import is_antares
from autosched.workloads.base import Workload
from autosched.workloads.lines import is_meant_as_kernel, parse_line, tidy

_MOST_CANDIDATES = 10
_CLOSEST_NAMES = 5


def find_kernels(
    store: Store, texts: Sequence[str], device: str | None = None, threads: int | None = None
) -> list[StoredKernel]:
    """Returns each text's workload, on each of the chosen machines that has records of it."""
    kernels = kernels_with_records(store, _chosen_machines(store, device, threads))
    known = dict.fromkeys(kernel.workload for kernel in kernels)
    place = str(store.connection.path)
    if device or threads is not None:
        place += ", for that machine,"
    meant = {_workload_meant(text, known, place) for text in texts}
    return [kernel for kernel in kernels if kernel.workload in meant]


def _workload_meant(text: str, known: Collection[Workload], place: str) -> Workload:
    wanted = _as_workload(text)
    matches = [w for w in known if w == wanted or _plain(w.name) == _plain(text)]
    matches = matches or [w for w in known if _plain(w.label) == _plain(text)]
    if len(matches) > 1:
        raise InputError(
            f"{text!r} may mean {len(matches)} kernels; give the whole name or line of one:"
            f"{_listing(matches)}"
        )
    if not matches:
        suggestions = _suggestions(wanted.name if wanted else text, known)
        raise InputError(f"{place} has no records of {text!r}{suggestions}")
    return matches[0]


def _chosen_machines(store: Store, device: str | None, threads: int | None) -> list[Machine]:
    machines = machines_named(device, store) if device else store.machines()
    chosen = [machine for machine in machines if threads in (None, machine.threads)]
    if machines and not chosen:
        raise InputError(
            f"{store.connection.path} has no records with --threads {threads}. "
            f"Its machines: {'; '.join(map(str, machines))}"
        )
    return chosen


def _as_workload(text: str) -> Workload | None:
    """Returns the workload of a line, or None for a name. A damaged line is an error."""
    if is_antares(text) or ("|" in text and is_meant_as_kernel(tidy(text))):
        return parse_line(text)
    return None


def _plain(name: str) -> str:
    return " ".join(name.lower().split())


def _suggestions(text: str, known: Collection[Workload]) -> str:
    if not known:
        return ", or of any other kernel"
    words = _plain(text).split()
    alike = [w for w in known if all(word in f"{_plain(w.name)} {w.line}" for word in words)]
    if not alike:
        names = {_plain(workload.name): workload for workload in known}
        closest = difflib.get_close_matches(_plain(text), names, n=_CLOSEST_NAMES, cutoff=0)
        alike = [names[name] for name in closest]
    return f"; give a whole name or line, in quotes. The most alike are:{_listing(alike)}"


def _listing(workloads: Sequence[Workload]) -> str:
    shown = workloads[:_MOST_CANDIDATES]
    lines = [f"{shlex.quote(w.name)}  {shlex.quote(w.line)}" for w in shown]
    if more := len(workloads) - len(shown):
        lines.append(f"and {more} more; `autosched status --json` lists them")
    return "".join(f"\n  {line}" for line in lines)
