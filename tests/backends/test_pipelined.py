"""Checks the pipelined tensor-core product, and the other GPU kernels in less than float32."""

import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autosched.backends.cuda.templates.pipelined.space import PipelinedTf32
from autosched.backends.registry import spaces_for
from autosched.commands.antares.setup import resolve_setup
from autosched.costmodel.features import featurize
from autosched.devices.host import local_machine
from autosched.devices.precision import LOOSEST, Precision
from autosched.errors import InputError
from autosched.lookup.machines import MachineFlags
from autosched.measure.reference import ReferenceData
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.half_precision import Bfloat16, Float16
from autosched.workloads.lines import parse_line
from autosched.workloads.matmul import BatchMatmul, Dense
from autosched.workloads.post_ops import RELU, activation_of
from autosched.workloads.quantized import Quantized
from autosched.workloads.tensor import CHANNELS_LAST, PLAIN
from experiments import tensor_cores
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
    assert schedule in space and parse_line(workload.line) == workload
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


@pytest.mark.parametrize(
    "line",
    [
        "elementwise_float|o+31_50|x0+1550_0_1_31|x1+50_0_0_1|f+add_0_1|t+bfloat16_float32_float16",
        "concat_float|n+7|i+3_64_1|t+float16",
    ],
)
def test_other_operators_take_floats_of_16_bits(line):
    check(parse_line(line), seed=0)


_LARGEST_TILES = {"m_tiles": 4, "n_tiles": 8, "m_warps": 2, "n_warps": 2, "slices": 4, "stages": 3}


@pytest.mark.parametrize(
    "workload",
    [
        Float16.between_layers(Conv2d(3, 40, (13, 17), 136, (3, 3), padding=(1, 1, 1, 1))),
        Bfloat16(operation=BatchMatmul(2, 650, 392, 136, Epilogue.of(residual=True))),
        Quantized(operation=Dense(1, 650, 784, 144, Epilogue.of(True, True)), asymmetric=True),
    ],
    ids=lambda workload: workload.name,
)
def test_the_largest_warp_tiles_are_right_in_bands_and_past_48_kib(workload):
    space = space_of(workload)
    knobs = _LARGEST_TILES | {"band": 4, "split": 2, "slices": 2, "stages": 4, "swizzle": 1}
    schedule = space.refit(space.default.knobs | knobs)
    assert schedule.knobs.items() >= knobs.items()
    (stage,) = (program := space.program(schedule)).stages
    assert stage.code.dynamic_shared_bytes == 2**16 and stage.code.grid[:2] == (12, 2)
    assert fault(space, program) is None


def test_a_window_too_wide_for_a_mask_is_padded_by_a_copy():
    workload = Float16.between_layers(Conv2d(1, 8, (1, 50), 16, (1, 41), padding=(0, 20, 0, 20)))
    space = space_of(workload)
    program = space.program(space.default)
    assert [stage.name for stage in program.stages] == ["pack_left", "core"]
    assert fault(space, program) is None


def test_a_schedule_of_one_variant_is_right_for_another():
    conv = Conv2d(1, 32, (9, 9), 64, (3, 3), padding=(1, 1, 1, 1))
    widest = space_of(Float16.between_layers(conv)).refit({"n_tiles": 4, "store": 8})
    space = space_of(Float16.of(conv))
    assert widest not in space and fault(space, space.program(widest)) is None


def test_tensors_past_32_bits_get_wide_indices():
    space = space_of(Float16.between_layers(Conv2d(1024, 64, (224, 224), 64, (3, 3))))
    statements = space.program(space.default).stages[-1].code.statements
    assert "long long window" in statements and "output0[m * 64LL" in statements


def test_the_features_tell_stages_rates_and_element_sizes():
    def last_columns(workload):
        space = space_of(workload)
        table = featurize(space, space.points([space.refit(_LARGEST_TILES)]))
        assert np.isfinite(table).all()
        return table[0, -6:-3].tolist()

    dense = tensor_cores.CUBED
    found = map(last_columns, [dense, Float16(operation=dense), Quantized(operation=dense)])
    assert list(found) == [[4, 8, 3], [2, 16, 3], [1, 32, 3]]


def test_a_device_without_such_kernels_says_what_they_need():
    workload = Float16(operation=Dense(1, 8, 64, 64))
    for machine, needs in ((gpu("t4"), "from sm_80 on"), (local_machine(1), "FP16 is for GPUs")):
        with pytest.raises(InputError, match=needs):
            spaces_for(workload, machine)


def test_nnfusion_is_never_sent_a_kernel_that_takes_packed_weights(tmp_path):
    flags = MachineFlags(device="a100", precision=Precision(tf32=True))
    machine = resolve_setup(flags, tmp_path / "none.db", None, predicts=True, say=print).machine
    templates = [space.template for space in spaces_for(Dense(1, 64, 64, 64), machine)]
    assert templates == ["cuda.dense", "cuda.tf32"]


@pytest.mark.nvidia
@pytest.mark.parametrize("card", tensor_cores.CARDS)
def test_defaults_have_no_spills_and_no_bank_conflicts(card):
    small, large = tensor_cores.resnet50(1), tensor_cores.resnet50(64)
    for operation in (
        small[1],
        small[27],
        large[5],
        large[-1],
        *tensor_cores.bert_base(64, 128)[3::3],
    ):
        found = tensor_cores.inspected(operation, "fp16", card)
        assert found["phases"] and not (found["spills"] or found["conflicts"]), operation.name


@pytest.mark.parametrize("card", tensor_cores.CARDS)
def test_a_large_product_loads_at_most_once_for_three_instructions(card):
    loop = tensor_cores.main_loop_row("fp16", card)
    assert loop["mma"] >= 3 * loop["shared_loads"] > 0 and loop["barriers"] == 1
