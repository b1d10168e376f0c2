"""Checks the templates of group normalization, resizing and depth to space against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autosched import load_kernel
from autosched.backends.cpu.harness import CpuHarness
from autosched.costmodel.features import featurize
from autosched.devices.machine import Machine
from autosched.errors import InputError
from autosched.workloads.depth_to_space import DepthToSpace
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.group_norm import GroupNorm
from autosched.workloads.lines import parse_line
from autosched.workloads.post_ops import RELU
from autosched.workloads.resize import Resize
from tests.backends.test_cpu_conv2d import WideHost
from tests.support import CPUS

small = st.integers(1, 3)
sides = st.sampled_from([1, 2, 5, 8, 13, 21, 34])
images = st.tuples(sides, sides)
epilogues = st.builds(Epilogue.of, residual=st.booleans(), activation=st.sampled_from([None, RELU]))


def channel_counts(layout):
    return st.sampled_from([16, 48] if layout == "nchwc" else [1, 2, 3, 6, 16, 21, 40])


@st.composite
def norms(draw, layout):
    channels = draw(channel_counts(layout))
    return GroupNorm(
        batch=draw(small),
        channels=channels,
        image=draw(images),
        layout=layout,
        groups=draw(st.sampled_from([n for n in range(1, channels + 1) if channels % n == 0])),
        epsilon=draw(st.sampled_from([1e-5, 0.25])),
        epilogue=draw(epilogues),
    )


def resizes(layout):
    taps = st.sampled_from([1, 2, 4])
    return st.builds(
        Resize,
        batch=small,
        channels=channel_counts(layout),
        image=images,
        layout=st.just(layout),
        out_image=images,
        taps=st.tuples(taps, taps),
    )


@st.composite
def interleavings(draw, layout):
    stride = draw(small), draw(st.sampled_from([1, 2, 2, 3, 4, 9]))
    corner = tuple(draw(st.integers(0, step - 1)) for step in stride)
    out_image = draw(images)
    axes = zip(corner, out_image, stride, strict=True)
    return DepthToSpace(
        batch=draw(small),
        channels=draw(channel_counts(layout)) * stride[0] * stride[1],
        image=tuple((start + size) // step + 1 for start, size, step in axes),
        layout=layout,
        stride=stride,
        out_image=out_image,
        corner=corner,
        epilogue=draw(epilogues),
    )


@pytest.mark.parametrize("layout", ["nchw", "nchwc", "nhwc"])
@pytest.mark.parametrize("workloads", [norms, resizes, interleavings])
@settings(max_examples=6)
@given(data=st.data(), arch=st.sampled_from(list(CPUS)), threads=small)
def test_random_schedules_on_random_shapes_are_right(workloads, layout, data, arch, threads):
    workload = data.draw(workloads(layout))
    assert parse_line(workload.line) == workload
    harness = CpuHarness(workload, Machine(WideHost("Host", arch, 2**15, 2**19, 2**23), threads))
    (space,) = harness.spaces
    points = space.sample(np.random.default_rng(workload.flops), 1)
    assert np.isfinite(featurize(space, points)).all()
    schedule = space.schedule(points[0])
    assert harness.fault(schedule, harness.executable(schedule)) is None, schedule


@pytest.mark.parametrize("layout", ["nchw", "nchwc", "nhwc"])
def test_a_large_bright_image_keeps_its_variance_and_a_nan_stays_in_its_group(layout):
    norm = GroupNorm(batch=1, channels=16, image=(301, 403), groups=4, layout=layout)
    harness = CpuHarness(norm, Machine(WideHost("Host", "avx2", 2**15, 2**19, 2**23), 2))
    data = harness.tensors["data"]
    data += 10_000
    data[0, 4:8] = 3e4
    data[0, 9, 7, 7] = np.nan
    executable = harness.executable(harness.spaces[0].default)
    executable.run()
    result = executable.program.output.unpack(harness.output, norm.output_shape)
    np.testing.assert_allclose(result, norm.reference(harness.tensors), atol=2e-6)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("group_norm_float|i+1_6_4_4|g+4", "do not divide"),
        ("group_norm_float|i+1_6_4_4|g+2|eps+small", "eps"),
        ("group_norm_float|i+1_6_4_4|g+2|e+bias", "remove bias"),
        ("resize_float|i+1_6_4_4|o+8_8|w+2_5", "at most 4"),
        ("depth_to_space_float|i+1_6_4_4|o+8_8|ws+2_2|p+0_0", "does not divide"),
        ("depth_to_space_float|i+1_8_4_4|o+8_8|ws+2_2|p+0_1", "reaches past"),
    ],
)
def test_a_line_that_makes_no_sense_is_refused(line, message):
    with pytest.raises(InputError, match=message):
        parse_line(line)


def test_a_callers_places_must_lie_in_the_image():
    places = np.array([[0, 2]], np.int32)
    with pytest.raises(InputError, match="row_places must lie from 0 to 1"):
        load_kernel("resize_float|i+1_1_2_3|o+2_2|w+1_1", row_places=places, column_places=places)
