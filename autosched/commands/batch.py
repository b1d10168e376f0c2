"""Carries out `autosched batch`, which writes candidates for a machine that has no TVM."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from autosched.backends.registry import CUDA, portable_spaces_for, spaces_for
from autosched.commands.inputs import Shapes, read_input
from autosched.commands.planning import open_sources
from autosched.db.store import Store
from autosched.errors import InputError
from autosched.lookup.machines import MachineFlags, resolve_target
from autosched.measure.records import WARM
from autosched.search.kernel_search import KernelSearch
from autosched.search.settings import MOST_TRIALS, Settings
from autosched.search.warm_start import WarmStart
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import space_of
from autosched.workloads.expression.workload import Expression
from autosched.workloads.kernel_list import ListedKernel

_PORTABLE_SHARE = 0.25

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WrittenBatch:
    candidates: int
    command: str  # It times them on the GPU machine.


def write_batch(
    source: Path,
    output: Path,
    *,
    shapes: Shapes,
    flags: MachineFlags,
    db: Path,
    settings: Settings,
    prior: str,
    transfer_from: str,
    say: Callable[[str], None],
) -> WrittenBatch:
    """Writes up to `settings.trials` new candidates for each kernel."""
    machine = resolve_target(flags, db, say, only=CUDA).machine
    folder = CUDA.batch_folder(output, machine)
    given = read_input(source, shapes, machine, nnfusion=settings.nnfusion)
    listed = _without_expressions(given.listed)
    workloads = [kernel.workload for kernel in listed]
    endless = replace(settings, trials=MOST_TRIALS, early_stop=False)
    spaces_of = portable_spaces_for if settings.nnfusion else spaces_for
    total = 0
    with (
        open_sources(given, machine, db, prior, transfer_from, settings.seed, say) as opened,
        folder.writing(),
    ):
        store = opened.store.allowed_on(machine)
        warm_start = WarmStart(settings.seed, opened.sources)
        warm_start.recall(store, machine, workloads, resuming=True)
        for number, kernel in enumerate(listed, start=1):
            spaces = spaces_of(kernel.workload, machine)
            search = KernelSearch(
                spaces, kernel.count, patience=0, settings=endless, ranker_of=warm_start.ranker_of
            )
            incumbents = _resume(search, store, warm_start)
            candidates = _candidates(search, warm_start, settings.trials)
            built = folder.add(kernel.workload, kernel.count, candidates, incumbents)
            say(f"[{number}/{len(workloads)}] {kernel.workload.name}: {built} candidates")
            total += built
    return WrittenBatch(total, folder.command)


def _without_expressions(listed: list[ListedKernel]) -> list[ListedKernel]:
    kept = [kernel for kernel in listed if not isinstance(kernel.workload, Expression)]
    advice = "since checking them needs TVM; tune those with `autosched tune --target cuda`"
    if not kept:
        raise InputError(f"a batch cannot hold expressions, {advice}")
    if len(kept) < len(listed):
        _log.warning("left out %d expressions, %s", len(listed) - len(kept), advice)
    return kept


def _resume(search: KernelSearch, store: Store, warm_start: WarmStart) -> list[Schedule]:
    """Takes in earlier batches. Returns the schedules that the new finalists have to beat."""
    store = store.in_mode(WARM)  # The timer times warm.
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
    """Returns new schedules. Some are portable, since the timer cannot build any for its finals."""
    proposed = search.propose(warm_start.hints(search.spaces), size)
    portable: list[Schedule] = []
    for schedule in [*search.history.leaders(2), *proposed]:
        space = space_of(schedule, search.spaces)
        nearest = space and CUDA.export_constraint.nearest(space, schedule)
        if nearest and nearest not in search.history.seen and nearest not in portable:
            portable.append(nearest)
        if len(portable) >= _PORTABLE_SHARE * size:
            break
    return list(dict.fromkeys([*proposed[:1], *portable, *proposed]))[:size]
