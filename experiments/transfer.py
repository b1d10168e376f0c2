"""Replays transfer between GPUs on the public logs, through the real sampler and tuning loop.

top: trained on the V100, the first picks on the A100.
replay: from the V100 to the A100, after some measurements.
every-device: trained on every device, the first picks on A100 shapes that were left out.
misleading: to the A100 from the MI50, and from shuffled labels.
other-targets: from the V100 to the K80 and the MI50, and depthwise and dense kernels.

A figure is the best speed found over the best in the log. Only timed records are replayed.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from autosched.commands.train import read_training_groups
from autosched.costmodel.examples import Examples
from autosched.costmodel.prior import Prior
from autosched.costmodel.selection import choose_hyperparameters, split_by_shape
from autosched.costmodel.training import Hyperparameters, TrainingGroup, fit_prior
from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.devices.machine import Machine
from autosched.devices.precision import Precision
from autosched.lookup.known_devices import machines_named
from autosched.search.replay import ReplayRunner
from autosched.search.transfer import TransferSources
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from experiments import replays
from experiments.common import arguments, publish
from experiments.corpus import add_corpus_argument
from experiments.replays import Recordings, is_direct_convolution, on_every_core

_BUDGETS = 8, 32
_PICK_MARKS = 1, replays.TOP_PICKS
_RANDOM_MEASUREMENTS = 128
_SELECTION_TRIALS = 6
_OUTER_FOLDS = 5

Speeds = dict[str, np.ndarray]  # Each method has its mean over seeds, by kernel and measurement.
Part = dict[str, Any]  # This is what is saved for one target.
PriorOf = Callable[[int], Prior] | None  # It takes a seed. None is a cold start.


class Study:
    def __init__(self, store: Store, seeds: int) -> None:
        self._store = store
        self._seeds = seeds
        self._groups = cache(self._read_groups)
        self._chosen = cache(self._choose)
        self._a100, self._on_a100 = replays.recordings_of(store, "a100")
        self._convolutions = {w: r for w, r in self._on_a100.items() if is_direct_convolution(w)}

    def top(self) -> list[Part]:
        methods = {"V100": self._trained_on("v100"), "cold start": None}
        speeds = self._picks(self._a100, self._convolutions, methods)
        return [_part("A100", self._convolutions, speeds, _PICK_MARKS)]

    def replay(self) -> list[Part]:
        methods = {"V100": self._trained_on("v100")}
        return [self._searched("A100", self._a100, self._convolutions, methods)]

    def every_device(self) -> list[Part]:
        """Tests each fold of the A100's shapes with a prior that saw them on no device.

        Each fold's hyperparameters are chosen without its shapes too.
        """
        by_machine = read_training_groups(self._store, self._store.machines(), self._a100)
        groups = [group for found in by_machine.values() for group in found]
        shapes = {workload.base_op.line for workload in self._convolutions}
        a100_groups = by_machine[self._a100.allowing(Precision())]
        tested = [group for group in a100_groups if group.shape in shapes]
        splits = split_by_shape(tested, _OUTER_FOLDS, seed=0)
        folds = [{group.shape for group in test} for _, test in splits]
        kept = [[group for group in groups if group.shape not in fold] for fold in folds]
        chosen = on_every_core(lambda number: _best_hyperparameters(kept[number]), len(folds))
        recordings = Recordings()
        by_fold = []
        for fold, train, hyperparameters in zip(folds, kept, chosen, strict=True):
            held_out = _with_shapes(self._convolutions, fold)
            recordings |= held_out
            methods = {"every device": _fitter(train, hyperparameters), "cold start": None}
            by_fold.append(self._picks(self._a100, held_out, methods))
        speeds = {name: np.vstack([found[name] for found in by_fold]) for name in by_fold[0]}
        return [_part("A100", recordings, speeds, _PICK_MARKS)]

    def misleading(self) -> list[Part]:
        rng = np.random.default_rng(0)
        shuffled = []
        for group in self._groups("v100"):
            examples = Examples(group.examples.features, rng.permutation(group.examples.speeds))
            shuffled.append(replace(group, examples=examples))
        methods = {
            "MI50": self._trained_on("mi50"),
            "V100, shuffled": _fitter(shuffled, Hyperparameters()),
        }
        return [self._searched("A100", self._a100, self._convolutions, methods)]

    def other_targets(self) -> list[Part]:
        """Tests the V100's prior on the K80, the MI50, and the A100's depthwise and dense kernels.

        The K80 and the MI50 ran the V100's shapes. A quarter is tested, and left out of its data.
        """
        k80, on_k80 = replays.recordings_of(self._store, "k80")
        mi50, on_mi50 = replays.recordings_of(self._store, "mi50")
        by_kind = sorted(on_k80, key=lambda workload: (_kind(workload), workload.line))
        quarter = {workload.base_op.line for workload in by_kind[::4]}
        others = {w: r for w, r in self._on_a100.items() if w not in self._convolutions}
        held_out = quarter | {workload.base_op.line for workload in others}
        train = [group for group in self._groups("v100") if group.shape not in held_out]
        methods = {"V100": cache(_fitter(train, Hyperparameters()))}
        return [
            self._searched("K80", k80, _with_shapes(on_k80, quarter), methods),
            self._searched("MI50", mi50, _with_shapes(on_mi50, quarter), methods),
            self._searched("A100", self._a100, others, methods),
        ]

    def _read_groups(self, alias: str) -> list[TrainingGroup]:
        (groups,) = read_training_groups(self._store, machines_named(alias, self._store)).values()
        return groups

    def _choose(self, alias: str) -> Hyperparameters:
        return _best_hyperparameters(self._groups(alias))

    def _trained_on(self, alias: str) -> PriorOf:
        """Returns a device's prior. Only its own shapes choose the hyperparameters."""
        return _fitter(self._groups(alias), self._chosen(alias))

    def _picks(
        self, machine: Machine, recordings: Recordings, methods: Mapping[str, PriorOf]
    ) -> Speeds:
        def run(runner: ReplayRunner, priors: dict[str, Prior], seed: int) -> np.ndarray:
            return replays.top_picks(runner, recordings, priors, seed)

        return self._compare(machine, recordings, methods, run, replays.TOP_PICKS)

    def _searched(
        self, target: str, machine: Machine, recordings: Recordings, methods: Mapping[str, PriorOf]
    ) -> Part:
        def run(runner: ReplayRunner, priors: dict[str, Prior], seed: int) -> np.ndarray:
            return replays.search(runner, recordings, TransferSources(priors), _BUDGETS, seed)

        methods = {**methods, "cold start": None}
        speeds = self._compare(machine, recordings, methods, run, _RANDOM_MEASUREMENTS)
        return _part(target, recordings, speeds, _BUDGETS)

    def _compare(
        self,
        machine: Machine,
        recordings: Recordings,
        methods: Mapping[str, PriorOf],
        run: Callable[..., np.ndarray],
        length: int,
    ) -> Speeds:
        """Returns the speeds of each method, and those of `length` random picks."""
        runner = ReplayRunner(machine, recordings)

        def one_seed(seed: int) -> list[np.ndarray]:
            return [
                run(runner, {name: fit(seed)} if fit else {}, seed) for name, fit in methods.items()
            ]

        means = np.mean(on_every_core(one_seed, self._seeds), axis=0)
        speeds = dict(zip(methods, means, strict=True))
        speeds["random picks"] = replays.random_picks(recordings, length)
        return speeds


