"""Applies and fuses the table's activations, and one that the tests add with a single row."""

from dataclasses import replace

import numpy as np
import pytest

from autosched.backends.cpu.harness import CpuHarness
from autosched.backends.cpu.vendor import library_call
from autosched.backends.registry import spaces_for
from autosched.devices.host import local_machine
from autosched.devices.precision import LOOSEST
from autosched.measure.reference import ReferenceData
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.formula import apply
from autosched.workloads.lines import parse_line
from autosched.workloads.matmul import Dense
from autosched.workloads.post_ops import ACTIVATIONS, Definition, activation_of
from autosched.workloads.unfused import unfused
from tests.emulator import run_program
from tests.models import Net, checked
from tests.support import gpu

LEAKY_RELU = Definition(
    lambda x, slope: apply("add", apply("max", x, 0.0), apply("mul", apply("min", x, 0.0), slope)),
    parameters=("SLOPE",),
)
PRODUCTS = [
    Conv2d(1, 9, (6, 7), 10, (3, 3), padding=(1, 1, 1, 1)),
    Conv2d(1, 6, (12, 11), 5, (1, 1)),
    Conv2d(1, 6, (5, 5), 6, (3, 3), groups=6),
    Dense(1, 3, 40, 11),
]


@pytest.fixture(autouse=True)
def new_rows(monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "leaky_relu", LEAKY_RELU)


def fused(product, *activation):
    return replace(product, epilogue=Epilogue.of(True, True, activation_of(*activation)))


@pytest.mark.parametrize("product", PRODUCTS, ids=lambda product: product.name)
def test_every_template_of_every_device_applies_it(product):
    workload = fused(product, "silu")
    harness = CpuHarness(workload, local_machine(1))
    sums = replace(workload, epilogue=Epilogue.of(True, True)).reference(harness.tensors)
    np.testing.assert_allclose(harness.expected, sums / (1 + np.exp(-sums)), atol=1e-6)
    for schedule in (space.default for space in harness.spaces):
        assert harness.fault(schedule, harness.executable(schedule)) is None
    for space in spaces_for(workload, gpu().allowing(LOOSEST)):
        result = run_program(space.program(space.default), workload, harness.tensors)
        assert harness.mismatch(result, space.tolerance(space.default)) is None, space.template


def test_it_has_a_line_a_library_call_and_an_unfused_form():
    workload = fused(PRODUCTS[-1], "leaky_relu", -0.25)
    assert workload.line.endswith("|e+bias_add_leaky_relu_-0.25")
    assert parse_line(workload.line) == workload
    reference = ReferenceData(workload)
    output = np.empty_like(reference.expected)
    library_call(workload, reference.tensors, output, threads=1)()
    assert reference.mismatch(output) is None
    space = spaces_for(workload, gpu())[0]
    result = run_program(space.program(space.default), workload, reference.tensors)
    assert reference.mismatch(result) is None

    product, tail, constants = unfused(workload)
    operands = [product.reference(reference.tensors), reference.tensors["residual"], *constants]
    result = tail.reference(dict(zip(tail.inputs, map(np.ravel, operands), strict=True)))
    assert reference.mismatch(result.reshape(workload.output_shape)) is None


def test_a_model_fuses_it_unless_another_node_reads_its_steps():
    net = Net()
    x = net.input(1, 8, 6, 6)
    first, second, third = (net.conv(x, 8, filters) for filters in (8, 9, 10))
    shared_gate = net.Sigmoid(third)
    outputs = [
        net.Mul(net.Sigmoid(first), first),
        net.LeakyRelu(second, alpha=0.25),
        net.Mul(third, shared_gate),
        shared_gate,
    ]
    kernels = checked(net.save(*outputs)).counts
    activations = {w.filters: w.epilogue.activation for w in kernels if isinstance(w, Conv2d)}
    assert activations == {8: activation_of("silu"), 9: activation_of("leaky_relu", 0.25), 10: None}


def erf_gelu(net, x, root=2**0.5):
    return net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, root)), 1.0)), 0.5)


def tanh_gelu(net, x):
    inner = net.Mul(net.Add(x, net.Mul(net.Pow(x, 3.0), 0.044715)), 0.7978845608)
    return net.Mul(net.Mul(x, 0.5), net.Add(net.Tanh(inner), 1.0))


SPELLINGS = [
    ("gelu", erf_gelu),
    ("gelu", lambda net, x: net.Gelu(x)),
    ("gelu_tanh", tanh_gelu),
    ("gelu_tanh", lambda net, x: net.Gelu(x, approximate="tanh")),
    ("hardswish", lambda net, x: net.HardSwish(x)),
    ("hardswish", lambda net, x: net.Div(net.Mul(x, net.Clip(net.Add(x, 3.0), 0.0, 6.0)), 6.0)),
    (None, lambda net, x: erf_gelu(net, x, root=1.41)),
    (None, lambda net, x: net.Mul(x, net.Sigmoid(net.Mul(x, 1.702)))),
    (None, lambda net, x: net.Mul(net.Min(x, 1e6), net.HardSigmoid(x, alpha=1 / 6))),
]


def test_a_model_fuses_each_spelling_across_a_reshape_and_nothing_that_is_only_near():
    net = Net()
    x = net.input(6, 8)
    outputs = [
        spell(net, net.Reshape(net.MatMul(x, 4 * net.weights(8, 1 + n)), [2, 3, 1 + n]))
        for n, (_, spell) in enumerate(SPELLINGS)
    ]
    kernels = checked(net.save(*outputs, opset=20)).counts
    found = {w.columns - 1: w.epilogue.activation for w in kernels if isinstance(w, Dense)}
    assert found == {n: name and activation_of(name) for n, (name, _) in enumerate(SPELLINGS)}


def test_a_convolution_over_one_axis_takes_its_bias_and_activation():
    net = Net()
    y = net.Gelu(net.Conv(net.input(2, 5, 9), net.weights(9, 5, 3), net.weights(9), pads=[1, 1]))
    (kernel,) = checked(net.save(y, opset=20)).counts
    assert kernel.epilogue == Epilogue.of(bias=True, activation=activation_of("gelu"))
