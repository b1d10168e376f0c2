"""Holds `autosched.load_study`, and the export of kernels' trials for Optuna's dashboard."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import optuna
from optuna.trial import FrozenTrial, TrialState, create_trial

from autosched.backends.registry import spaces_for
from autosched.db.connection import Connection, db_path
from autosched.db.store import Store
from autosched.db.stored_kernels import StoredKernel
from autosched.devices.precision import LOOSEST
from autosched.errors import InputError
from autosched.lookup.kernel_names import find_kernels
from autosched.measure.records import Trial
from autosched.search.parameters import Parameters, new_study
from autosched.system.output import staged_file

_METRIC = "time over the default's"


def load_study(
    kernel: str,
    *,
    db: str | os.PathLike[str] | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> optuna.Study:
    """Returns the trials of a kernel, given by its name or its line, as a study in memory."""
    with closing(Connection(db_path(db), create=False)) as connection:
        store = Store(connection)
        found = find_kernels(store, [kernel], device, threads)
        if len(found) > 1:
            machines = "; ".join(str(each.machine) for each in found)
            raise InputError(f"{kernel!r} has trials on {machines}; choose with device or threads")
        return _study(store, found[0], storage=None)


def write_studies(store: Store, kernels: Sequence[StoredKernel], output: Path) -> list[str]:
    """Writes an SQLite storage of Optuna's with each kernel's study, and returns their names."""
    from sqlalchemy import URL

    if output.exists() and output.samefile(store.connection.path):
        raise InputError(f"{output} is the kernel DB; name another file with -o")
    with staged_file(output) as staged:
        url = URL.create("sqlite", database=str(staged)).render_as_string()
        storage = optuna.storages.RDBStorage(url)
        names = [_study(store, kernel, storage).study_name for kernel in kernels]
        storage.engine.dispose()
    return names


def _study(
    store: Store, kernel: StoredKernel, storage: optuna.storages.BaseStorage | None
) -> optuna.Study:
    spaces = spaces_for(kernel.workload, kernel.machine.allowing(LOOSEST))
    parameters = Parameters(spaces)
    name = f"{kernel.workload.name} on {kernel.machine}"
    study = new_study(name, storage=storage)
    study.set_user_attr("workload", kernel.workload.line)
    study.set_user_attr("value", _METRIC)
    study.add_trials(
        _frozen(trial, parameters)
        for trial in store.trials(kernel.id).values()
        if trial.schedule in parameters and any(trial.schedule in space for space in spaces)
    )
    return study


def _frozen(trial: Trial, parameters: Parameters) -> FrozenTrial:
    return create_trial(
        state=TrialState.COMPLETE if trial.ratio else TrialState.FAIL,
        value=trial.ratio,
        params=parameters.values(trial.schedule),
        distributions=parameters.distributions(trial.schedule),
        user_attrs={"outcome": trial.outcome.value, "detail": trial.detail, "ms": trial.time_ms},
    )
