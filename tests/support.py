"""Values, generators and test doubles that the tests share."""

import math
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

from autosched.db.store import Store
from autosched.devices.cpu import Cpu, Machine
from autosched.results import Outcome, Trial, Verdict
from autosched.search.loop import Tuner
from autosched.search.settings import Settings
from autosched.spaces.registry import spaces_for
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import RELU, Epilogue

ROOT = Path(__file__).resolve().parents[1]
RESNET50 = ROOT / "resnet50_const_conv_kernels.txt"
AUTOSCHED = [sys.executable, "-m", "autosched"]

CPUS = {
    arch: Cpu(f"Test {arch}", arch, 32 * 2**10, 2**20, 2**25)
    for arch in ("avx2", "avx512", "neon", "sse2")
}
MACHINE = Machine(CPUS["avx2"], 2)

SMALL = Conv2d(1, 16, (14, 14), 24, (3, 3), padding=(1, 1, 1, 1))
POINTWISE = Conv2d(1, 32, (7, 7), 40, (1, 1))
LARGE = Conv2d(1, 128, (28, 28), 128, (3, 3), padding=(1, 1, 1, 1))


@st.composite
def convolutions(draw):
    def pair(*values):
        return draw(st.sampled_from(values)), draw(st.sampled_from(values))

    groups = draw(st.sampled_from([1, 1, 1, 2, 3]))
    channels, filters = pair(1, 2, 3, 7, 8, 13, 16, 31, 32, 48, 61, 64, 67, 96)
    kernel = draw(st.sampled_from([(1, 1), (1, 1), (3, 3), (3, 3), (1, 7), (5, 2), (2, 3)]))
    dilation = pair(1, 1, 2, 3)
    padding = draw(st.one_of(st.just((0, 0, 0, 0)), st.tuples(*[st.integers(0, 3)] * 4)))
    sizes = draw(st.one_of(st.just((1, 1)), *[st.tuples(*[st.integers(1, 29)] * 2)] * 4))
    image = tuple(
        max(size, (kernel[axis] - 1) * dilation[axis] + 1 - padding[axis] - padding[axis + 2])
        for axis, size in enumerate(sizes)
    )
    layouts = tuple(
        draw(st.sampled_from(["nchw", "nchwc"])) if size % 16 == 0 else "nchw"
        for size in (channels, filters)
    )
    clip = draw(st.sampled_from([None, RELU, (-0.25, 0.5)]))
    return Conv2d(
        draw(st.sampled_from([1, 1, 2, 3])),
        channels * groups,
        image,
        filters * groups,
        kernel,
        pair(1, 1, 2, 3),
        dilation,
        padding,
        groups,
        layouts=layouts,
        epilogue=Epilogue(draw(st.booleans()), draw(st.booleans()), clip),
    )


def timed(schedule, ratio, anchor_ms=1.0):
    return Trial(schedule, Outcome.OK, "", (ratio * anchor_ms,), (anchor_ms,), {"core": ratio})


class FakeRunner:
    """A test double. Its made-up times have their optimum well away from the default."""

    origin = "measured"

    def __init__(self, machine=MACHINE, fails=lambda workload, schedule: None, drift=False):
        self.machine, self.fails, self.drift = machine, fails, drift
        self.measured, self.compared = [], []

    @staticmethod
    def ratio(schedule):
        knobs = schedule.knobs
        return (
            1
            + 0.10 * abs(math.log2(knobs["unroll"] / 4))
            + 0.15 * knobs["fuse_unpack"]
            + 0.05 * abs(knobs["tile_pixels"] - 4)
            + 0.05 * abs(math.log2(knobs["input_block"] / 8))
            + 0.10 * knobs["prefetch"]
        )

    def prepare(self, workload, schedules):
        pass

    def measure(self, workload, schedule, best_ratio):
        self.measured.append((workload, schedule))
        if outcome := self.fails(workload, schedule):
            return Trial(schedule, outcome, "planted")
        pace = 1 + len(self.measured) / 10 if self.drift else 1
        return timed(schedule, self.ratio(schedule), pace * workload.flops / 1e8)

    def finals(self, workload, finalists, seconds):
        self.compared.append(workload)
        winner = min(finalists, key=self.ratio)
        return Verdict(winner, self.ratio(winner), 2.0, "Fake library", 1.2)


def default_of(workload, machine=MACHINE):
    return spaces_for(workload, machine)[0].default


def some_schedules(workload, count, machine=MACHINE, seed=0):
    (space,) = spaces_for(workload, machine)
    return [space.schedule(point) for point in space.sample(np.random.default_rng(seed), count)]


def run_tuner(connection, counts, runner, spaces=spaces_for, **settings):
    store = Store(connection, runner.origin)
    tuner = Tuner(counts, runner, store, Settings(**settings), spaces=spaces)
    tuner.run(time.monotonic() + settings.get("time_budget_s", math.inf))
    tuner.end()
    return tuner


def write_list(*workloads):
    path = Path("list.txt")
    path.write_text("".join(f"{workload.line}\n" for workload in workloads))
    return path


def autosched(*arguments, **options):
    command = [*AUTOSCHED, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def wait_for(condition, seconds=90):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "gave up waiting"
        time.sleep(0.05)
    return result
