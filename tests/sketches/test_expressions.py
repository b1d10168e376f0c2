"""A function reads as one line, which holds all of it and runs no code."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tvm import s_tir, te, tirx, topi

from autosched.errors import AutoschedError, InputError
from autosched.measure.reference import ReferenceData
from autosched.sketches.function import prim_func
from autosched.sketches.reader import read_function
from autosched.workloads.expression.terms import INFIX, INTRINSICS, Call, Index, Load, Stage
from autosched.workloads.expression.workload import Expression
from autosched.workloads.lines import parse_line
from autosched.workloads.tensor import FLOAT32, Tensor
from tests.sketches.operators import OPERATORS, distance, function

DISTANCE = (
    "expression|x0+float32_24_12|x1+float32_16_12|t0+float32_24_16|y0+float32_24_16"
    "|f+t0=sum(fabs(x0[i0,k0]-x1[i1,k0]),k0=12);y0=sqrt(t0[i0,i1])"
)


def line_of(formula):
    return f"expression|x0+float32_4_4|y0+float32_4|f+{formula}"


@pytest.mark.parametrize("name", OPERATORS)
def test_a_line_means_what_its_function_does(name):
    reading = read_function(function(name))
    expression = parse_line(reading.expression.line)
    assert read_function(prim_func(expression)).expression.line == expression.line

    reference = ReferenceData(expression)
    inputs = [reference.tensors[each] for each in reading.parameters if each in expression.inputs]
    by_numpy = expression.evaluate(reference.tensors)
    by_tvm = dict(zip(expression.outputs, reference.expected_outputs.values(), strict=True))
    for output, right in zip(expression.outputs, OPERATORS[name][1](*inputs), strict=True):
        np.testing.assert_allclose(by_numpy[output], right, rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(by_tvm[output], right, rtol=1e-4, atol=1e-5)


def test_every_intrinsic_builds_and_agrees_with_numpy():
    operands = {1: "x0[i0]", 2: "x0[i0],x0[7-i0]"}
    terms = {name: f"{name}({operands[count]})" for name, count in INTRINSICS.items()}
    terms |= {"acosh": "acosh(x0[i0]+1.0)", "popcount": "popcount(uint32(i0))"}
    terms |= {symbol: f"(x0[i0]-0.5){symbol}0.3" for symbol in ("%", "//")}
    declared = "".join(f"|y{number}+float32_8" for number in range(len(terms)))
    stages = ";".join(f"y{number}={term}" for number, term in enumerate(terms.values()))
    reference = ReferenceData(parse_line(f"expression|x0+float32_8{declared}|f+{stages}"))
    by_numpy = reference.workload.evaluate(reference.tensors)
    for number, by_tvm in enumerate(reference.expected_outputs.values()):
        np.testing.assert_allclose(by_tvm, by_numpy[f"y{number}"], rtol=1e-5)


def test_random_integers_neither_divide_by_zero_nor_index_out_of_bounds():
    expression = parse_line(
        "expression|x0+int32_3|x1+int64_200|x2+int32_200|t0+int32_200|y0+int32_200"
        "|f+t0=int32(x1[i0]);y0=x0[t0[i0]]//x2[i0]"
    )
    drawn = expression.sample(np.random.default_rng(0))
    assert set(drawn["x1"]) == {0, 1, 2} and drawn["x2"].min() == 1


def test_names_index_types_and_the_order_of_parameters_and_loops_leave_the_key_alone():
    a, b, output = distance(names="pqr", index="int64")
    reordered = s_tir.Schedule(function("distance"))
    i, j, k = reordered.get_loops("abk")
    reordered.reorder(k, j, i)
    spellings = [function("distance"), te.create_prim_func([output, b, a]), reordered.mod["main"]]
    assert {read_function(each).expression.line for each in spellings} == {DISTANCE}
    assert read_function(spellings[1]).parameters == ("y0", "x1", "x0")


_NUMBERS = st.integers(-9, 9) | st.floats(allow_nan=False)
_LEAVES = _NUMBERS | st.sampled_from([Index("i0"), Load("x0", (Index("i0"),))])
_FUNCTIONS = st.sampled_from([*INFIX, "max", "pow"])
_TERMS = st.recursive(_LEAVES, lambda term: st.builds(Call, _FUNCTIONS, st.tuples(term, term)))


@given(_TERMS)
def test_any_term_comes_back_from_its_line(term):
    tensors = dict.fromkeys(("x0", "y0"), Tensor((4,), FLOAT32))
    expression = Expression(tensors, (Stage(("y0",), (4,), (term,)),))
    assert repr(parse_line(expression.line).stages) == repr(expression.stages)


@given(
    st.integers(0, len(DISTANCE)), st.integers(0, 3), st.text("xyti0k1[](),;=+*._|é\0", max_size=3)
)
def test_a_damaged_line_is_read_or_refused(place, length, text):
    try:
        workload = parse_line(DISTANCE[:place] + text + DISTANCE[place + length :])
    except InputError as error:
        assert str(error)
    else:
        assert parse_line(workload.line) == workload


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("y0=__import__('pathlib').path('ran').touch()", "cannot have"),
        ("y0=system(x0[i0,0])", "cannot have"),
        ("y0=x0[i0,i0+1]", "from 1 to 4 on an axis of size 4"),
        ("y0=x0[i0]", "with 2 indices"),
        ("y0=x0[i0,k0]", "no index 'k0'"),
        ("y0=x7[i0]", "before it is there"),
        ("y0=sum(x0[i0,k0],k1=4)", "size of k0"),
        ("y0=x0[i0,0", "cannot be read"),
        ("y0=" + "+".join(["1.0"] * 2400), "nested too deeply"),
        ("y0=" + "1" * 20_000, "over 10,000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_line_names_its_fault(formula, cause):
    with pytest.raises(InputError, match=cause):
        parse_line(line_of(formula))
    assert not Path("ran").exists()


def _scheduled():
    schedule = s_tir.Schedule(function("distance"))
    schedule.split(schedule.get_loops("abk")[0], [None, 4])
    return schedule.mod["main"]


def _of(operator, shape=(4, 4)):
    x = te.placeholder(shape, name="x")
    return te.create_prim_func([x, operator(x)])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (_scheduled, "already scheduled"),
        (lambda: _of(topi.exp, (te.var("n"),)), "fixed size"),
        (lambda: _of(topi.cumsum), "a scan"),
        (
            lambda: _of(lambda x: te.compute((4,), lambda i: tirx.call_extern("float32", "f"))),
            "calls",
        ),
    ],
)
def test_a_function_that_is_no_expression_says_why(make, cause):
    with pytest.raises(InputError, match=cause):
        read_function(make())


def test_a_check_sees_errors_in_small_results_and_in_integers():
    small = ReferenceData(parse_line(line_of("y0=x0[i0,0]*1e-09")))
    assert small.mismatch(small.expected) is None and small.mismatch(0 * small.expected)
    indices = ReferenceData(read_function(function("argmax")).expression)
    assert indices.mismatch(indices.expected + (np.arange(10) == 3).astype("int32"))


def test_a_check_that_could_see_nothing_is_refused():
    with pytest.raises(AutoschedError, match="nothing could be checked"):
        _ = ReferenceData(parse_line(line_of("y0=log(0.0-x0[i0,0])"))).expected
