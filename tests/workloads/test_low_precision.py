from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autosched.errors import InputError
from autosched.measure.reference import ReferenceData
from autosched.workloads.elements import as_elements, as_numbers
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.half_precision import Bfloat16
from autosched.workloads.lines import parse_line
from autosched.workloads.quantized import MOST_TERMS
from autosched.workloads.tensor import BFLOAT16, INT8, UINT8
from tests.low_precision import BFLOAT16_ROUNDINGS, operations, quantized, workloads

DENSE = "dense_int8|i+2_8|w+8_4|o+2_4"
POOL = "pool_int8|i+1_4_4_4|w+2_2|o+1_4_2_2|ws+2_2|wd+1_1|p+0_0"


@settings(max_examples=80)
@given(workloads())
def test_lines_round_trip(workload):
    assert parse_line(workload.line) == workload


@settings(max_examples=40)
@given(operations(), st.data())
def test_variants_of_one_operation_have_distinct_names(operation, data):
    variants = {operation, Bfloat16(operation=operation), Bfloat16.of(operation)}
    variants |= {data.draw(quantized(st.just(operation))) for _ in range(6)}
    assert len({variant.name for variant in variants}) == len(variants)


def test_streams_that_differ_only_in_types_have_distinct_names():
    words = ["float32", "bfloat16", "uint8", "int8"]
    lines = [f"concat_float|n+2|i+{parts}|t+{a}" for a in words for parts in ("4_4", "3_5")]
    lines += [f"elementwise_float|o+8|x0+8_0_1|t+{a}_{b}" for a in words for b in words]
    assert len({parse_line(line).name for line in lines}) == len(lines)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        (f"{DENSE}|t+float32_uint8", "reads bytes"),
        (f"{DENSE}|t+uint8", "should name 2 of the types uint8, float32"),
        (f"{DENSE}|t+uint8_bfloat16", "should name 2 of the types uint8, float32"),
        (f"{DENSE}|e+add|t+uint8_uint8", "should name 3"),
        (f"{DENSE}|q+requantized_asymmetric", "in this order"),
        (f"{DENSE}|q+", "in this order"),
        (f"{DENSE}|l+nhwc_nhwc", "unknown field 'l'"),
        (f"dense_int8|i+1_{MOST_TERMS + 1}|w+{MOST_TERMS + 1}_1|o+1_1", "sums at most"),
        (f"{POOL}|f+max|t+uint8_float32", "remove field 't'"),
        (f"{POOL}|f+mean|q+asymmetric", "remove field 'q'"),
        (f"{POOL}|f+mean|l+nchwc_nchw", "nchw or nhwc"),
        ("dense_bfloat16|i+2_8|w+8_4|o+2_4|q+asymmetric", "unknown field 'q'"),
        ("dense_bfloat16|i+2_8|w+8_4|o+2_4|t+uint8_float32", "bfloat16, float32"),
        ("dense_float|i+2_8|w+8_4|o+2_4|t+uint8_uint8", "unknown field 't'"),
        ("concat_float|n+2|i+4_4|t+int16", "should name 1"),
        ("elementwise_float|o+8|x0+8_0_1|t+uint8", "should name 2"),
        ("attention_bfloat16|s+6_5_8_9_3|n+2_2", "must multiply to 6 heads"),
        ("attention_bfloat16|s+6_5_8_9_3|add0+53_0_9_0", "reads past its size of 53"),
        ("attention_bfloat16|s+6_5_8_9_3|o+90_0_0_3", "each element of the output once"),
        ("byte_range_float|i+0", "zero size"),
    ],
)
def test_a_bad_line_says_what_to_change(line, advice):
    with pytest.raises(InputError, match=advice):
        parse_line(line)


def test_a_float_residual_comes_and_goes_with_the_epilogue():
    bare = parse_line(DENSE)
    added = bare.with_epilogue(Epilogue.of(residual=True))
    assert added == parse_line(f"{DENSE}|e+add|t+uint8_float32_uint8")
    assert added.with_epilogue(Epilogue()) == bare


def test_bfloat16_rounds_ties_to_even_and_keeps_nan_and_infinity():
    given_bits, rounded = np.array(BFLOAT16_ROUNDINGS, np.uint32).T.copy()
    result = as_numbers(as_elements(given_bits.view(np.float32), BFLOAT16))
    np.testing.assert_array_equal(result, (rounded << 16).view(np.float32))


def test_bytes_round_ties_to_even_and_saturate():
    numbers = np.array([-np.inf, -128.5, -1.5, 0.5, 1.5, 2.5, 254.5, 255.5, np.inf])
    assert as_elements(numbers, UINT8).tolist() == [0, 0, 0, 0, 2, 2, 254, 255, 255]
    assert as_elements(numbers, INT8).tolist() == [-128, -128, -2, 0, 2, 2, 127, 127, 127]


def test_the_check_lets_only_a_near_tie_round_either_way():
    formula = parse_line("elementwise_float|o+2|x0+2_0_1|x1+2_0_1|f+div_0_1_round_2")
    reference = ReferenceData(formula)
    # In float32 the first quotient is just 2.5, and in float64 it is a little more.
    reference.tensors = {"x0": np.float32([0.75000006, 0.72]), "x1": np.float32([0.3, 0.3])}
    assert reference.mismatch(np.float32([2, 2])) is None
    assert reference.mismatch(np.float32([3, 2])) is None
    assert reference.mismatch(np.float32([3, 3]))


def test_the_check_refuses_bytes_that_are_two_steps_off():
    reference = ReferenceData(replace(parse_line(DENSE), requantized=True))
    assert reference.mismatch(reference.expected ^ 1) is None
    assert reference.mismatch(reference.expected ^ 2)
