"""Each operator form compiles to what ONNX Runtime computes, or is refused by its node's name."""

import random
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.backend.test.case.node import collect_testcases

from autosched.errors import InputError
from autosched.graph.extract import extract_kernels
from autosched.graph.onnx import forms as onnx_forms
from autosched.graph.onnx.converters import CONVERTERS
from autosched.graph.onnx.walk import all_nodes
from autosched.system.onnx_runtime import open_session
from experiments import conformance
from experiments.conformance import REFUSED, RIGHT, Case, compiled, difference, judge
from experiments.figures.conformance import operator_rows
from tests.graph.forms import FORMS, MICROSOFT, f32, fed, floats, form, given, recurrent
from tests.models import Net, residual_net
from tests.support import MACHINE, ROOT, autosched

SAMPLED_CASES = 60


def saved(model):
    onnx.save(model, "model.onnx")
    return Path("model.onnx")


@pytest.mark.parametrize("case", FORMS, ids=str)
def test_forms_that_onnx_has_no_case_for(case):
    model, inputs = case.model_and_inputs()
    expected = open_session(model.SerializeToString(), 1).run(None, inputs)
    assert difference(compiled(saved(model))(inputs), expected) is None


def test_a_sample_of_onnx_own_cases_and_the_table_of_forms():
    with warnings.catch_warnings(action="ignore"):
        cases = list(conformance.cases_of(collect_testcases(None)))
    single = [case for case in cases if len(case.model.graph.node) == 1]
    judged = {case.name: judge(case) for case in random.Random(0).sample(single, SAMPLED_CASES)}
    outcomes = {name: outcome for name, outcome in judged.items() if outcome}
    assert {n: o for n, o in outcomes.items() if o[0] not in (RIGHT, REFUSED)} == {}
    assert sum(outcome == RIGHT for outcome, _ in outcomes.values()) > SAMPLED_CASES / 3

    # Nothing is let through that no case has.
    tested = set()
    for model in [case.model for case in cases] + [f.model_and_inputs()[0] for f in FORMS]:
        for node in all_nodes(model.graph):
            names = ["", *(attribute.name for attribute in node.attribute)]
            tested |= {(onnx_forms.operator_of(node), name) for name in names}
    listed = {
        (operator, name)
        for operator, names in onnx_forms.FORMS.items()
        for name in ["", *names.split()]
        if "=" not in name
    }
    assert listed - tested == set()


def test_the_judge_notices_a_wrong_library_and_outlives_a_crash(monkeypatch):
    model, inputs = form("Relu", given([-1, 2], np.float32)).model_and_inputs()
    case = Case("relu", model, inputs, [f32([0, 2])])
    monkeypatch.setitem(CONVERTERS, "Relu", lambda node: node.inputs[0])
    assert judge(case)[0] == conformance.WRONG
    monkeypatch.setattr(conformance, "judge", lambda case: case or conformance.sys.exit(3))
    outcomes = list(conformance.judged_apart(["first", None, "third"]))
    assert outcomes == ["first", (conformance.CRASHED, "exit status 3"), "third"]


def test_the_usual_cases_have_plain_tensors_and_one_input():
    def case(name, example):
        model, inputs = example.model_and_inputs()
        model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
        return Case(name, model, inputs, [])

    cases = [
        case("two inputs", form("Add", fed(1), fed(1))),
        case("weights", form("Add", fed(1), floats(1))),
        case("doubles", form("Add", given([1.0]), [1.0])),
        case("add_expanded", form("Add", fed(1), floats(1))),
        case("complex", form("Identity", given([1j]))),
        case("not judged", form("Relu", fed(1))),
    ]
    outcomes = dict.fromkeys((each.name for each in cases[:-1]), RIGHT) | {"doubles": REFUSED}
    result = conformance.summary(cases, outcomes)
    assert (result["counts"][RIGHT], result["usual"][RIGHT], result["usual"][REFUSED]) == (4, 2, 1)
    (row,) = operator_rows([result])
    assert list(row.values()) == ["some", "Add (1 of 2)"]


def test_the_docs_list_every_operator():
    page = (ROOT / "docs" / "operators.md").read_text()
    section = page.split("## Supported operators")[1].split("##")[0]
    listed = {operator.removeprefix(f"{MICROSOFT}.") for operator in onnx_forms.FORMS}
    assert listed - set(re.findall(r"\w+", section)) == set()
    assert set(CONVERTERS) <= set(onnx_forms.FORMS)


