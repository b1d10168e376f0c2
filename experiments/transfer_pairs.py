"""Moves a kernel between every two GPUs that timed its whole space: trials to near its optimum.

The source gets 200 trials into a DB. The target is then tuned from that DB, and from an empty one.
"""

import logging
import time
from collections.abc import Sequence
from itertools import permutations
from statistics import median

import numpy as np

from autosched.db.forget import forget_kernels
from autosched.db.store import Store
from autosched.db.stored_kernels import kernels_with_records
from autosched.devices.machine import Machine
from autosched.search.settings import NONE, Settings
from autosched.search.transfer import choose_sources
from autosched.spaces.space import Space
from autosched.workloads.base import Workload
from experiments.common import arguments, publish
from experiments.corpus import add_corpus_argument
from experiments.kernel_tuner import WORKLOAD, Recording, read_recordings, replay
from experiments.replays import on_every_core, scratch_store

SOURCE_TRIALS = 200
MOST_TRIALS = 600
GOAL = 0.9  # A share of the best speed.


def trials_needed(
    recordings: Sequence[Recording], pairs: Sequence[tuple[int, int]], seeds: int
) -> list[dict[str, list[int]]]:
    """Returns each pair's trials by seed, cold and with transfer. A miss counts as the budget."""
    logging.getLogger("autosched.search").setLevel(logging.ERROR)  # Failed points are expected.

    def one_seed(seed: int) -> list[tuple[int, int]]:
        cold, moved = {}, {}
        for target in {target for _, target in pairs}:
            with scratch_store() as store:
                cold[target] = _trials_to_goal(recordings, target, store, seed)
        for source in {source for source, _ in pairs}:
            with scratch_store() as store:
                settings = Settings(SOURCE_TRIALS, early_stop=False, seed=seed)
                replay(recordings[source], store, settings)
                for target in (target for start, target in pairs if start == source):
                    moved[source, target] = _trials_to_goal(recordings, target, store, seed)
        return [(cold[target], moved[source, target]) for source, target in pairs]

    by_pair = np.array(on_every_core(one_seed, seeds)).transpose(1, 2, 0).tolist()
    return [{"cold": cold, "transfer": moved} for cold, moved in by_pair]


def _trials_to_goal(recordings: Sequence[Recording], number: int, store: Store, seed: int) -> int:
    """Tunes one recording from what the DB holds, and takes its records out again."""
    target = recordings[number]
    machine = target.runner.machine
    runners = {recording.runner.machine.key: recording.runner for recording in recordings}

    def spaces(workload: Workload, tuned_on: Machine) -> list[Space]:
        return runners[tuned_on.key].spaces(workload, tuned_on)

    sources = choose_sources(store, machine, [WORKLOAD], prior=NONE, seed=seed, spaces=spaces)
    settings = Settings(MOST_TRIALS, early_stop=False, seed=seed)
    times = replay(target, store, settings, sources, goal_ms=target.best_ms / GOAL)
    forget_kernels(store, kernels_with_records(store, [machine]))
    return len(times)


def main() -> None:
    parser = arguments(__doc__)
    add_corpus_argument(parser)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    started = time.time()
    root = options.corpus / "exhaustive"
    rows = []
    for folder in (root / "convolution", root / "pnpoly", root):
        paths = sorted(folder.glob("*.json.gz"))
        names = [path.name.removesuffix(".json.gz") for path in paths]
        pairs = [(source, target) for source, target in permutations(range(len(paths)), 2)]
        found = trials_needed(read_recordings(paths), pairs, options.seeds)
        space = "convolution on Ampere" if folder is root else folder.name
        for (source, target), trials in zip(pairs, found, strict=True):
            rows.append(
                {"space": space, "source": names[source], "target": names[target], **trials}
            )
    ratio = median(median(row["transfer"]) / median(row["cold"]) for row in rows)
    publish("transfer-pairs", started, {"budget": MOST_TRIALS, "rows": rows}, {"ratio": ratio})


if __name__ == "__main__":
    main()
