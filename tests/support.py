"""Holds the values, generators and test doubles that the tests share."""

import json
import math
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st

from autosched.backends.registry import spaces_for
from autosched.db.store import Store
from autosched.devices.catalogue import CATALOGUE
from autosched.devices.cpu import Cpu
from autosched.devices.machine import Machine
from autosched.devices.precision import STRICTEST
from autosched.measure.pool import LoneDevice
from autosched.measure.records import Outcome, Trial, Verdict
from autosched.search.loop import tune_on
from autosched.search.run import TuningRun
from autosched.search.settings import Settings
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.lines import parse_line
from autosched.workloads.matmul import BatchMatmul, Dense
from autosched.workloads.post_ops import RELU, activation_of
from autosched.workloads.transposed import USUAL_ORDERS, Transposed

ROOT = Path(__file__).resolve().parents[1]
RESNET50 = ROOT / "resnet50_const_conv_kernels.txt"
AUTOSCHED = [sys.executable, "-m", "autosched"]

CPUS = {
    arch: Cpu(f"Test {arch}", arch, 32 * 2**10, 2**20, 2**25)
    for arch in ("avx2", "avx512", "neon", "sse2")
}
MACHINE = Machine(CPUS["avx2"], 2).allowing(STRICTEST)

SMALL = Conv2d(1, 16, (14, 14), 24, (3, 3), padding=(1, 1, 1, 1))
POINTWISE = Conv2d(1, 32, (7, 7), 40, (1, 1))
WIDE_POINTWISE = Conv2d(1, 64, (28, 28), 96, (1, 1))
LARGE = Conv2d(1, 128, (28, 28), 128, (3, 3), padding=(1, 1, 1, 1))
DISTANCE = parse_line(
    "expression|x0+float32_24_12|x1+float32_16_12|y0+float32_24_16"
    "|f+y0=sum(fabs(x0[i0,k0]-x1[i1,k0]),k0=12)"
)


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
    activation = draw(st.sampled_from([None, RELU, activation_of("clip", -0.25, 0.5)]))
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
        epilogue=Epilogue.of(draw(st.booleans()), draw(st.booleans()), activation),
    )


@st.composite
def winograd_convolutions(draw):
    conv = draw(convolutions().filter(lambda c: min(c.group_channels, c.group_filters) >= 8))
    window = {"kernel": (3, 3), "stride": (1, 1), "dilation": (1, 1)}
    return replace(conv, groups=1, image=tuple(max(3, size) for size in conv.image), **window)


@st.composite
def pointwise_convolutions(draw):
    conv = draw(convolutions().filter(lambda c: not c.depthwise))
    window = {"kernel": (1, 1), "stride": (1, 1), "padding": (0, 0, 0, 0)}
    image = draw(st.tuples(st.integers(5, 23), st.integers(26, 32)))
    return replace(conv, image=image, layouts=("nchw", "nchw"), **window)


@st.composite
def transposed_products(draw):
    conv = draw(convolutions()).base_op
    depthwise = replace(conv, channels=6, filters=6, groups=6)
    sizes = draw(st.tuples(*[st.sampled_from([1, 2, 7, 16, 29, 48])] * 3))
    operation = draw(st.sampled_from([conv, depthwise, Dense(1, *sizes), BatchMatmul(3, *sizes)]))
    usual = USUAL_ORDERS[type(operation)]
    return Transposed.of(operation, tuple("".join(draw(st.permutations(u))) for u in usual))


def timed(schedule, ratio, anchor_ms=1.0):
    return Trial(schedule, Outcome.OK, "", (ratio * anchor_ms,), (anchor_ms,), {"core": ratio})


class FakeRunner:
    """Stands in for a runner. Its made-up times have their optimum well away from the default."""

    origin = "measured"

    def __init__(self, machine=MACHINE, fails=lambda workload, schedule: None, drift=False):
        self.machine, self.fails, self.drift = machine, fails, drift
        self.measured, self.compared = [], []

    @staticmethod
    def ratio(schedule):
        knobs = schedule.knobs
        if "output_tile" in knobs:
            return 2 + knobs["output_tile"] / 10
        if "tile_filters" in knobs:
            return 2 + knobs["tile_filters"] / 10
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


class FlatRunner(FakeRunner):
    """Gives every schedule of any space the same made-up time, so that a search is soon stuck."""

    @staticmethod
    def ratio(schedule):
        return 1.0


def default_of(workload, machine=MACHINE):
    return spaces_for(workload, machine)[0].default


def some_schedules(workload, count, machine=MACHINE, seed=0):
    space = spaces_for(workload, machine)[0]
    return [space.schedule(point) for point in space.sample(np.random.default_rng(seed), count)]


def run_tuner(connection, counts, runner, spaces=spaces_for, sources=None, cold=False, **settings):
    store = Store(connection, runner.origin)
    tuner = TuningRun(
        counts,
        runner.machine,
        store,
        Settings(**settings),
        spaces=spaces,
        sources=sources,
        cold=cold,
    )
    tune_on(LoneDevice(runner), tuner, time.monotonic() + settings.get("time_budget_s", math.inf))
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


def listed_kernels(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["kernels"]


def stored_trials(path="kernels.db"):
    if Path(path).exists():
        with closing(sqlite3.connect(path)) as db, suppress(sqlite3.OperationalError):
            return db.execute("SELECT kernel_id, knobs, outcome FROM trials ORDER BY id").fetchall()
    return []


def gpu(alias="a100"):
    return Machine(CATALOGUE[alias][0])


def shared(*parts):
    path = ROOT.parent.joinpath("shared", *parts)
    if not path.exists():
        pytest.skip(f"needs the public data in {path}")
    return path
