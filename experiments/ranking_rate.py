"""Counts the candidates that one core featurizes and ranks in a second.

The prior and both online models rank them.
"""

import time
from statistics import median

import numpy as np

from autosched.backends.registry import spaces_for
from autosched.costmodel.features import featurize
from autosched.costmodel.ranker import Ranker
from autosched.devices.catalogue import CATALOGUE
from autosched.devices.host import local_machine
from autosched.devices.machine import Machine
from autosched.search.transfer import open_prior
from autosched.workloads.kernel_list import read_kernel_list
from experiments.common import RESNET50, publish

DRAFTS = 4000


def rate(machine: Machine) -> float:
    rng = np.random.default_rng(0)
    ranker = Ranker(0, {"shipped": open_prior("auto", machine)})
    spaces = [spaces_for(kernel.workload, machine)[0] for kernel in read_kernel_list(RESNET50)]
    for space in spaces:  # Labels only have to make the online models grow their trees.
        features = featurize(space, space.sample(rng, 64))
        ranker.learn(space.workload, features, rng.random(len(features)) + 0.5)
    rates = []
    for space in spaces:
        points = space.sample(rng, DRAFTS)
        ranker.scores(space.workload, featurize(space, points)[:1])  # The warm-up is not timed.
        started = time.perf_counter()
        np.argsort(ranker.scores(space.workload, featurize(space, points)))
        rates.append(len(points) / (time.perf_counter() - started))
    return median(rates)


def main() -> None:
    started = time.time()
    machines = [Machine(CATALOGUE["a100"][0]), local_machine(threads=1)]
    rates = {machine.device.kind: rate(machine) for machine in machines}
    publish("ranking-rate", started, {"a_second": rates}, rates)


if __name__ == "__main__":
    main()
