"""Checks Relax operators on inputs that are hard to get right, against NumPy in float64."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

from autosched.backends.cpu.threads import use_threads
from autosched.backends.registry import CPU
from autosched.compile.build import build_model
from autosched.compile.rewrite import Rewriter
from autosched.devices.host import local_machine
from autosched.graph.builder import GraphBuilder
from autosched.graph.nodes import Value
from autosched.graph.operators import READERS, Call
from autosched.lookup.choose import Lookup
from autosched.workloads.lines import parse_line
from autosched.workloads.tensor import FLOAT32


def run(compute, *arrays, generic=False):
    """Returns the result, and fails unless TVM's own functions are used just if `generic`."""
    builder, machine = relax.BlockBuilder(), local_machine(None)
    inputs = [relax.Var("x", relax.TensorType(x.shape, str(x.dtype))) for x in arrays]
    with builder.function("main", inputs):
        builder.emit_func_output(builder.emit(compute(*inputs)))
    lookup = Lookup(None, machine)
    rewritten = Rewriter(builder.get(), lookup).rewrite(lookup.choose)
    assert bool(rewritten.generic) == generic
    use_threads(machine.threads)
    main = relax.VirtualMachine(
        build_model(rewritten.module, CPU.model_builder(machine)), tvm.cpu()
    )["main"]
    return main(*map(tvm.runtime.tensor, arrays)).numpy()


def noise(*shape, mean=0.0):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) + np.float32(mean)


def standardized(x, axes):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


@pytest.mark.parametrize("channels", [3, 4])
def test_the_variance_of_a_large_bright_image(channels):
    x = noise(1, channels, 720, 1280, mean=1000)
    result = run(lambda x: op.variance(x, [2, 3]), x)
    np.testing.assert_allclose(result, x.astype(np.float64).var((2, 3)), rtol=2e-6)


def test_deviation_and_minimum():
    x = noise(3, 50, 7)
    np.testing.assert_allclose(run(lambda x: op.std(x, [0, -1]), x), x.std((0, 2)), rtol=2e-6)
    x[0, :, 0], x[1, 7, 1] = np.inf, np.nan
    np.testing.assert_array_equal(run(lambda x: op.min(x, 1), x), x.min(1))


def test_instance_norm_and_group_norm():
    x, gain, shift = np.maximum(noise(2, 6, 300, 400), 0), noise(6), noise(6, mean=2)
    by_group = standardized(x.reshape(2, 2, -1), 2).reshape(x.shape)
    for compute, plain in (
        (lambda *xs: op.nn.instance_norm(*xs, 1, [2, 3]), standardized(x, (2, 3))),
        (lambda *xs: op.nn.group_norm(*xs, 2, 1, [2, 3]), by_group),
    ):
        expected = plain * gain[:, None, None] + shift[:, None, None]
        np.testing.assert_allclose(run(compute, x, gain, shift), expected, atol=1e-5)


def test_norms_over_a_middle_axis():
    x, gain, shift = noise(2, 500, 3, mean=3), noise(500), noise(500, mean=1)
    result = run(lambda *xs: op.nn.layer_norm(*xs, [1]), x, gain, shift)
    expected = standardized(x, 1) * gain[:, None] + shift[:, None]
    np.testing.assert_allclose(result, expected, atol=1e-5)
    result = run(lambda *xs: op.nn.rms_norm(*xs, [1]), x, gain)
    expected = x / np.sqrt((x.astype(np.float64) ** 2).mean(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(result, expected * gain[:, None], atol=1e-5)


def test_log_softmax_over_a_long_masked_row():
    x = noise(2, 500_000) / 100
    x[0, :9] = -np.inf
    expected = x - np.log(np.exp(x.astype(np.float64)).sum(1, keepdims=True))
    np.testing.assert_allclose(run(op.nn.log_softmax, x), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("left", "right"), [((2_000_003,), (2_000_003,)), ((2, 1, 3, 70_144), (2, 70_144, 2))]
)
def test_a_very_deep_product(left, right):
    a, b = noise(*left, mean=9), noise(*right, mean=5)
    np.testing.assert_allclose(run(op.matmul, a, b), a.astype(np.float64) @ b, rtol=2e-6)


def test_long_sums_that_no_template_serves():
    x = noise(1, 2, 50, 70, 90, mean=200) / 1000 + np.float32(200.5)
    result = run(lambda x: op.nn.avg_pool3d(x, (50, 70, 89)), x)
    windows = [x[..., at : at + 89].astype(np.float64).mean((2, 3, 4)) for at in (0, 1)]
    np.testing.assert_allclose(result.reshape(2, 2), np.concatenate(windows).T, rtol=5e-6)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_tvms_own_max_and_min_keep_nan(dtype):
    a, b = np.array([[np.nan, 1, 2, -np.inf], [1, np.nan, -3, np.inf]], dtype)
    result = run(lambda a, b: op.concat([op.maximum(a, b), op.minimum(a, b)]), a, b, generic=True)
    np.testing.assert_array_equal(result, [*np.maximum(a, b), *np.minimum(a, b)])


def test_an_infinite_scale_is_not_folded_into_the_weights():
    x, weights = noise(3, 8), noise(8, 5)
    result = run(lambda x: op.matmul(x, relax.const(weights)) * relax.const(np.float32("inf")), x)
    np.testing.assert_array_equal(result, x @ weights * np.inf)


def test_a_concat_of_thousands_has_lines_that_can_be_read_back():
    graph, parts = GraphBuilder(), [Value((2, 3), FLOAT32) for _ in range(2500)]
    attrs = op.concat([relax.const(noise(2, 3))], axis=-1).attrs
    call = Call(graph, parts, [], attrs, (2, 7500), FLOAT32)
    assert READERS["relax.concat"](call).shape == (2, 7500)
    assert all(parse_line(node.workload.line) == node.workload for node in graph.nodes)
    assert [value for node in graph.nodes[:-1] for value in node.inputs] == parts
