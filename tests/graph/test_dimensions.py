import onnx
import pytest

from autosched.cli.options import parse_shapes
from autosched.commands.inputs import read_export_input, read_input
from autosched.db.inputs import shapes_text
from autosched.errors import InputError
from autosched.graph.onnx.dimensions import input_shapes
from autosched.graph.onnx.file import load_model, ranges_of
from autosched.workloads.ranges import Dimension
from tests.graph import ranged_nets
from tests.models import Net
from tests.support import gpu


def model_of(*shapes):
    net = Net()
    return net.save(*(net.Relu(net.input(*shape)) for shape in shapes))


def spelled(path, shapes):
    return ["x".join(map(str, shape)) for shape in input_shapes(load_model(path, shapes)).values()]


def test_every_form_has_one_spelling_that_the_flag_reads_back():
    shapes = {"b": range(1, 9), "a": "0 .. 5", "x": (range(1, 3), 3, "4..4"), "c": range(2, 3)}
    text = shapes_text(shapes | {"d": 0})
    assert text == "a=0..5 b=1..8 c=2 d=0..0 x=1..2x3x4"
    assert shapes_text(parse_shapes(text.split())) == text


@pytest.mark.parametrize("flag", ["n=1..", "n=..8", "n=1...8", "n=-1..8", "n=1-8", "=1..8", "n=0"])
def test_a_bad_flag_is_told_the_forms(flag):
    with pytest.raises(InputError, match=r"cannot read --shape .* length=1\.\.512"):
        parse_shapes([flag])


@pytest.mark.parametrize("given", ["8..1", range(1, 9, 2), range(3, 3), range(-1, 3), 1.5, None])
def test_a_bad_range_is_refused(given):
    with pytest.raises(InputError, match=r"cannot read the shape .* of 'n'"):
        load_model(model_of(["n"]), {"n": given})


def test_ranges_mix_with_fixed_sizes_and_name_the_unnamed_axes():
    path = model_of([None, 3, "side"], ["side", "n"])
    model = load_model(path, {"in0": "1..8x3x2..9", "n": "5..5"})
    assert ranges_of(model) == [Dimension("in0_0", 1, 8), Dimension("side", 2, 9)]
    with pytest.raises(InputError, match=r"gives 'side' both 2\.\.9 and 4"):
        load_model(path, {"in0": "1x3x2..9", "in1": "4x4"})
    with pytest.raises(InputError, match=r"must have the form \?x3x\?"):
        load_model(path, {"in0": "1x1..3x2"})


def test_a_formula_follows_from_its_parts_or_takes_its_own_range():
    path = model_of(["past"], ["past + 2 * n"], ["n"])
    assert spelled(path, {"past": "0..7", "n": 3}) == ["past", "6+past", "3"]
    assert spelled(path, {"past": 1, "n": 3}) == ["1", "7", "3"]
    assert spelled(path, {"past": 1, "n": 3, "past + 2 * n": "1..4"})[1] == "past + 2 * n"
    with pytest.raises(InputError, match=r"dimensions: 'n'\. .* may be a range"):
        load_model(path, {"past": 1})
    alone = load_model(model_of(["past + 1"]), {"past": "0..7"})
    assert ranges_of(alone) == [Dimension("past + 1", 1, 8)]


@pytest.mark.parametrize("name", ["n + len('ab')", "n ** 2", "n // 2", "n +"])
def test_only_plain_arithmetic_follows_from_its_parts(name):
    with pytest.raises(InputError, match="has dynamic dimensions"):
        load_model(model_of(["n"], [name]), {"n": "1..4"})


def test_the_ranges_that_a_file_comes_with_are_ignored():
    path = model_of(["n"])
    onnx.save(load_model(path, {"n": "1..8"}), path)
    assert ranges_of(load_model(path, {"n": 2})) == []
    assert ranges_of(load_model(path, {"n": "2..3"})) == [Dimension("n", 2, 3)]
    with pytest.raises(InputError, match="has dynamic dimensions"):
        load_model(path, {})


def test_what_needs_fixed_sizes_refuses_a_range():
    path, shapes = ranged_nets.encoder(), ranged_nets.ENCODER_RANGES
    with pytest.raises(InputError, match="--nnfusion needs fixed sizes"):
        read_input(path, shapes, gpu(), nnfusion=True)
    with pytest.raises(InputError, match="export needs fixed sizes"):
        read_export_input(path, shapes, gpu(), nnfusion=False)
