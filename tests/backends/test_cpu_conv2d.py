import os
import re

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from autosched.backends.cpu.build import build_module
from autosched.backends.cpu.harness import CpuHarness
from autosched.backends.cpu.templates.direct.space import DirectConv2d
from autosched.backends.cpu.templates.pointwise.space import PointwiseConv2d
from autosched.backends.cpu.threads import use_threads
from autosched.devices.host import detect_cpu
from autosched.devices.machine import Machine
from autosched.workloads.conv2d import Conv2d
from tests.support import (
    CPUS,
    LARGE,
    WIDE_POINTWISE,
    convolutions,
    pointwise_convolutions,
    winograd_convolutions,
)


class WideHost(type(detect_cpu())):
    """Has another vector unit's loops and layouts, in instructions that this machine can run."""

    @property
    def tvm_target(self):
        return detect_cpu().tvm_target


@settings(max_examples=int(os.environ.get("AUTOSCHED_TEST_SHAPES", 140)))
@given(
    convolutions() | convolutions() | winograd_convolutions() | pointwise_convolutions(),
    st.sampled_from(list(CPUS)),
    st.sampled_from([1, 2, 3]),
    st.integers(0, 999),
)
@example(Conv2d(1, 127, (1, 1), 131, (1, 1)), "avx2", 2, 0)
@example(Conv2d(2, 1, (1, 1), 1, (3, 3), padding=(1, 1, 1, 1)), "avx2", 1, 0)
@example(Conv2d(1, 251, (13, 17), 257, (3, 3), (2, 1), padding=(1, 1, 1, 1)), "avx2", 2, 0)
@example(Conv2d(1, 2053, (13, 11), 1, (1, 1)), "avx512", 3, 0)
def test_random_schedules_on_random_shapes_are_right(conv, arch, threads, seed):
    use_threads(min(2, len(os.sched_getaffinity(0))))
    harness = CpuHarness(conv, Machine(WideHost("Host", arch, 2**15, 2**19, 2**23), threads))
    for space in harness.spaces:
        points = space.sample(np.random.default_rng(seed), 2)
        for schedule in (space.default, *map(space.schedule, points)):
            assert harness.fault(schedule, harness.executable(schedule)) is None, schedule


@pytest.mark.parametrize(
    ("arch", "vector_fma", "stack"),
    [
        ("avx2", r"vfmadd\d+ps.*%ymm", r"%ymm\d+, -?\d*\(%r[sb]p\)"),
        ("avx512", r"vfmadd\d+ps.*%zmm", r"%zmm\d+, -?\d*\(%r[sb]p\)"),
        ("neon", r"fmla\s+v\d+\.4s", r"st[rp]\s+q\d+.*\[sp"),
    ],
)
@pytest.mark.parametrize("template", [DirectConv2d, PointwiseConv2d])
def test_defaults_cross_compile_to_vector_fmas(template, arch, vector_fma, stack):
    space = template(LARGE if template is DirectConv2d else WIDE_POINTWISE, Machine(CPUS[arch], 1))
    (core,) = [stage for stage in space.program(space.default).stages if stage.name == "core"]
    assembly = build_module(core.code.lower(), CPUS[arch]).inspect_source("s")
    cost = space.cost(space.points([space.default]))
    (accumulators,) = cost.tile_pixels * cost.tile_vectors
    assert accumulators >= CPUS[arch].registers / 2
    inner_loop = max(re.split(r"\n\.LBB", assembly), key=lambda b: len(re.findall(vector_fma, b)))
    assert len(re.findall(vector_fma, inner_loop)) >= accumulators
    assert not re.search(stack, inner_loop)
