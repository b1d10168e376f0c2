"""Asks whether a prior for TVM's CPU spaces would help on an operator that it has not seen.

It replays the cold searches that `moved_operators` leaves. A prior learns from all operators but
one, and ranks that one's trials beside the analytical estimate.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from autosched.costmodel.examples import Examples, estimates
from autosched.costmodel.training import Hyperparameters, TrainingGroup, fit_prior
from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.search.training_data import training_groups
from autosched.workloads.lines import parse_line
from experiments.common import arguments, publish
from experiments.operators import OPERATORS

_TOP = 5
_MOST_ROWS = 1000


def cold_searches(name: str, work: Path) -> Iterator[TrainingGroup]:
    for db in sorted(work.glob(f"moved-operators/{name}-*/cold-*.db")):
        with closing(Connection(db, create=False)) as connection:
            store = Store(connection)
            for machine in store.machines():
                for line, kernel in store.kernels(machine).items():
                    stored = store, machine, parse_line(line), kernel
                    yield from training_groups(*stored, _MOST_ROWS, nests=True)


def _top(examples: Examples, scores: np.ndarray) -> list[float]:
    return list(examples.best_among_top(scores, _TOP).tolist())


def main() -> None:
    options = arguments(__doc__).parse_args()
    started = time.time()
    searches = {name: list(cold_searches(name, options.work)) for name in OPERATORS}
    if not all(searches.values()):
        sys.exit("Run experiments.moved_operators first.")
    rows = []
    for name, own in searches.items():
        others = [group for other in searches if other != name for group in searches[other]]
        prior = fit_prior(others, Hyperparameters(), seed=0)
        for examples in (group.examples for group in own):
            rows.append(
                {
                    "operator": name,
                    "trials": len(examples),
                    "estimate": _top(examples, estimates(examples.features)),
                    "prior": _top(examples, prior.scores(examples.features)),
                }
            )
    publish("sketch-prior", started, {"rows": rows}, {})


if __name__ == "__main__":
    main()
