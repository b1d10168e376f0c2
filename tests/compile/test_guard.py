"""The guard judges a library that was built from another model than the one it is given."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from autosched.compile.guard import Reference, random_inputs
from autosched.compile.guard.check import Candidate, Guard
from autosched.compile.guard.comparison import relative_errors
from autosched.compile.guard.sample import Sample
from autosched.errors import AutoschedError, InputError
from autosched.graph.onnx.file import load_model
from tests.compile.support import if_node
from tests.models import Net


def model_of(net, *outputs):
    model = load_model(net.save(*outputs), {})
    for output in model.graph.output:
        output.ClearField("type")
    return model


def with_fault(model):
    """Returns the model with every Sin as a Cos."""
    text = model.SerializeToString()
    return onnx.load_from_string(text.replace(b"\x03Sin", b"\x03Cos"))


class Library:
    """Stands in for a built model."""

    def __init__(self, model, change=lambda outputs, inputs: outputs):
        self._reference, self._change = Reference(model, 1), change

    def outputs_for(self, inputs):
        return self._change(self._reference.run(inputs), inputs)


def check(model, library=None, samples=()):
    def rebuild(part, inputs):
        return Library(with_fault(part)).outputs_for(inputs)

    candidate = Candidate(library or Library(with_fault(model)), 1e-4, rebuild)
    real = [Sample("a real sample", inputs, is_real=True) for inputs in samples]
    return Guard(model, 1, real).check(candidate)[0]


@pytest.mark.parametrize("domain", ["Log", "Sqrt", "Acosh", "Asin", "Atanh"])
def test_a_fault_behind_a_narrow_domain_is_found_and_named(domain):
    net = Net()
    x = net.conv(getattr(net, domain)(net.input(1, 8, 6, 6)), 8, 4)
    model = model_of(net, net.Tanh(net.Neg(net.Sin(x, name="/head/wave"))))
    with pytest.raises(AutoschedError, match=r"first to differ is the Sin node '/head/wave'"):
        check(model)
    assert check(model, Library(model)).not_checked == []


def test_an_output_that_is_never_finite_proves_nothing():
    net = Net()
    nan = net.Log(net.Sub(-1.0, net.Abs(net.input(9))))
    result = check(model_of(net, y := net.Sin(nan)))
    assert (result.values, result.not_checked) == (0, [f"output {y!r} was never finite"])


def test_an_output_that_never_moves_is_named():
    net = Net()
    result = check(model_of(net, y := net.Greater(net.Sin(net.input(9)), 5.0)))
    assert result.not_checked == [f"output {y!r} was False everywhere, on every input"]


@pytest.mark.parametrize("mask", [-100.0, -1e4, -1e9, -3e38, -np.inf, 1e9])
@pytest.mark.parametrize("masked", [1, 95])
def test_masks_do_not_set_the_tolerance(mask, masked):
    net = Net()
    bias = np.where(np.arange(100) < masked, mask, 0).astype(np.float32)
    model = model_of(net, net.Add(net.input(100), bias))
    with pytest.raises(AutoschedError, match=f"{100 - masked} of 100 values differ"):
        check(model, Library(model, lambda outputs, _: [outputs[0] + np.float32(2e-3)]))


def test_a_mask_of_zeros_and_huge_values_is_judged_at_its_zeros():
    expected = np.array([0, -1e9, -1e9], np.float32)
    assert relative_errors(expected + np.float32(0.5), expected).tolist() == [0.5, 0, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: y.astype(np.float64), r"float64 of shape \(9,\) where float32"),
        (lambda y: y[None], r"shape \(1, 9\) where float32 of shape \(9,\)"),
        (np.nan_to_num, "is 0.0 where nan is right"),
        (lambda y: np.where(y == y.max(), np.float32("inf"), y), "is inf where"),
    ],
)
def test_forms_and_special_values_must_be_the_same(change, message):
    net = Net()
    model = model_of(net, net.Sqrt(net.input(9)))
    with pytest.raises(AutoschedError, match=message):
        check(model, Library(model, lambda outputs, _: [change(outputs[0])]))


def test_large_integers_are_exact():
    net = Net()
    model = model_of(net, net.Add(net.input(9, dtype=TensorProto.INT64), 2**60))
    with pytest.raises(AutoschedError, match="9 of 9 values differ"):
        check(model, Library(model, lambda outputs, _: [outputs[0] + 1]))


def test_a_model_that_tests_for_infinities_is_given_some():
    net = Net()
    x = net.input(9)
    model = model_of(net, net.Where(net.IsInf(x), -1e4, x))
    unsigned = Library(model, lambda y, x: [np.where(x["in0"] == np.inf, -y[0], y[0])])
    with pytest.raises(AutoschedError, match="on inputs that are not all finite"):
        check(model, unsigned)


@pytest.mark.parametrize("operator", ["Floor", "Round", "Greater", "ArgMax", "TopK", "Floor+Conv"])
def test_rounding_at_a_tie_or_a_boundary_fails_no_right_library(operator):
    def built(weights):
        net = Net()
        x = net.Conv(net.input(1, 4, 64, 64), weights)
        ends = {
            "Greater": lambda: net.Greater(x, 1000.0),
            "ArgMax": lambda: net.ArgMax(x, axis=1),
            "TopK": lambda: net.TopK(x, [2], axis=1, outputs=2)[1],
            "Floor+Conv": lambda: net.conv(net.Floor(x), 8, 2),
        }
        return model_of(net, ends.get(operator, lambda: getattr(net, operator)(x))())

    rng = np.random.default_rng(0)
    weights = np.full((8, 4, 1, 1), 125, np.float32)
    rounded = (weights * (1 + 5e-6 * rng.standard_normal(weights.shape))).astype(np.float32)
    sample = {"in0": (2 + 1e-3 * rng.standard_normal((1, 4, 64, 64))).astype(np.float32)}
    (gap,) = check(built(weights), Library(built(rounded)), [sample]).not_checked[-1:]
    assert "differ where rounding decides" in gap


@pytest.mark.parametrize("operator", ["Floor", "ArgMax"])
def test_a_wrong_choice_away_from_any_tie_fails(operator):
    net = Net()
    model = model_of(net, getattr(net, operator)(net.Sin(net.input(4, 50))))
    with pytest.raises(AutoschedError, match="the Sin node that writes 't0_0'"):
        check(model)


def test_a_tie_that_no_rounding_touches_must_be_broken_as_onnx_says():
    net = Net()
    model = model_of(net, net.ArgMax(net.Relu(net.input(2, 50))))
    last = Library(model, lambda _, x: [1 - np.maximum(x["in0"], 0)[::-1].argmax(0)[None]])
    with pytest.raises(AutoschedError, match="is 1 where 0 is right"):
        check(model, last)


def test_a_long_sum_may_be_nearer_the_truth_than_onnx_runtime_but_not_farther():
    net = Net()
    model = model_of(net, net.Neg(net.GlobalAveragePool(net.input(1, 1, 1080, 1920))))
    bright = [{"in0": np.full((1, 1, 1080, 1920), 200.7, np.float32)}]

    def giving(mean):
        return Library(model, lambda outputs, _: [np.full_like(outputs[0], -mean)])

    assert check(model, giving(200.7), bright).used_float64
    with pytest.raises(AutoschedError, match="does not match"):
        check(model, giving(190), bright)


def test_a_nan_that_onnx_gives_no_rule_for_sets_its_sample_aside():
    net = Net()
    model = model_of(net, net.conv(net.Log(net.input(1, 1, 4, 4)), 1, 1, size=1))

    def spread(outputs, _):  # It spreads a NaN, as a Winograd kernel does.
        return [outputs[0] + 0 * outputs[0].sum()]

    result = check(model, Library(model, spread))
    assert result.samples == 2
    assert "a NaN reaches the Conv node" in result.not_checked[0]
    assert check(model, Library(model, spread), [random_inputs(model)]).values == 0


@pytest.mark.parametrize("kind", ["equal", "greater", "flag", "mean", "nested"])
def test_inputs_are_found_for_each_branch(kind):
    net = Net()
    x, rate = net.input(20), net.input(dtype=TensorProto.INT64)
    flag = net.input(dtype=TensorProto.BOOL)

    def wrong():
        return net.Neg(net.Sin(x, name="wave"))

    def inner():
        return if_node(net, "inner", net.And(flag, net.Less(rate, -70)), wrong, lambda: net.Abs(x))

    conditions = {
        "equal": lambda: net.Equal(rate, 16000),
        "greater": lambda: net.Greater(rate, 16000),
        "flag": lambda: flag,
        "mean": lambda: net.Less(net.ReduceMean(x, keepdims=0), -50.0),
        "nested": lambda: net.Less(rate, -20),
    }
    then = inner if kind == "nested" else wrong
    model = model_of(net, if_node(net, "outer", conditions[kind](), then, lambda: net.Relu(x)))
    assert check(model, Library(model)).not_checked == []
    with pytest.raises(AutoschedError, match="first to differ is the Sin node 'wave'"):
        check(model)


def test_a_branch_that_no_input_takes_is_named_unless_none_could():
    net = Net()
    x, rate = net.input(20), net.input(dtype=TensorProto.INT64)
    sides = lambda: net.Sin(x), lambda: net.Relu(x)
    rare = if_node(net, "rare", net.Equal(net.Mul(rate, rate), 977**2), *sides)
    fixed = if_node(net, "fixed", net.Equal(net.Size(x), 7), *sides)
    result = check(model_of(net, rare, fixed))
    assert result.not_checked == ["no input took the then_branch of the If node 'rare'"]


def test_tokens_cover_their_table_and_nothing_is_masked_while_timing():
    net = Net()
    tokens, mask = (net.input(1, 128, dtype=TensorProto.INT64) for _ in range(2))
    net.inputs[1].name = mask = "attention_mask"
    model = model_of(net, net.Gather(net.weights(500, 2), tokens), net.Identity(mask))
    inputs = Guard(model, 1).timed_inputs
    assert 0 <= inputs[tokens].min() < 50 < 450 < inputs[tokens].max() < 500
    assert inputs[mask].all()
    with pytest.raises(AutoschedError, match="does not match"):
        check(model, Library(model, lambda y, _: [y[0], np.ones_like(y[1])]))


def test_inputs_that_onnx_runtime_refuses_are_skipped_or_named():
    def shifted(by):
        net = Net()
        tokens = net.Add(net.input(30, dtype=TensorProto.INT64), by)
        return model_of(net, net.Gather(net.weights(10, 2), tokens))

    assert check(shifted(8)).samples == 4
    with pytest.raises(AutoschedError, match="pass real ones with --inputs"):
        check(shifted(99))
    assert check(shifted(99), samples=[{"in0": np.full(30, -95)}]).inputs == "real"
    with pytest.raises(InputError, match="cannot run the model on a real sample"):
        check(shifted(99), samples=[{"in0": np.full(30, 5)}])


def test_a_library_that_fails_to_run_is_named_with_the_sample():
    net = Net()
    model = model_of(net, net.Relu(net.input(3)))
    with pytest.raises(
        AutoschedError, match=r"fails on signed random inputs, .*: division by zero"
    ):
        check(model, Library(model, lambda *_: 1 / 0))
