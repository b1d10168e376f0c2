"""Candidates featurized and ranked a second on one core, by the prior and both online models."""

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
    prior, rng = open_prior("auto", machine), np.random.default_rng(0)
    ranker, rates = Ranker(0, {"shipped": prior}), []
    spaces = [spaces_for(kernel.workload, machine)[0] for kernel in read_kernel_list(RESNET50)]
    for space in spaces:  # Labels only have to make the online models grow their trees.
        features = featurize(space, space.sample(rng, 64))
        ranker.learn(space.workload, features, rng.random(len(features)) + 0.5)
    for space in spaces:
        ranker.scores(space.workload, featurize(space, points := space.sample(rng, DRAFTS))[:1])
        started = time.perf_counter()
        np.argsort(ranker.scores(space.workload, featurize(space, points)))
        rates.append(len(points) / (time.perf_counter() - started))
    return median(rates)


if __name__ == "__main__":
    began = time.time()
    found = {m.device.kind: rate(m) for m in (Machine(CATALOGUE["a100"][0]), local_machine(1))}
    publish("ranking-rate", began, {"a_second": found}, found)
