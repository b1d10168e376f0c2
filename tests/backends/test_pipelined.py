"""Checks the pipelined tensor-core product, and the other GPU kernels in less than float32."""

import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autosched.backends.cuda.templates.pipelined.space import PipelinedTf32
from autosched.backends.registry import spaces_for
from autosched.devices.precision import LOOSEST
from autosched.measure.reference import ReferenceData
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.half_precision import Bfloat16, Float16
from autosched.workloads.matmul import BatchMatmul, Dense
from autosched.workloads.post_ops import RELU, activation_of
from autosched.workloads.quantized import Quantized
from autosched.workloads.tensor import CHANNELS_LAST, PLAIN
from tests.emulator import run_program
from tests.low_precision import depthwise_convolutions, pools
from tests.support import convolutions, gpu

SHAPES = int(os.environ.get("AUTOSCHED_TEST_SHAPES", 16))
A100 = gpu().allowing(LOOSEST)
KINDS = {"tf32": None, "fp16": Float16, "bf16": Bfloat16, "int8": Quantized}
SEEDS = st.integers(0, 2**16)
# Most of these let the main loop read its factors where they lie, and the others need a copy.
_SIZES = st.sampled_from([1, 7, 16, 24, 32, 48, 50, 72, 80, 131, 144, 208])
_CHANNELS = st.sampled_from([2, 3, 13, 16, 16, 24, 32, 48, 80])
_LAYOUT = st.sampled_from([CHANNELS_LAST, CHANNELS_LAST, CHANNELS_LAST, PLAIN])
_EPILOGUES = st.builds(
    Epilogue.of, st.booleans(), st.booleans(), st.sampled_from([None, RELU, activation_of("gelu")])
)


@st.composite
def _convolutions(draw):
    conv = draw(convolutions())
    channels, filters = (conv.groups * draw(_CHANNELS) for _ in range(2))
    return replace(conv, channels=channels, filters=filters)


OPERATIONS = {
    "conv": _convolutions(),
    "dense": st.builds(Dense, st.just(1), _SIZES, _SIZES.map(lambda n: 3 * n), _SIZES, _EPILOGUES),
    "batched": st.builds(
        BatchMatmul, st.integers(1, 3), *[_SIZES] * 3, _EPILOGUES.map(lambda e: e.after_bias)
    ),
}


@st.composite
def workloads(draw, kind, operations):
    operation = draw(operations)
    if hasattr(operation, "layouts"):
        layouts = (draw(_LAYOUT), draw(_LAYOUT)) if kind else (PLAIN, PLAIN)
        operation = replace(operation, layouts=layouts)
    if not kind:
        return operation
    names = [*operation.inputs, "output"]
    floats = frozenset(name for name in names if draw(st.sampled_from([False, False, False, True])))
    if kind is not Quantized:
        return kind(operation=operation, float_tensors=floats)
    options = {name: draw(st.booleans()) for name in ("asymmetric", "requantized")}
    return Quantized(operation=operation, float_tensors=floats - {"data"}, **options)


def space_of(workload, machine=A100):
    if workload.is_float32:
        return PipelinedTf32(workload, machine)
    (space,) = spaces_for(workload, machine)
    return space


def fault(space, program, backwards=False):
    reference = ReferenceData(space.workload)
    result = run_program(program, space.workload, reference.tensors, backwards)
    return reference.mismatch(result, space.tolerance(space.default))


def check(workload, seed):
    space = space_of(workload)
    drawn = space.schedule(space.sample(np.random.default_rng(seed), 1)[0])
    schedule = space.default if seed % 5 == 4 else drawn
    assert schedule in space
    assert fault(space, space.program(schedule), seed % 2) is None, schedule


@pytest.mark.parametrize(
    ("kind", "operator"),
    [(k, o) for k in KINDS for o in OPERATIONS if (k, o) != ("int8", "batched")],
)
@settings(max_examples=SHAPES // 2)
@given(data=st.data(), seed=SEEDS)
def test_random_schedules_on_awkward_shapes_are_right(kind, operator, data, seed):
    check(data.draw(workloads(KINDS[kind], OPERATIONS[operator])), seed)


@pytest.mark.parametrize("kind", ["fp16", "bf16", "int8"])
@settings(max_examples=SHAPES // 2)
@given(data=st.data(), seed=SEEDS, multiplier=st.sampled_from([1, 1, 1, 2]))
def test_random_depthwise_convolutions_are_right(kind, data, seed, multiplier):
    convs = depthwise_convolutions().map(lambda c: replace(c, filters=multiplier * c.filters))
    check(data.draw(workloads(KINDS[kind], convs)), seed)


@pytest.mark.parametrize("kind", ["fp16", "bf16"])
@settings(max_examples=SHAPES // 4)
@given(data=st.data(), seed=SEEDS)
def test_random_pools_are_right(kind, data, seed):
    check(data.draw(workloads(KINDS[kind], pools())), seed)
