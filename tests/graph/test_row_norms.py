"""Makes softmax, layer norm and RMS norm one kernel each, however a model spells them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autosched.workloads.row_norm import ROW_NORMS, RowNorm
from tests.backends.test_low_precision import RUNNABLE, SEEDS, THREADS, expect_right, runners
from tests.models import Net, checked


def divided_by_spread(net, x, axes=(-1,)):
    return net.Div(x, net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, 2.0), list(axes)), 1e-3)))


def spelt_out(net, x, mean_axes=(-1,)):
    normal = divided_by_spread(net, net.Sub(x, net.ReduceMean(x, list(mean_axes))))
    return net.Add(net.Mul(normal, net.weights(21)), net.weights(21))


SPELLINGS = {
    "softmax": (lambda net, x: net.Softmax(x), ["softmax 12x21"]),
    "spelt out": (spelt_out, ["layer norm 12x21"]),
    "two axes": (
        lambda net, x: net.LayerNormalization(x, net.input(4, 21), net.input(4, 21), axis=1),
        ["layer norm 3x84"],
    ),
    "RMS": (lambda net, x: net.RMSNormalization(x, net.weights(21)), ["rms norm 12x21"]),
    "a gain for each row": (
        lambda net, x: net.Mul(divided_by_spread(net, x), net.weights(4, 1)),
        ["rms norm 12x21", "mul 3x4x21"],
    ),
    "a mean of more axes": (
        lambda net, x: spelt_out(net, x, mean_axes=(1, 2)),
        ["mean 3x[84]x1", "sub 3x84", "rms norm 12x21"],
    ),
}


@pytest.mark.parametrize(("spell", "labels"), SPELLINGS.values(), ids=SPELLINGS)
def test_a_norm_is_one_kernel(spell, labels):
    net = Net()
    result = checked(net.save(spell(net, net.input(3, 4, 21)), opset=23))
    assert [workload.label for workload in result.counts] == labels


norms = st.builds(
    RowNorm,
    st.sampled_from(ROW_NORMS),
    st.integers(1, 5),
    st.sampled_from([1, 2, 7, 16, 33, 100, 384, 5001]),
)


@settings(max_examples=16)
@given(norms, RUNNABLE, THREADS, SEEDS)
def test_random_schedules_on_random_shapes_are_right(workload, cpu, threads, seed):
    expect_right(workload, cpu, threads, seed)


def test_a_large_mean_does_not_cancel_the_variance():
    norm = RowNorm("layer", 2, 4096)
    data = 1000 + np.random.default_rng(0).standard_normal((2, 4096))
    for run in runners(norm):
        result, tensors = run(data=data, epsilon=1e-5)
        np.testing.assert_allclose(result, norm.reference(tensors), atol=2e-4)