def _with_shapes(recordings: Recordings, shapes: set[str]) -> Recordings:
    return {w: trials for w, trials in recordings.items() if w.base_op.line in shapes}


def _best_hyperparameters(groups: Sequence[TrainingGroup]) -> Hyperparameters:
    hyperparameters, _ = choose_hyperparameters(groups, _SELECTION_TRIALS, seed=0)
    return hyperparameters


def _fitter(
    groups: Sequence[TrainingGroup], hyperparameters: Hyperparameters
) -> Callable[[int], Prior]:
    return lambda seed: fit_prior(groups, hyperparameters, seed)


def _kind(workload: Workload) -> str:
    if not isinstance(workload, Conv2d):
        return "dense"
    if workload.depthwise:
        return "depthwise"
    return "1x1" if workload.kernel == (1, 1) else "larger windows"


def _part(target: str, recordings: Recordings, speeds: Speeds, marks: Sequence[int]) -> Part:
    """Returns one target's result: each source's mean curve, and its speeds at the marks."""
    sources = {
        source: {
            "mean": found.mean(axis=0).tolist(),
            "deviation": found.std(axis=0).tolist(),
            "by_kernel": {str(mark): found[:, mark - 1].tolist() for mark in marks},
        }
        for source, found in speeds.items()
    }
    return {"target": target, "kinds": list(map(_kind, recordings)), "sources": sources}


def main() -> None:
    names = "top", "replay", "every-device", "misleading", "other-targets"
    parser = arguments(__doc__)
    add_corpus_argument(parser)
    parser.add_argument("studies", nargs="+", choices=names)
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    with closing(Connection(replays.corpus_db(options), create=False)) as connection:
        study = Study(Store(connection), options.seeds)
        for name in options.studies:
            started = time.time()
            parts = getattr(study, name.replace("-", "_"))()
            metrics = {
                f"{part['target']} {source} after {mark}": float(np.mean(speeds))
                for part in parts
                for source, found in part["sources"].items()
                for mark, speeds in found["by_kernel"].items()
            }
            publish(f"transfer-{name}", started, {"seeds": options.seeds, "parts": parts}, metrics)


if __name__ == "__main__":
    main()
