"""The tuning loop on one device.

Reading guide: run.py keeps the books, kernel.py holds one kernel's study and its stopping rules,
costmodel_sampler.py proposes, budget.py picks the next kernel, finals.py keeps the verdicts, and
experience.py carries what was learned from one kernel to another. A runner builds, checks and
times; see measure/bench.py. parallel.py is the same loop for many devices.
"""

import math
import time
from contextlib import suppress

from autosched.measure.runner import FinalsError, OutOfTimeError, Runner
from autosched.search import budget
from autosched.search.kernel_search import KernelSearch
from autosched.search.run import TuningRun
from autosched.search.turns import turn


def tune_on(runner: Runner, run: TuningRun, deadline: float = math.inf) -> None:
    """Until every kernel is done, or until the monotonic `deadline`."""
    run.resume(deadline)
    with suppress(OutOfTimeError):
        _work(runner, run, deadline)
    run.leave_unfinished()


def _work(runner: Runner, run: TuningRun, deadline: float) -> None:
    while run.open and time.monotonic() < deadline:
        search_ends = deadline - run.finals_reserve_s
        late = time.monotonic() >= search_ends
        if not (waiting := [s for s in run.open if len(s.history) or not late]):
            break
        budget.set_aside_negligible(run.kernel_ids)
        search = max(waiting, key=budget.priority)
        with turn(run.store.connection.path, run.machine, deadline) as granted:
            if not granted:
                break
            run.catch_up(search)
            if search.stop_reason or late:
                hold_finals(runner, run, search)
            else:
                _step(runner, run, search, search_ends)


def _step(runner: Runner, run: TuningRun, search: KernelSearch, deadline: float) -> None:
    batch, trials = run.propose(search), []
    runner.prepare(search.workload, batch)
    for schedule in batch:
        trials.append(runner.measure(search.workload, schedule, search.history.ratio_to_beat))
        run.record(search, trials[-1])
        if time.monotonic() >= deadline:
            break
    run.learn(search, trials)


def hold_finals(runner: Runner, run: TuningRun, search: KernelSearch) -> None:
    due = run.finals_due(search)
    try:
        verdict = runner.finals(search.workload, *due) if due else None
    except FinalsError as error:
        run.finish(search, error)
    else:
        run.finish(search, verdict)
