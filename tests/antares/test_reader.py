"""An expression becomes a workload that means the same, or is refused with the cause."""

import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autosched.errors import InputError
from autosched.workloads.antares.syntax import MalformedError
from autosched.workloads.antares.translation import translate
from autosched.workloads.expression.workload import Expression
from autosched.workloads.kernel_list import read_kernel_list
from autosched.workloads.lines import parse_line
from tests.antares.cases import CASES, CELL, dot, expression, padded, recorded
from tests.antares.evaluation import assert_matches, random_inputs
from tests.support import convolutions

EXAMPLES = int(os.environ.get("AUTOSCHED_TEST_EXPRESSIONS", 200))


def assert_means_the_same(text):
    """Checks the workload's own NumPy reference, and returns the workload."""
    translation, inputs = translate(text), random_inputs(text)
    workload = translation.workload
    assert parse_line(workload.line) == workload
    operands = {
        name: inputs[translation.operands[name]].reshape(tensor.shape)
        for name, tensor in workload.operands.items()
    }
    if isinstance(workload, Expression):
        values = list(map(workload.evaluate(operands).get, workload.outputs))
    else:
        values = [workload.reference(operands), *workload.further_references(operands).values()]
    by_name = dict(zip(translation.results, values, strict=True))
    outputs = translation.outputs.items()
    results = [by_name[name].reshape(t.shape).astype(t.dtype.name) for name, t in outputs]
    assert_matches(results, text, inputs)
    return workload


@pytest.mark.parametrize("name", CASES)
def test_each_form_goes_to_its_template(name):
    text, line = CASES[name]
    read = assert_means_the_same(text).line
    assert read == line if "|" in line else read.startswith(f"{line}|")


def test_every_recorded_expression_is_read():
    requests = recorded()
    workloads = [assert_means_the_same(request["expression"]) for request in requests]
    unfused = (w for w, r in zip(workloads, requests, strict=True) if "fusion" not in r["flags"])
    # Softmax alone has no template on a GPU.
    assert [len(w.stages) for w in unfused if isinstance(w, Expression)] == [3]


@settings(max_examples=EXAMPLES // 2)
@given(convolutions(), st.permutations("NCHW"), st.permutations("FCRS"), st.permutations("NFHW"))
def test_a_convolution_is_read_in_any_order(conv, data, weights, output):
    (top, left, _, _), (height, width) = conv.padding, conv.out_image
    rows = f"H * {conv.stride[0]} + R * {conv.dilation[0]} - {top}"
    columns = f"W * {conv.stride[1]} + S * {conv.dilation[1]} - {left}"
    indices = {"N": "N", "C": "C", "H": rows, "W": columns}
    bounds = padded("x[%s]", rows, columns, conv.image).partition(".when")[2]
    sizes = {"N": conv.batch, "C": 3, "F": 4} | dict(
        zip("HWRS", conv.image + conv.kernel, strict=True)
    )
    text = expression(
        f"output0[{', '.join(output)}] +=! input0[{', '.join(map(indices.get, data))}].when{bounds}"
        f" * input1[{', '.join(weights)}] where H in {height}, W in {width}",
        tuple(map(sizes.get, data)),
        tuple(map(sizes.get, weights)),
    )
    workload = assert_means_the_same(text)
    assert min(height, width) == 1 or not isinstance(workload, Expression)


_AXES = st.sampled_from(["A", "B"])
_INDICES = st.recursive(
    _AXES | st.integers(0, 7).map("const({})".format),
    lambda index: (
        st.builds("({} {} {})".format, index, st.sampled_from("+-"), index)
        | st.builds(
            "({} {} {})".format, index, st.sampled_from(["*", "/", "//", "%"]), st.integers(1, 6)
        )
    ),
    max_leaves=4,
)


def _values(tensors):
    wrapped = st.builds("{}[{} % 4, {} % 6]".format, st.sampled_from(tensors), _INDICES, _INDICES)
    plain = st.sampled_from(tensors).map("{}[A, B]".format)
    numbers = st.sampled_from(["const(2)", "const(0.5)", "const(-1.25)"])
    converted = _INDICES.map("({}).cast(`float32`)".format)

    def bigger(value):
        return st.one_of(
            st.builds("({} {} {})".format, value, st.sampled_from("+-*"), value),
            st.builds("(-{} / 4.0)".format, value),
            st.builds("({} * 1.0).call(`{}`)".format, value, st.sampled_from(["tanh", "abs"])),
            st.builds("({} * 1.0).call(`max`, [{}])".format, value, value),
            st.builds(
                "({} * 1.0).when([A < {}, B >= {}], {} * 1.0)".format,
                value,
                _INDICES,
                _INDICES,
                value,
            ),
        )

    return st.recursive(plain | plain | wrapped | numbers | converted, bigger, max_leaves=5)


@st.composite
def programs(draw):
    tensors, statements = ["input0", "input1"], []
    for number in range(draw(st.integers(0, 3))):
        statements.append(f"mediate{number}[A, B] = {draw(_values(tensors))} where A in 4, B in 6")
        tensors.append(f"mediate{number}")
    start = draw(st.sampled_from(["[A, B] =", "[B, A] =", "[A] +=!", "[B] >=!", "[] <=!"]))
    statements.append(f"output0{start} {draw(_values(tensors))} where A in 4, B in 6")
    return expression("; ".join(statements), (4, 6), (4, 6))


@settings(max_examples=EXAMPLES)
@given(programs())
def test_any_program_keeps_its_meaning(text):
    assert_means_the_same(text)


_PIECES = [
    *"[](),;.`\"'-+*/%=!<>&|~#{}:\\ \0\né\udc80",
    "0",
    "9" * 30,
    "1e999",
    "N",
    "where",
    "=.",
    "input0",
]


@settings(max_examples=5 * EXAMPLES)
@given(st.sampled_from([text for text, _ in CASES.values()]), st.data())
def test_a_damaged_expression_is_read_or_refused(text, data):
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(text)))
        end = start + data.draw(st.integers(0, 4))
        text = text[:start] + data.draw(st.sampled_from(["", *_PIECES])) + text[end:]
    try:
        workload = translate(text).workload
    except InputError as error:
        assert 0 < len(str(error)) < 500
    else:
        assert parse_line(workload.line) == workload