REFUSALS = [
    (form("Det", fed(2, 2)), "unsupported operator Det"),
    (recurrent("RNN", 2, activations=["Affine"], activation_alpha=[1.0]), "no activation_beta"),
    (form("DFT", fed(1, 5000, 1)), "more than 4096 points"),
    (form("TopK", fed(4), [2], sorted=0, outputs=2), "sorted=0"),
    (form("TopK", fed(4), given([2]), outputs=2), "TopK"),
    (form("Dropout", fed(4), f32(0.5), np.bool_(True)), "training mode"),
    (form("Resize", fed(4), None, given([2], np.float32)), "'x2' must be a constant"),
    (form("Resize", given([[1, 9]], np.uint8), None, f32([1, 2]), mode="linear"), "uint8"),
    (form("Cast", fed(4), to=TensorProto.STRING), "dtype string"),
    (form("Gather", fed(4), [1, 4]), "out of range"),
    (form("GatherElements", fed(2, 2), given([[0], [0], [0]]), axis=1), "larger than its data"),
    (form("ConstantOfShape", [10**5, 10**5]), "limit of 2 GiB"),
]


@pytest.mark.parametrize(("case", "cause"), REFUSALS, ids=[cause for _, cause in REFUSALS])
def test_a_refusal_names_the_node_and_the_cause(case, cause, capfd):
    with pytest.raises(InputError, match=f"{cause}.* node 'it'"):
        compiled(saved(case.model_and_inputs()[0]))
    assert capfd.readouterr() == ("", "")


def test_what_has_no_kernel_for_a_gpu_is_refused_there():
    model, _ = form("NonMaxSuppression", fed(1, 3, 4), fed(1, 1, 3), [2]).model_and_inputs()
    refused = autosched("compile", saved(model), "--device", "a100")
    assert refused.returncode == 2
    assert "NonMaxSuppression on a GPU, in the NonMaxSuppression node 'it'" in refused.stderr


def test_a_converter_of_tvm_that_gives_another_shape_is_refused(monkeypatch):
    monkeypatch.delitem(CONVERTERS, "ConvTranspose")
    case = form("ConvTranspose", fed(1, 1, 5), floats(1, 1, 4), strides=[2], output_shape=[10])
    with pytest.raises(InputError, match=r"shape \(1, 1, 12\), and not \(1, 1, 10\)"):
        compiled(saved(case.model_and_inputs()[0]))


REGION = given([[0, 0, 1, 1]], np.float32)
FAILING_RUNS = [
    (form("Gather", floats(10, 4), given([0, 9])), "x1", [[0, 10], [-11, 0], [0, 2**40]]),
    (form("GatherElements", fed(2, 3), given([[1, 0]])), "x1", [[[2, 0]]]),
    (form("GatherND", fed(2, 3), given([[1, 2]])), "x1", [[[2, 1]], [[0, -4]]]),
    (form("ScatterElements", fed(3), given([2]), fed(1)), "x1", [[3], [-(2**40)]]),
    (form("ScatterND", fed(2, 3), given([[1]]), fed(1, 3)), "x1", [[[2**33]]]),
    (form("MaxUnpool", fed(1, 1, 1), given([[[1]]]), kernel_shape=[2]), "x1", [[[[2]]]]),
    (form("RoiAlign", fed(2, 1, 3, 3), REGION, given([1])), "x2", [[2], [-1]]),
    (recurrent("GRU", 2, given([1, 2], "i")), "x4", [[3, 0], [-1, 2]]),
    (form("ReverseSequence", fed(3, 2), given([3, 1])), "x1", [[4, 1], [-(2**63), 0]]),
    (form("TensorScatter", fed(1, 4, 2), fed(1, 2, 2), given([2]), opset=24), "x2", [[3], [-1]]),
    (
        form("RotaryEmbedding", fed(1, 1, 1, 2), *floats(2, 3, 1), given([[2]]), opset=23),
        "x3",
        [[[3]]],
    ),
    (form("Div", given([-(2**63)]), given([2])), "x1", [[0]]),
    (form("Mod", given([5], np.uint8), given([2], np.uint8)), "x1", [[0]]),
    (form("Dropout", fed(2), f32(0.5), given(False)), "x2", [True]),
    (form("Reshape", fed(2, 3), given([3, 2])), "x1", [[2, 2], [-2, -3]]),
    (form("Squeeze", fed(1, 3), given([0])), "x1", [[1], [2]]),
    (form("Expand", fed(2, 3), given([2, 3])), "x1", [[4, 3]]),
    (form("Slice", fed(4), given([0]), given([4]), given([0]), given([2])), "x4", [[0]]),
]


