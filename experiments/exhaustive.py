"""Replays searches on spaces that Kernel Tuner timed whole. Failed points cost a trial.

With --source and --target, it gives the median trials to 0.9 of the target's best speed, cold and
from the source's DB. Without them, it compares the samplers on an A100's convolution.
"""

import json
import logging
import time
from pathlib import Path
from statistics import median

import numpy as np

from experiments.common import arguments, publish
from experiments.corpus import add_corpus_argument
from experiments.drafts import SEARCHES, settings_of
from experiments.kernel_tuner import Recording, read_recordings, replay, times_of
from experiments.replays import on_every_core, scratch_store
from experiments.transfer_pairs import GOAL, trials_needed

GOALS = 1.10, 1.05


def replay_samplers(recording: Recording, budget: int, seeds: int) -> dict[str, np.ndarray]:
    """Returns the trials that each sampler needs by seed and goal, or infinity for a miss."""
    goals_ms = [goal * recording.best_ms for goal in GOALS]

    def to_goals(times: np.ndarray) -> list[float]:
        return [min(np.flatnonzero(times <= goal) + 1.0, default=np.inf) for goal in goals_ms]

    def one_seed(seed: int) -> list[list[float]]:
        found = []
        for name in SEARCHES:
            with scratch_store() as store, settings_of(name, budget, seed) as settings:
                found.append(to_goals(replay(recording, store, settings, goal_ms=min(goals_ms))))
        shuffled = np.random.default_rng(seed).permutation(times_of(recording.trials))
        return [*found, to_goals(shuffled)]

    by_sampler = np.swapaxes(on_every_core(one_seed, seeds), 0, 1)
    return dict(zip([*SEARCHES, "random picks"], by_sampler, strict=True))


def compare_samplers(path: Path, budget: int, seeds: int) -> None:
    started = time.time()
    logging.getLogger("autosched.search").setLevel(logging.ERROR)  # Failed points are expected.
    (recording,) = read_recordings([path])
    needed = replay_samplers(recording, budget, seeds)
    times = times_of(recording.trials)
    goals = [
        {
            "within": goal,
            "points": int((times <= goal * times.min()).sum()),
            # Each seed has a count, or null if its search did not get there within the budget.
            "trials": {
                name: [int(count) if count < np.inf else None for count in counts[:, column]]
                for name, counts in needed.items()
            },
        }
        for column, goal in enumerate(GOALS)
    ]
    metrics = {
        f"{name} to {goal}": min(float(middle), len(times))
        for name, counts in needed.items()
        for goal, middle in zip(GOALS, np.median(counts, axis=0), strict=True)
    }
    publish(
        "exhaustive", started, {"points": len(times), "budget": budget, "goals": goals}, metrics
    )


def main() -> None:
    parser = arguments(__doc__)
    add_corpus_argument(parser)
    parser.add_argument("--source", type=Path, metavar="CACHE")
    parser.add_argument("--target", type=Path, metavar="CACHE")
    parser.add_argument("--json", action="store_true", help="for a pair")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--trials", type=int, default=600, help="the most for one sampler")
    options = parser.parse_args()
    if bool(options.source) != bool(options.target):
        parser.error("give both --source and --target, or neither")
    if not options.source:
        a100 = options.corpus / "exhaustive" / "A100.json.gz"
        compare_samplers(a100, options.trials, options.seeds)
        return
    recordings = read_recordings([options.source, options.target])
    (found,) = trials_needed(recordings, [(0, 1)], options.seeds)
    medians = {start: median(counts) for start, counts in found.items()}
    sentence = (
        "Median trials to {goal} of the best speed, replayed: {cold:g} cold, {transfer:g} moved"
    )
    print(json.dumps(medians) if options.json else sentence.format(goal=GOAL, **medians))


if __name__ == "__main__":
    main()