def test_a_hand_written_call_is_read():
    described = (
        '{"a": {"dtype": "float", "shape": [N, 2 * K]}, '
        '"b": {"dtype": "float32", "shape": (K * 2, 3)}}'
    )
    statement = 'f"c[N, M] +=! a[N, K] * b[K, M] where K in {K * 2}"'
    for arguments in (f"{statement}, {described}", f"input_dict={described}, exprss={statement}"):
        text = f"- N, K = 5, 4; einstein_v2({arguments})"
        assert translate(text).workload == parse_line(dot(5, 8, 3))


def test_a_zero_on_the_left_is_an_axis_of_one():
    text = expression("row[0, N] = input0[N]; output0[N, 0] = row[0, N]", (8,))
    assert translate(text).outputs["output0"].shape == (8, 1)


def one(statement):
    return expression(statement, (8,))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (one("output0[N] = input0[N + 1] where N in 8"), "reads input0 from 1 to 8"),
        (one("output0[N] = input0[N + 1]"), "'N' has no extent"),
        (one("output0[] = input0[N]"), "reduce with"),
        (one("output0[N] = input0[N, 0]"), "with 1 indices"),
        (one("output0[N] = input7[N]"), "'input7', which is no input"),
        (one("mediate0[N] = input0[N]; mediate0[N] = mediate0[N]"), "written before"),
        (one("output0[input0[N]] =. input0[N]"), "scatters"),
        (one("output0[N] = input0[N].call(`system`)"), "no function 'system'"),
        (one("output0[N] = input0[N].cast(`float*/`)"), "is unknown"),
        (one("output0[N] = input0[N] / 0"), "divides by zero"),
        (one("output0[N] = input0[N] +"), "cannot read"),
        (expression("output0[N] = input0[N]", ("float32", "N:8")), "fixed whole numbers"),
        (expression("output0[N] = input0[N]", (2**40,)), r"2\^36 elements"),
        ('- input("input0", [4]); output([4], topi=topi.flip(args("input0")))', "TOPI"),
        (one("output0[N] = " + "-" * 200 + "input0[N]"), "nested over 100"),
        (one("output0[N] = " + "(" * 5000 + "input0[N]" + ")" * 5000), "nested over 100"),
        (one("output0[N] = input0[N]" + " + 1" * 10_000), "nested over 100"),
        (one("; ".join(f"t{n}[N] = input0[N]" for n in range(600))), "512 statements"),
    ],
    ids=lambda value: value[:24],
)
def test_what_cannot_be_served_is_refused_and_is_not_malformed(text, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        translate(text)
    assert not isinstance(refusal.value, MalformedError)


@pytest.mark.parametrize("text", ["", "hello", "- einstein_v2('a", "\0", " " * 70_000 + CELL])
def test_text_that_is_no_expression_is_malformed(text):
    with pytest.raises(MalformedError):
        translate(text)


@pytest.mark.parametrize(
    "text",
    [
        "- open('ran', 'w'); " + CELL.removeprefix(" - "),
        "- x = open('ran', 'w'); " + CELL.removeprefix(" - "),
        "- einstein_v2(f\"{open('ran', 'w')}\", {})",
        one("output0[N] = input0[N] + open('ran', 'w').fileno()"),
        one("output0[N] = input0[N].__class__.__init__.__globals__"),
    ],
)
def test_nothing_in_an_expression_is_run(text):
    with pytest.raises(InputError, match="it cannot have"):
        translate(text)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "step", ["t{0}[N] * t{0}[N]", "t{0}[N * N % 8] + t{0}[(N * N + N) % 8]", "t{0}[N * N * N % 8]"]
)
@pytest.mark.parametrize("length", [20, 60])
def test_statements_that_double_each_other_do_not_explode(step, length):
    chain = (f"t{n + 1}[N] = {step.format(n)} where N in 8" for n in range(length))
    product = f"output0[N] +=! t{length}[K] * input1[K, N]"
    text = expression("; ".join(["t0[N] = input0[N]", *chain, product]), (8,), (8, 8))
    try:
        assert parse_line(text).output.size == 8
    except InputError as error:
        assert "over 10,000 characters" in str(error)


def test_expressions_are_lines_of_a_kernel_list():
    lines = [
        "- my model",
        dot(4, 8, 2).replace(" ", "\xa0"),
        "dense_float|i+4_8|w+8_2|o+4_2",
        CELL,
        f"# {CELL}",
    ]
    Path("list.txt").write_text("\r\n".join(lines[1:]), encoding="utf-8-sig")
    assert [kernel.count for kernel in read_kernel_list(Path("list.txt"))] == [2, 1]
    Path("list.txt").write_text("\n".join([lines[0], CELL[:60]]))
    with pytest.raises(InputError, match=r"list\.txt, line 2: cannot read"):
        read_kernel_list(Path("list.txt"))