@pytest.mark.parametrize(("case", "name", "bad"), FAILING_RUNS, ids=lambda x: str(x)[:20])
def test_a_bad_index_is_an_error_and_the_next_run_is_right(case, name, bad):
    model, inputs = case.model_and_inputs()
    run = compiled(saved(model))
    for values in bad:
        with pytest.raises(RuntimeError, match=f"the {case.operator} node 'it'"):
            run(inputs | {name: np.array(values, inputs[name].dtype)})
    expected = open_session(model.SerializeToString(), 1).run(None, inputs)
    assert difference(run(inputs), expected) is None


def test_the_lowest_integer_over_minus_one_does_not_trap():
    model, inputs = form("Div", given([-(2**63), 7]), given([-1, -1])).model_and_inputs()
    assert compiled(saved(model))(inputs)[0].numpy().tolist() == [-(2**63), -7]


def test_only_the_branch_that_is_taken_runs():
    net = Net()
    x, index = net.input(3, 16), net.input(dtype=TensorProto.INT64)

    def branch(*nodes):
        return helper.make_graph(nodes, "branch", [], [onnx.ValueInfoProto(name="result")])

    doubled = net.Add(x, x)
    chosen = net.If(
        net.Less(index, np.int64(4)),
        then_branch=branch(
            helper.make_node("Gather", [doubled, index], ["row"]),
            helper.make_node("Tanh", ["row"], ["result"]),
        ),
        else_branch=branch(helper.make_node("ReduceMax", [x], ["result"], axes=[0], keepdims=0)),
    )
    run, values = compiled(net.save(net.Neg(chosen), opset=17)), floats(3, 16)
    for row, expected in ((1, np.tanh(2 * values[1])), (9, values.max(axis=0))):
        assert difference(run({x: values, index: np.array(row)}), [-expected]) is None
    with pytest.raises(RuntimeError, match="index is out of range"):
        run({x: values, index: np.array(3)})


def test_sizes_that_only_a_run_can_tell():
    net = Net()
    x = net.input(6, 4)
    rows = net.Squeeze(net.NonZero(net.Greater(net.ReduceSum(x, [1], keepdims=0), 0.0)), [0])
    kept = net.Gather(x, rows)
    count = net.Unsqueeze(net.Gather(net.Shape(kept), np.int64(0)), [0])
    halves = net.Reshape(kept, net.Concat(count, [2, 2], axis=0))
    path, inputs = (
        net.save(net.Add(net.ReduceMean(halves, [1], keepdims=0), 1.0)),
        {x: floats(6, 4)},
    )
    assert difference(compiled(path)(inputs), open_session(str(path), 1).run(None, inputs)) is None


def test_an_opset_too_old_for_onnx_runtime():
    model, inputs = form("Add", fed(2, 3), f32([1, 2, 3]), broadcast=1, opset=6).model_and_inputs()
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    assert difference(compiled(saved(model))(inputs), [inputs["x0"] + f32([1, 2, 3])]) is None


def test_weights_over_the_limit_are_refused_before_they_are_read():
    model, _ = form("Gather", floats(1, 1), given([0])).model_and_inputs()
    (table,) = model.graph.initializer
    table.dims[:] = [550_000, 1024]
    onnx.external_data_helper.set_external_data(table, "absent.bin")
    table.ClearField("raw_data")
    with pytest.raises(InputError, match="over the limit of 2 GiB"):
        compiled(saved(model))


def test_each_kernel_knows_the_nodes_that_it_serves():
    model = onnx.load(residual_net())
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}{number}"
    stem, pool, block, mean, dense = (k.nodes for k in extract_kernels(saved(model), {}, MACHINE))
    assert (stem, pool) == (("Conv0", "BatchNormalization1", "Relu2"), ("MaxPool3",))
    assert block == tuple(node.name for node in model.graph.node[4:12])
    assert (mean, dense[-1]) == (("GlobalAveragePool12",), "Gemm14")
