"""Checks NaN, infinities and long sums in the kernels of both devices."""

import numpy as np
import pytest

from autosched import load_kernel
from autosched.backends.registry import spaces_for
from autosched.workloads.elementwise import Elementwise, View
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.matmul import BatchMatmul
from autosched.workloads.pool2d import Pool2d
from autosched.workloads.post_ops import RELU, activation_of
from autosched.workloads.reduction import Reduction
from tests.emulator import run_program
from tests.support import gpu

SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, -2.5, 7], np.float32)


def on_cpu(workload, tensors):
    return load_kernel(workload.line, threads=1)(*tensors.values())


def on_cuda(workload, tensors):
    space = spaces_for(workload, gpu())[0]
    return run_program(space.program(space.default), workload, tensors)


@pytest.fixture(params=[on_cpu, on_cuda])
def run(request):
    return request.param


@pytest.mark.parametrize("function", ["max", "min"])
def test_max_and_min_keep_nan_from_either_operand(run, function):
    x0, x1 = (grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL))
    formula = Elementwise((36,), (View(36, 0, (1,)),) * 2, ((function, (0, 1)),))
    tensors = {"x0": x0, "x1": x1}
    np.testing.assert_array_equal(run(formula, tensors), formula.reference(tensors))


@pytest.mark.parametrize("clip", [RELU.bounds, (-1.0, float(np.finfo(np.float32).max))])
def test_a_fused_clip_keeps_nan_and_bounds_infinities(run, clip):
    product = BatchMatmul(1, 6, 1, 1, Epilogue.of(activation=activation_of("clip", *clip)))
    tensors = {"data": SPECIAL.reshape(1, 6, 1), "weights": np.ones((1, 1, 1), np.float32)}
    np.testing.assert_array_equal(run(product, tensors).ravel(), np.clip(SPECIAL, *clip))


def test_max_pooling_keeps_a_nan_from_anywhere_in_its_window(run):
    pool = Pool2d("max", 1, 25, (5, 5), (3, 3), (2, 2), padding=(1, 1, 1, 1))
    data = np.random.default_rng(0).standard_normal((25, 25), np.float32)
    np.fill_diagonal(data, np.nan)
    tensors = {"data": data.reshape(1, 25, 5, 5)}
    np.testing.assert_array_equal(run(pool, tensors), pool.reference(tensors))


@pytest.mark.parametrize("across", [False, True])
def test_a_reduced_max_keeps_a_nan_from_anywhere_in_its_row(run, across):
    data = np.random.default_rng(0).standard_normal((151, 150), np.float32)
    np.fill_diagonal(data, np.nan)
    expected = [*[np.nan] * 150, data[-1].max()]
    reduction = Reduction("max", 1, 150, 151) if across else Reduction("max", 151, 150, 1)
    tensors = {"data": (data.T if across else data).reshape(reduction.sizes)}
    np.testing.assert_array_equal(run(reduction, tensors).ravel(), expected)


@pytest.mark.parametrize(
    "workload",
    [
        Reduction("mean", 1, 1_000_003, 1),
        Reduction("mean", 1, 100_003, 3),
        Pool2d("mean", 1, 4, (301, 403), (301, 403)),
        Pool2d("mean", 1, 1, (150, 210), (141, 199), (4, 5), padding=(3, 4, 3, 4)),
    ],
    ids=lambda workload: workload.name,
)
def test_the_mean_of_a_bright_image_is_its_brightness(run, workload):
    tensors = {"data": np.full(workload.inputs["data"].shape, 200.7, np.float32)}
    np.testing.assert_allclose(run(workload, tensors), 200.7, rtol=1e-6)


@pytest.mark.parametrize("function", ["mean", "padmean"])
def test_a_long_window_takes_each_of_its_terms_once(run, function):
    pool = Pool2d(function, 1, 3, (9, 90), (3, 37), (2, 3), (2, 2), (1, 9, 2, 30))
    tensors = {"data": np.random.default_rng(0).standard_normal((1, 3, 9, 90), np.float32)}
    np.testing.assert_allclose(run(pool, tensors), pool.reference(tensors), atol=1e-6)


def test_a_long_sum_keeps_infinities(run):
    data = np.ones((3, 20_000, 1), np.float32)
    data[0, 5], data[1, 77], data[2, 9], data[2, -1] = np.inf, -np.inf, np.inf, -np.inf
    result = run(Reduction("sum", 3, 20_000, 1), {"data": data})
    np.testing.assert_array_equal(result.ravel(), [np.inf, -np.inf, np.nan])
