"""`autosched batch`: writes candidates to a folder, to be timed on a machine that has no TVM."""

import json
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from autosched.backends.cuda import nvrtc
from autosched.backends.cuda.batch_timer import CUBINS, MANIFEST, TIMER
from autosched.backends.cuda.cubins import CubinBuilder
from autosched.backends.registry import portable_spaces_for, space_of, spaces_for
from autosched.db.store import Store
from autosched.devices.host import usable_cores
from autosched.devices.machine import Machine
from autosched.errors import AutoschedError, InputError
from autosched.measure.records import WARM
from autosched.search.kernel_search import KernelSearch
from autosched.search.settings import MOST_TRIALS, Settings
from autosched.search.transfer import TransferSources
from autosched.search.warm_start import WarmStart
from autosched.spaces.schedule import Schedule
from autosched.system.output import write_whole
from autosched.system.storage import blaming_full_disks, cannot_write
from autosched.workloads.kernel_list import ListedKernel

_PORTABLE_SHARE = 0.25
_PACKAGE = Path(__file__).parents[1]


def expect_to_write_batch(machine: Machine, folder: Path) -> None:
    """Raises if there is no NVRTC for the GPU, or the folder is taken. Call it before any work."""
    nvrtc.expect_buildable(machine.device.arch)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder; name a new one with -o")


def write_batch(
    listed: Sequence[ListedKernel],
    machine: Machine,
    store: Store,
    sources: TransferSources,
    folder: Path,
    settings: Settings,
    say: Callable[[str], None],
) -> int:
    """Writes up to `settings.trials` new candidates for each kernel, and returns their count."""
    try:
        (folder / CUBINS).mkdir(parents=True)
    except OSError as error:
        raise InputError(cannot_write(folder, error)) from None
    warm_start, store, kernels = WarmStart(settings.seed, sources), store.allowed_on(machine), []
    size, endless = settings.trials, replace(settings, trials=MOST_TRIALS, early_stop=False)
    spaces_of = portable_spaces_for if settings.nnfusion else spaces_for
    warm_start.recall(store, machine, [kernel.workload for kernel in listed], resuming=True)
    with (
        blaming_full_disks(folder / MANIFEST),
        closing(CubinBuilder(folder / CUBINS, machine.device.arch, usable_cores())) as cubins,
    ):
        for number, kernel in enumerate(listed, start=1):
            spaces = spaces_of(kernel.workload, machine)
            search = KernelSearch(spaces, kernel.count, 0, endless, warm_start.ranker)
            incumbents = _resume(search, store, warm_start)
            kernels.append(
                _built(search, _candidates(search, warm_start, size), incumbents, cubins)
            )
            say(
                f"[{number}/{len(listed)}] {kernel.workload.name}: "
                f"{len(kernels[-1]['schedules'])} candidates"
            )
        _write_timer(folder / TIMER)
    manifest = {
        "device": machine.device.description,
        "toolchain": nvrtc.toolchain(),
        "nvrtc_major": nvrtc.release()[0],
        "kernels": kernels,
    }
    write_whole(folder / MANIFEST, json.dumps(manifest))
    return sum(len(kernel["schedules"]) for kernel in kernels)


def _resume(search: KernelSearch, store: Store, warm_start: WarmStart) -> list[Schedule]:
    """Takes in earlier batches. Returns the schedules that the new finalists have to beat."""
    store = store.in_mode(WARM)  # As the timer times.
    kernel = store.find_kernel(search.spaces[0].machine, search.workload.line)
    if kernel is None:
        return [search.spaces[0].default]
    trials = [
        t for t in store.trials(kernel).values() if any(t.schedule in s for s in search.spaces)
    ]
    for trial in trials:
        search.tell(trial)
    warm_start.learn(search.spaces, trials)
    verdict, _ = store.verdict(kernel) or (None, 0)
    earlier = [verdict.winner, verdict.portable] if verdict else search.history.leaders(1)
    return list(dict.fromkeys([search.spaces[0].default, *filter(None, earlier)]))


def _candidates(search: KernelSearch, warm_start: WarmStart, size: int) -> list[Schedule]:
    """Some are twins that NNFusion can take, since the timer cannot build any for its finals."""
    proposed = search.propose(warm_start.hints(search.spaces), size)
    twins: list[Schedule] = []
    for schedule in [*search.history.leaders(2), *proposed]:
        space = space_of(schedule, search.spaces)
        twin = space and space.portable_twin(schedule)
        if twin and twin not in search.history.seen and twin not in twins:
            twins.append(twin)
        if len(twins) >= _PORTABLE_SHARE * size:
            break
    return list(dict.fromkeys([*proposed[:1], *twins, *proposed]))[:size]


def _built(
    search: KernelSearch,
    schedules: list[Schedule],
    incumbents: list[Schedule],
    cubins: CubinBuilder,
) -> dict[str, Any]:
    # A champion may lie outside the spaces that are searched.
    spaces = {s.template: s for s in spaces_for(search.workload, search.spaces[0].machine)}
    programs = {s: spaces[s.template].program(s) for s in [*incumbents, *schedules]}
    cubins.request(programs.values())
    failures = {s: cause for s, program in programs.items() if (cause := cubins.failure(program))}
    if cause := failures.get(incumbents[0]):
        raise AutoschedError(
            f"cannot build the default schedule of {search.workload.name}: {cause}"
        )
    return {
        "workload": search.workload.line,
        "count": search.count,
        "schedules": [schedule.as_dict() for schedule in schedules if schedule not in failures],
        "incumbents": [schedule.as_dict() for schedule in incumbents],
    }


def _write_timer(path: Path) -> None:
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        for source in sorted(_PACKAGE.rglob("*.py")):
            archive.write(source, source.relative_to(_PACKAGE.parent))
        archive.writestr(
            "__main__.py", "from autosched.backends.cuda.batch_timer import main\n\nmain()\n"
        )
