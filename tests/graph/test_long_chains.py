"""Tests graphs whose plans or kernels would grow faster than they do, if nothing held them back."""

import numpy as np
import pytest

from autosched import load_kernel
from autosched.backends.registry import spaces_for
from autosched.devices.host import local_machine
from autosched.workloads.concat import Concat
from autosched.workloads.elementwise import Elementwise, View
from tests.models import Net, checked

LINKS = {
    "tanh": lambda net, x: net.Tanh(x),
    "sigmoid and erf": lambda net, x: net.Erf(net.Sigmoid(x)),
    "exp": lambda net, x: net.Exp(net.Neg(net.Abs(x))),
    "shared": lambda net, x: net.Add(x, net.Tanh(x)),
    "squares": lambda net, x: net.Tanh(net.Add(net.Mul(x, x), 0.5)),
}


@pytest.mark.parametrize("link", LINKS)
def test_a_long_chain_of_functions_compiles(link):
    net = Net()
    x = net.input(3, 16)
    for _ in range(200):
        x = LINKS[link](net, x)
    assert len(checked(net.save(x)).counts) <= 4


def test_a_listed_formula_that_uses_each_step_twice_builds():
    steps = tuple(("tanh", (n,)) if n % 2 else ("add", (n, n)) for n in range(60))
    formula = Elementwise((16,), (View(16, 0, (1,)),), steps)
    x = np.linspace(-1, 1, 16, dtype=np.float32)
    result = load_kernel(formula.line, threads=1)(x)
    np.testing.assert_allclose(result, formula.reference({"x0": x}), rtol=1e-5)


def test_a_wide_concat_is_joined_in_groups():
    concat = Concat(3, tuple(range(1, 71)))
    rng = np.random.default_rng(0)
    parts = [rng.standard_normal(t.shape, np.float32) for t in concat.inputs.values()]
    result = load_kernel(concat.line, threads=1)(*parts)
    np.testing.assert_array_equal(result, np.concatenate(parts, axis=1))
    space = spaces_for(concat, local_machine(1))[0]
    assert max(len(stage.reads) for stage in space.program(space.default).stages) <= 32


def test_attention_with_a_single_query():
    net = Net()
    query = net.Transpose(net.Reshape(net.input(1, 1, 32), [1, 1, 4, 8]), perm=[0, 2, 1, 3])
    scores = net.MatMul(net.Mul(query, 0.35), net.input(1, 4, 8, 5))
    mixed = net.MatMul(net.Softmax(scores), net.input(1, 4, 5, 8))
    merged = net.Tanh(net.Transpose(mixed, perm=[0, 2, 1, 3]))
    assert not checked(net.save(net.Reshape(merged, [1, 1, 32]))).generic
