"""Loops and recurrent layers run any number of steps, and give what ONNX Runtime gives."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from autosched.compile.build import _allocates_in_branches
from autosched.errors import InputError
from autosched.graph.onnx.converters.looping import CALLS
from experiments.conformance import compiled, difference
from tests.graph.forms import fed, recurrent
from tests.graph.test_ranged_import import Compiled, floats
from tests.models import Net
from tests.support import autosched


def parsed(text):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    onnx.save(model, "model.onnx")
    return Path("model.onnx")


def calls_of(model):
    functions = model.module.functions.values()
    return sorted(int(function.attrs[CALLS]) for function in functions if CALLS in function.attrs)


def test_a_long_layer_is_one_step_that_is_called_many_times():
    onnx.save(recurrent("LSTM", 50_000).model_and_inputs()[0], "model.onnx")
    model = Compiled(Path("model.onnx"), {})
    assert calls_of(model) == [50_000]
    assert not _allocates_in_branches(model.module)
    x = floats(50_000, 2, 4)
    first = model.run(x)
    model.run(-x)  # A second run must not write into the first one's outputs.
    assert difference(first, model.session.run(None, {"x0": x})) is None


@pytest.mark.parametrize("operator", ["LSTM", "GRU"])
def test_the_steps_and_the_batch_may_have_ranges(operator):
    net = Net()
    rows = 32 if operator == "LSTM" else 24
    weights = net.weights(2, rows, 4), net.weights(2, rows, 8), net.weights(2, 2 * rows)
    x, lengths = net.input("steps", "batch", 4), net.input("count", dtype=TensorProto.INT32)
    outputs = getattr(net, operator)(
        x, *weights, lengths, hidden_size=8, direction="bidirectional", outputs=2
    )
    model = Compiled(net.save(*outputs), {"steps": "1..70", "batch": "1..3", "count": "1..3"})
    for steps, lengths in [(1, [1]), (16, [16, 2]), (17, [9]), (70, [70, 0, 33])]:
        model.check(floats(steps, len(lengths), 4), np.int32(lengths))
    with pytest.raises(RuntimeError, match="must be equal"):
        model.run(floats(5, 3, 4), np.int32([5, 5]))


def test_a_layer_whose_batch_comes_first():
    layer = recurrent("LSTM", 5, None, fed(5, 2, 3), fed(5, 2, 3), ways=2, layout=1)
    model, inputs = layer.model_and_inputs()
    onnx.save(model, "model.onnx")
    layer.attributes["layout"] = 0
    swapped = {name: array.swapaxes(0, 1) for name, array in inputs.items()}
    every, hidden, cell = ReferenceEvaluator(layer.model_and_inputs()[0]).run(None, swapped)
    expected = [every.transpose(2, 0, 1, 3), hidden.swapaxes(0, 1), cell.swapaxes(0, 1)]
    assert difference(compiled(Path("model.onnx"))(inputs), expected) is None


COUNTING = """
counting (float[3] in0, int64 in1, bool in2, float in3) => (float[] last, float[] all) {
    last, all = Loop(in1, in2, in0) <body = body (int64 i, bool c, float[3] x) =>
            (bool more, float[3] next, float[3] row) {
        step = Cast<to = 1>(i)
        next = Add(x, in0)
        row = Mul(next, step)
        more = Less(step, in3)
    }>
}"""


def test_a_loop_ends_at_its_count_or_when_its_condition_fails():
    model = Compiled(parsed(COUNTING), {})
    assert not _allocates_in_branches(model.module)
    endless = 2**63 - 1
    for count, starts, bound in [
        (5, True, 99),
        (endless, True, 0),
        (endless, True, 15),
        (endless, True, 16),
        (endless, True, 999),
        (9, False, 99),
        (-1, True, 99),
    ]:
        model.check(floats(3), np.array(count), np.array(starts), np.array(bound, np.float32))


def test_loops_nest_and_check_their_indices():
    path = parsed("""nested (float[4, 2] in0, int64[3] in1) => (float[] last, float[] all)
            <int64 three = {3}, int64 five = {5}, float[2] zeros = {0, 0}> {
        last, all = Loop(three, "", zeros) <body = outer (int64 i, bool c, float[2] x) =>
                (bool c2, float[2] next, float[5, 2] rows) {
            c2 = Identity(c)
            place = Gather(in1, i)
            row = Gather(in0, place)
            next, rows = Loop(five, "", x) <body = inner (int64 j, bool d, float[2] y) =>
                    (bool d2, float[2] sum, float[2] shown) {
                d2 = Identity(d)
                sum = Add(y, row)
                shown = Tanh(sum)
            }>
        }>
    }""")
    model = Compiled(path, {})
    assert calls_of(model) == [3, 15]
    with pytest.raises(RuntimeError, match=r"Gather .* out of range"):
        model.run(floats(4, 2), np.array([0, 4, 1]))
    model.check(floats(4, 2), np.array([0, -1, 1]))


GROWING = """growing (float[1, 2] in0, int64 in1) => (float[] last{more}) <int64 four = {{4}}> {{
    last{rows} = Loop({count}, "", in0) <body = body (int64 i, bool c, float[?, 2] x) =>
            (bool c2, float[?, 2] next{more}) {{
        c2 = Identity(c)
        top = ReduceMax(x)
        row = Add(in0, top)
        next = Concat<axis = 0>(x, row)
        {shown}
    }}>
}}"""


@pytest.mark.parametrize("count", ["in1", "four"])
def test_a_carried_value_may_grow(count):
    model = Compiled(parsed(GROWING.format(count=count, more="", rows="", shown="")), {})
    assert len(calls_of(model)) == (count == "in1")
    for steps in (0, 1, 40):
        model.check(floats(1, 2), np.array(steps))


def test_a_scan_output_may_not_grow():
    text = GROWING.format(count="in1", more=", float[] all", rows=", all", shown="all = Neg(x)")
    with pytest.raises(InputError, match=r"may differ from step to step.* the Loop node"):
        Compiled(parsed(text), {})


def test_a_count_and_a_scan_may_follow_a_size_with_a_range():
    path = parsed("""ranged (float[n, 2] in0) => (float[] all, float[] sums)
            <int64 zero = {0}, float[2] zeros = {0, 0}> {
        shape = Shape(in0)
        count = Gather(shape, zero)
        all = Loop(count, "") <body = rows (int64 i, bool c) => (bool c2, float[2] row) {
            c2 = Identity(c)
            row = Gather(in0, i)
        }>
        last, sums = Scan(zeros, all) <num_scan_inputs = 1,
            body = sums (float[2] x, float[2] y) => (float[2] sum, float[2] shown) {
                sum = Add(x, y)
                shown = Identity(sum)
            }>
    }""")
    model = Compiled(path, {"n": "1..40"})
    for size in (1, 7, 40):
        model.check(floats(size, 2))


def test_the_guard_checks_a_loop_in_float64_which_a_gpu_is_refused():
    path = parsed("""wide (double[20, 3] in0) => (double[] last) <double[3] ones = {1, 1, 1}> {
        last = Scan(ones, in0) <num_scan_inputs = 1,
            body = body (double[3] x, double[3] y) => (double[3] sum) { sum = Add(x, y) }>
    }""")
    assert "The outputs match" in autosched("compile", path).stdout
    refused = autosched("compile", path, "--device", "a100")
    assert (refused.returncode, "float64, which is unsupported on a GPU" in refused.stderr) == (
        2,
        True,
    )
