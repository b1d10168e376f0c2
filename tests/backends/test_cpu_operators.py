"""Checks every template but the direct convolution, against NumPy and through the kernel list."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autosched import load_kernel
from autosched.backends.cpu.harness import CpuHarness
from autosched.backends.cpu.vendor import library_call
from autosched.costmodel.features import featurize
from autosched.devices.machine import Machine
from autosched.workloads.concat import Concat
from autosched.workloads.elementwise import Elementwise, View
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.formula import BINARY, UNARY
from autosched.workloads.lines import parse_line
from autosched.workloads.matmul import BatchMatmul, Dense
from autosched.workloads.pool2d import POOLINGS, Pool2d
from autosched.workloads.post_ops import RELU
from autosched.workloads.reduction import REDUCTIONS, Reduction
from tests.backends.test_cpu_conv2d import WideHost
from tests.support import CPUS, convolutions, transposed_products

sizes = st.sampled_from([1, 2, 3, 7, 8, 16, 17, 40, 67, 128, 201])
small = st.integers(1, 3)
activations = st.sampled_from([None, RELU])


@st.composite
def pools(draw):
    conv = draw(convolutions())
    padding = tuple(min(p, taps - 1) for p, taps in zip(conv.padding, 2 * conv.kernel, strict=True))
    image = tuple(
        size + 18 if size < 19 and conv.kernel != (1, 1) else size + 2 for size in conv.image
    )
    layouts = conv.layouts if conv.channels % 16 == 0 else ("nchw", "nchw")
    window = conv.kernel, conv.stride, conv.dilation, padding, layouts
    return Pool2d(draw(st.sampled_from(POOLINGS)), conv.batch, conv.channels, image, *window)


@st.composite
def depthwise(draw):
    conv = draw(convolutions())
    channels = max(2, conv.channels)
    layouts = conv.layouts if channels % 16 == 0 else ("nchw", "nchw")
    return replace(conv, channels=channels, filters=channels, groups=channels, layouts=layouts)


@st.composite
def formulas(draw):
    shape, views, steps = tuple(draw(st.lists(sizes, min_size=1, max_size=3))), [], []
    for _ in range(draw(small)):
        strides = tuple(draw(st.sampled_from([0, 1, 1, 2, shape[-1]])) for _ in shape)
        reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        views.append(View(reach + 4, draw(small), strides))
    for _ in range(draw(st.integers(len(views) > 1, 3))):
        name = draw(st.sampled_from([*UNARY, *BINARY]))
        earlier = st.integers(
            0, len(views) - 1 if name in ("div", "log", "sqrt") else len(views) + len(steps) - 1
        )
        steps.append((name, tuple(draw(earlier) for _ in range(1 + (name in BINARY)))))
    return Elementwise(shape, tuple(views), tuple(steps))


@st.composite
def formulas_with_more(draw):
    """Adds a literal to a formula, and stores some of its values beside the result."""
    shape, views = (formula := draw(formulas())).shape, formula.views
    literal = len(views)
    steps = (("max", (0, literal)), ("tanh", (literal + 1,)), ("mul", (literal + 2, literal - 1)))
    further = draw(st.lists(st.integers(0, literal + 3), max_size=2).map(tuple))
    return Elementwise(shape, views, steps, literals=(-0.25,), further_results=further)


OPERATORS = {
    "dense": st.builds(
        Dense,
        st.just(1),
        sizes,
        sizes,
        sizes,
        st.builds(Epilogue.of, st.booleans(), st.booleans(), activations),
    ),
    "matmul": st.builds(
        BatchMatmul,
        small,
        sizes,
        sizes,
        sizes,
        st.builds(Epilogue.of, residual=st.booleans(), activation=activations),
    ),
    "depthwise": depthwise(),
    "transposed": transposed_products(),
    "pool": pools(),
    "elementwise": formulas(),
    "literals and further results": formulas_with_more(),
    "reduction": st.builds(
        Reduction, st.sampled_from(REDUCTIONS), small, sizes, st.just(1) | sizes
    ),
    "concat": st.builds(Concat, small, st.lists(sizes, min_size=1, max_size=4).map(tuple)),
}


@pytest.mark.parametrize("operator", OPERATORS)
@settings(max_examples=25)
@given(data=st.data(), arch=st.sampled_from(list(CPUS)), threads=small)
def test_random_schedules_on_random_shapes_are_right(operator, data, arch, threads):
    workload = data.draw(OPERATORS[operator])
    assert parse_line(workload.line) == workload
    harness = CpuHarness(workload, Machine(WideHost("Host", arch, 2**15, 2**19, 2**23), threads))
    for space in harness.spaces:
        points = space.sample(np.random.default_rng(workload.flops), 1)
        assert np.isfinite(featurize(space, points)).all()
        for schedule in (space.default, *map(space.schedule, points)):
            assert harness.fault(schedule, harness.executable(schedule)) is None, schedule
    if workload.has_library_kernel:
        output = np.empty(workload.output_shape, np.float32)
        library_call(workload, harness.tensors, output, threads=1)()
        assert harness.mismatch(output) is None


@pytest.mark.parametrize(
    ("function", "absolute"), [("exp", 1.3e-38), ("tanh", 0), ("sigmoid", 1e-37), ("erf", 0)]
)
def test_vector_math_over_the_whole_range(function, absolute):
    magnitudes = np.concatenate([np.geomspace(1e-20, 200, 4000), [0, math.inf, math.nan]])
    x = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    kernel = load_kernel(f"elementwise_float|o+{x.size}|x0+{x.size}_0_1|f+{function}_0", threads=1)
    with np.errstate(over="ignore"):
        expected = UNARY[function](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(kernel(x), expected, rtol=1e-6, atol=absolute)
