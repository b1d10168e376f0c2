"""Checks that the guard covers a model's ranges, and fails faults that show at only some sizes."""

import logging
from pathlib import Path

import numpy as np
import onnx
import pytest

from autosched.backends.registry import CPU
from autosched.compile import model as compiling
from autosched.compile import profile
from autosched.compile.guard.accuracy import AccuracyGuard
from autosched.compile.guard.check import Candidate, Guard
from autosched.compile.guard.sample_file import read_samples
from autosched.compile.memory import refuse_oversized
from autosched.errors import AutoschedError, InputError
from autosched.graph.onnx.file import load_model, ranges_of
from autosched.graph.onnx.importer import to_relax
from autosched.measure.timing import interleave
from autosched.workloads.ranges import TUNED_PLACES, TYPICAL
from autosched.workloads.tensor import BFLOAT16
from tests.compile.support import DB, OUTPUT, pretend_load
from tests.graph import ranged_nets
from tests.graph.ranged_nets import DECODER_RANGES, ENCODER_RANGES
from tests.models import Net


@pytest.fixture(autouse=True)
def short_timings(monkeypatch):
    pretend_load(monkeypatch, busy=False)
    monkeypatch.setattr(profile, "interleave", lambda timers, *_: interleave(timers, 0, 3))


def compiled(path, shapes):
    options = {"strict": False, "check": True, "tune_command": "TUNE"}
    return compiling.compile_onnx(path, OUTPUT, CPU.local_target(), DB, shapes, **options)


def sizes_of(guard):
    return [{d.name: size for d, size in sample.sizes.items()} for sample, _ in guard.samples]


def test_a_product_counts_once_however_many_stand_ins_it_has():
    ranged = compiled(ranged_nets.encoder(), ENCODER_RANGES)
    fixed = compiled(ranged_nets.encoder(), {"batch": 2, "length": 9})
    assert any(kernel.is_smaller_stand_in for kernel in ranged.kernels)
    assert sum(k.count for k in ranged.products) == sum(k.count for k in fixed.products) > 0


def test_the_samples_cover_the_ends_the_tuned_sizes_and_odd_ones():
    model = load_model(ranged_nets.encoder(), ENCODER_RANGES)
    guard = Guard(model, 1)
    checked = [(sizes["batch"], sizes["length"]) for sizes in sizes_of(guard)]
    tuned = {tuple(d.at(place) for d in ranges_of(model)) for place in TUNED_PLACES}
    assert {(1, 1), (3, 1), (1, 20), (3, 20), (3, 7), *tuned} <= set(checked)
    assert guard.timed_inputs["in0"].shape == tuple(d.at(TYPICAL) for d in ranges_of(model))
    assert not guard.untested()


def test_a_decoder_is_checked_and_profiled_with_a_mask_of_the_right_length(caplog):
    path = ranged_nets.decoder()
    checked = sizes_of(Guard(load_model(path, DECODER_RANGES), 1))
    assert all(sizes["total"] == sizes["past"] + sizes["length"] for sizes in checked)
    assert {0, 9} <= {sizes["past"] for sizes in checked}
    check = compiled(path, DECODER_RANGES).check
    assert (check.samples, check.not_checked) == (len(checked), [])
    with caplog.at_level(logging.WARNING):
        assert profile.profile_onnx(path, CPU.local_target(), DB, DECODER_RANGES).model_ms > 0
    assert "length=4, total=9, past=5" in caplog.text


def test_unnamed_axes_that_must_be_equal_are_found():
    net = Net()
    path = net.save(net.Sum(*(net.input(None, None) for _ in range(3))))
    guard = Guard(load_model(path, dict.fromkeys(["in0", "in1", "in2"], "1..4x1..30")), 1)
    shapes = [{array.shape for array in sample.inputs.values()} for sample, _ in guard.samples]
    assert all(len(alike) == 1 for alike in shapes)
    assert {(4, 30)} in shapes


def test_a_model_that_takes_only_even_sizes_is_checked_at_those():
    guard = Guard(load_model(ranged_nets.image_net(1, 3, "h", "w"), {"h": "2..41", "w": 4}), 1)
    assert {2, 20, 40} <= {sizes["h"] for sizes in sizes_of(guard)}
    assert not guard.untested()


def test_a_part_of_a_range_that_the_model_refuses_is_reported():
    guard = Guard(load_model(ranged_nets.encoder(), {"batch": 1, "length": "1..32"}), 1)
    assert guard.untested() == [
        "ONNX Runtime ran the dimension 'length' only from 1 to 16, of its range 1..32"
    ]


def test_a_fault_at_one_size_is_found_and_its_node_blamed(monkeypatch):
    net = Net()
    x = net.Tanh(net.input("n", 4))
    cut = net.Slice(x, [0], [30], [0], name="cut")
    path = net.save(net.Neg(net.Sigmoid(cut)))

    def faulty(path, model):
        changed = onnx.ModelProto.FromString(model.SerializeToString())
        for tensor in changed.graph.initializer:
            if tensor.name == "c1":
                tensor.CopyFrom(onnx.numpy_helper.from_array(np.array([29]), "c1"))
        return to_relax(path, changed)

    monkeypatch.setattr(compiling, "to_relax", faulty)
    with pytest.raises(AutoschedError, match=r"with n=32, .* differ is the Slice node 'cut'"):
        compiled(path, {"n": "1..32"})


def test_large_samples_do_not_hide_a_low_precision_fault_in_a_small_one():
    net = Net()
    path = net.save(net.MatMul(net.input("n", 16), net.weights(16, 64)))
    model = load_model(path, {"n": "1..4000"})
    guard = AccuracyGuard(path, model, 1, [], quantized=False, half=BFLOAT16)

    class OffForOneRow:
        def outputs_for(self, inputs):
            (result,) = guard.reference.run(inputs)
            return [result * np.float32(1.05) if len(result) == 1 else result]

    with pytest.raises(AutoschedError, match=r"with n=1, output .* is clearly worse"):
        guard.check(Candidate(OffForOneRow(), 0, rebuild=None))


def test_real_samples_have_any_size_in_range_and_random_ones_cover_the_rest():
    model = load_model(ranged_nets.encoder(), ENCODER_RANGES)
    file = Path("samples.npz")

    def read(tokens, mask):
        np.savez(file, in0=np.ones(tokens, np.int64), in1=np.ones(mask, np.int64))
        return read_samples(file, model)

    for given, count, shape in [((2, 5), 1, (2, 5)), ((9, 5), 9, (1, 5)), ((4, 3, 7), 4, (3, 7))]:
        samples = read(given, given)
        assert (len(samples), samples[0].inputs["in0"].shape) == (count, shape)
    guard = Guard(model, 1, samples)
    assert guard.timed_inputs is samples[0].inputs
    assert {"batch": 1, "length": 20} in sizes_of(guard)
    with pytest.raises(InputError, match=r"takes \(1\.\.3, 1\.\.20\)"):
        read((1, 21), (1, 21))
    with pytest.raises(InputError, match="'in1' has 6 for length"):
        read((1, 5), (1, 6))


def test_memory_is_counted_at_the_largest_sizes():
    net = Net()
    x = net.input("n", 1)
    path = net.save(net.Add(x, net.Transpose(x)))
    refuse_oversized(path, to_relax(path, load_model(path, {"n": "1..100"})), here=True)
    with pytest.raises(InputError, match="narrow its ranges"):
        refuse_oversized(path, to_relax(path, load_model(path, {"n": "1..2000000"})), here=True)
