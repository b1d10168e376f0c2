"""Carries out `autosched model train`, which fits a prior to the DB's records."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from autosched.backends.registry import BACKENDS
from autosched.costmodel.feature_sets import TYPE_FEATURE, feature_set
from autosched.costmodel.selection import choose_hyperparameters
from autosched.costmodel.training import TrainingGroup, fit_prior
from autosched.db.connection import Connection
from autosched.db.store import IMPORTED, Store
from autosched.devices.machine import Machine, smallest_machine
from autosched.devices.similarity import similarity
from autosched.errors import InputError
from autosched.lookup.choose import Lookup
from autosched.lookup.known_devices import machines_named, named_device
from autosched.report.tracking import track_other
from autosched.search.training_data import training_groups
from autosched.system.output import write_whole

_MOST_ROWS = 400_000
_ROWS_OF_A_KERNEL = 32, 1000
_LEAST_ROWS = 16

_log = logging.getLogger(__name__)


def train(
    output: Path,
    *,
    sources: Sequence[str],
    favoured: str | None,
    trials: int,
    seed: int,
    db: Path,
    say: Callable[[str], None],
) -> dict[str, Any]:
    """Trains a prior on the DB's records, and returns its card."""
    with closing(Connection(db, create=False)) as connection:
        return train_prior(Store(connection), output, sources, favoured, trials, seed, say)


def train_prior(
    store: Store,
    output: Path,
    sources: Sequence[str],
    favoured: str | None,
    trials: int,
    seed: int,
    say: Callable[[str], None],
) -> dict[str, Any]:
    """Writes the model, logs it to MLflow, and returns its card."""
    started = time.time()
    if output.exists() and (output.is_dir() or output.samefile(store.connection.path)):
        raise InputError(f"{output} is a folder or the kernel DB; name a model file with -o")
    target = None
    if favoured:
        device = named_device(favoured, [machine.device for machine in store.machines()], say)
        target = smallest_machine(device)
    by_machine = read_training_groups(store, _machines(store, sources, target), target)
    groups = [group for found in by_machine.values() for group in found]
    if (records := sum(len(group.examples) for group in groups)) < _LEAST_ROWS:
        raise InputError(
            f"{store.connection.path} has too few timed records to train on; tune, or import logs"
        )
    kind = next(iter(by_machine)).device.kind
    say(f"Training on {records:,} records of {'; '.join(map(str, by_machine))}")
    hyperparameters, scores = choose_hyperparameters(groups, trials, seed)
    names = feature_set(kind).names
    card = {
        "machines": {str(machine): len(found) for machine, found in by_machine.items()},
        "for": target and target.device.name,
        "records": records,
        "shapes": len({group.shape for group in groups}),
        "recipe": asdict(hyperparameters),
        "scores": scores,
    }
    # The file lists its shapes, so that a test of it can leave them out.
    shapes = {"workloads": sorted({group.shape for group in groups})}
    if (column := feature_set(kind).type_column) is not None:
        card[TYPE_FEATURE] = sorted({int(group.examples.features[0, column]) for group in groups})
    prior = replace(fit_prior(groups, hyperparameters, seed, names), card=card | shapes)
    write_whole(output, prior.text(kind))

    gains = prior.speed.feature_importance("gain")
    importances = dict(zip(names, (gains / max(gains.sum(), 1e-30)).tolist(), strict=True))
    parameters = {
        "output": str(output),
        "from": "; ".join(map(str, by_machine)),
        "seed": seed,
        "feature_version": feature_set(kind).version,
    }
    metrics = {**scores, "records": records, "train_s": time.time() - started}
    metrics |= {f"importance.{name}": share for name, share in importances.items()}
    table = {"feature": list(importances), "importance": list(importances.values())}
    run_id = track_other(
        f"model train {output.name}",
        started,
        parameters | asdict(hyperparameters),
        metrics,
        table,
        [output],
    )
    return card | {"importances": importances, "mlflow_run_id": run_id}


def read_training_groups(
    store: Store, machines: Sequence[Machine], target: Machine | None = None
) -> dict[Machine, list[TrainingGroup]]:
    """Returns the groups of each machine that has some, weighted by its likeness to `target`."""
    records = {machine: Lookup(store, machine).records for machine in machines}
    least, most = _ROWS_OF_A_KERNEL
    rows = min(most, max(least, _MOST_ROWS // max(1, sum(map(len, records.values())))))
    by_machine = {}
    for machine, kernels in records.items():
        weight = similarity(machine, target) ** 3 if target else 1
        ordered = sorted(kernels.items(), key=lambda pair: pair[0].line)
        if found := [
            group
            for w, k in ordered
            for group in training_groups(store, machine, w, k, rows, weight)
        ]:
            by_machine[machine] = found
    return by_machine


def _machines(store: Store, sources: Sequence[str], target: Machine | None) -> list[Machine]:
    """Returns the machines to train on, which are all of one kind, as a model's features are."""
    named = list(dict.fromkeys(m for source in sources for m in machines_named(source, store)))
    if len({machine.device.kind for machine in (*named, *filter(None, [target]))}) > 1:
        raise InputError("--from and --for name both a CPU and a GPU; train a model for each")
    if named:
        return named
    timed = [
        m
        for m in store.machines()
        if any(
            store.trial_count(k) or store.of_origin(IMPORTED).trial_count(k)
            for k in store.kernels(m).values()
        )
    ]
    kinds = {machine.device.kind for machine in timed}
    # Of several kinds, the last back end's is taken, which is the GPU's.
    kind = target.device.kind if target else max(kinds, key=list(BACKENDS).index, default=None)
    if not target and len(kinds) > 1:
        _log.warning("training on the GPUs' records alone; for a CPU's model, name it with --from")
    return [machine for machine in timed if machine.device.kind == kind]
