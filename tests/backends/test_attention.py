"""Runs the attention kernel on awkward shapes, masks and values."""

import numpy as np
import pytest
from hypothesis import given, settings

from autosched.workloads.elements import as_numbers
from autosched.workloads.lines import parse_line
from tests.backends.test_low_precision import (
    RUNNABLE,
    SEEDS,
    THREADS,
    expect_right,
    harness_for,
    runner,
)
from tests.low_precision import attentions

SHAPES = "s+2_5_9_37_3|add0+370_0_185_37"
IN_FLOAT32 = parse_line(f"attention_float|{SHAPES}")
IN_BF16 = parse_line(f"attention_bfloat16|{SHAPES}|t+float32_float32_float32_float32")


@pytest.fixture(scope="module", params=[IN_FLOAT32, IN_BF16], ids=lambda each: each.precision)
def run(request):
    """Returns what runs each instruction's likeliest schedule, with some operands replaced."""
    harness = harness_for(request.param)
    runners = [runner(harness, schedule) for schedule in harness.spaces[0].starting_points]
    return lambda **operands: [each(**operands) for each in runners]


@settings(max_examples=16)
@given(attentions(), RUNNABLE, THREADS, SEEDS)
def test_random_schedules_on_random_shapes_are_right(workload, cpu, threads, seed):
    expect_right(workload, cpu, threads, seed)


def flat(values, name):
    return np.broadcast_to(values, IN_FLOAT32.shape_of(name)).ravel()


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -1e4])
def test_a_hidden_key_adds_nothing_however_large_its_value(run, hidden):
    values = np.full((37, 1), 2.0**120)
    values[11] = 3
    mask = np.where(np.arange(37) == 11, 0, hidden)
    for result, _ in run(mask0=flat(mask, "mask"), values=flat(values, "values")):
        np.testing.assert_array_equal(result, 3)


def test_scores_far_from_zero_neither_overflow_nor_vanish(run):
    for shift in (-500, 500):
        for result, tensors in run(mask0=shift):
            np.testing.assert_allclose(result, IN_FLOAT32.reference(tensors), atol=4e-3)


def test_keys_are_skipped_only_while_every_query_sees_another(run):
    keys, lowest = np.arange(37), np.finfo(np.float32).min
    for ends in ([3, 9, 20, 8, 1], [37, 1, 1, 1, 1], [4, 4, 0, 4, 4]):
        mask = np.where(keys < np.c_[ends], 0, lowest)
        for result, tensors in run(mask0=flat(mask, "mask")):
            np.testing.assert_allclose(result, IN_FLOAT32.reference(tensors), atol=4e-3)


def test_a_nan_or_a_row_with_no_key_spoils_only_its_own_query(run):
    mask = np.zeros((2, 5, 37))
    mask[0, 1, 36], mask[1, 3] = np.nan, -np.inf
    for result, _ in run(mask0=mask.ravel()):
        spoilt = np.isnan(as_numbers(result)).reshape(2, 5, 3)
        assert np.argwhere(spoilt.any(axis=-1)).tolist() == [[0, 1], [1, 3]]
        assert spoilt.sum() == 2 * 3
