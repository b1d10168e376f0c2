import os
from dataclasses import replace
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.special import erf

import autosched
from autosched.backends.cpu.features import feature_columns
from autosched.backends.cpu.harness import CpuHarness
from autosched.backends.cpu.templates.low_precision.product.space import PanelProduct
from autosched.backends.cpu.templates.low_precision.strassen.space import PanelStrassen
from autosched.backends.cpu.templates.low_precision.winograd.space import PanelWinograd
from autosched.backends.cpu.threads import use_threads
from autosched.backends.cpu.vendor import library_call, onnx_model
from autosched.backends.registry import spaces_for
from autosched.devices.host import detect_cpu
from autosched.devices.machine import Machine
from autosched.errors import InputError
from autosched.measure.reference import ReferenceData
from autosched.spaces.whole_winograd import WHOLE_WINOGRAD
from autosched.system.onnx_runtime import LOG_ONLY_FATAL, onnxruntime_module
from autosched.workloads.byte_range import ByteRange
from autosched.workloads.concat import Concat
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.elements import as_elements, as_numbers
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.half_precision import Bfloat16
from autosched.workloads.lines import parse_line
from autosched.workloads.matmul import Dense
from autosched.workloads.pool2d import POOLINGS, Pool2d
from autosched.workloads.post_ops import RELU, activation_of
from autosched.workloads.quantized import MOST_TERMS, Quantized
from autosched.workloads.tensor import BFLOAT16, UINT8
from tests.low_precision import (
    BFLOAT16_ROUNDINGS,
    bfloat16,
    quantized,
    typed_concats,
    typed_formulas,
)
from tests.support import CPUS, gpu

HOST = detect_cpu()
RUNNABLE = st.sampled_from([HOST, HOST, CPUS["sse2"]])
THREADS = st.sampled_from([1, 2, 3])
SEEDS = st.integers(0, 999)
FEATURED = [
    replace(CPUS[arch], features=frozenset(features.split()))
    for arch, features in [
        ("avx2", "avx_vnni"),
        ("avx512", "avx512_vnni"),
        ("avx512", "avx512_vnni avx512_bf16 amx_int8 amx_bf16"),
        ("neon", "asimddp"),
        ("neon", "asimddp i8mm"),
    ]
]

FLOAT_PRODUCTS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}

NHWC = ("nhwc", "nhwc")
BIASED = Epilogue.of(bias=True)
ADDING = Epilogue.of(bias=True, residual=True)
FLOAT_OUTPUT = frozenset({"output"})
PADDED = Conv2d(1, 9, (5, 7), 19, (3, 3), padding=(1, 2, 1, 0), layouts=NHWC, epilogue=BIASED)
DEPTHWISE = replace(PADDED, channels=19, groups=19)
DEEP = Conv2d(1, 15, (5, 5), 66, (3, 3), padding=(1, 1, 1, 1), layouts=NHWC)  # Strassen serves it.
GROUPED = Conv2d(2, 6, (7, 6), 10, (2, 3), (2, 1), (1, 2), (0, 2, 1, 3), groups=2)


def harness_for(workload, cpu=HOST, threads=1):
    use_threads(min(2, len(os.sched_getaffinity(0))))
    return CpuHarness(workload, Machine(cpu, threads))


def runner(harness, schedule):
    """Builds a schedule once, and returns what runs it with some operands replaced."""
    space = harness.space(schedule)
    binary = harness._builder.build(space.program(schedule))

    def run(**operands):
        fresh = CpuHarness(harness.workload, space.machine)
        for name, values in operands.items():
            fresh.tensors[name][...] = values
        return as_numbers(fresh._result(fresh.load(binary))).copy(), fresh.tensors

    return run


def runners(workload, cpu=HOST):
    """Yields a runner for the default of each template."""
    harness = harness_for(workload, cpu)
    return (runner(harness, space.default) for space in harness.spaces)


def expect_right(workload, cpu, threads, seed):
    harness = harness_for(workload, cpu, threads)
    for space in harness.spaces:
        (point,) = space.sample(np.random.default_rng(seed), 1)
        schedule = space.schedule(point)
        assert harness.fault(schedule, harness.executable(schedule)) is None, schedule


def whole_sums(workload, tensors):
    """Returns a convolution's sums in int64, without the workload's own reference."""
    conv = workload.operation
    top, left, bottom, right = conv.padding
    zero = int(tensors["data_quantization"][1])
    borders = [(0, 0), (0, 0), (top, bottom), (left, right)]
    data = np.pad(tensors["data"].astype(np.int64), borders, constant_values=zero) - zero
    weights = tensors["weights"].astype(np.int64)
    if workload.asymmetric:
        weights -= tensors["weight_zeros"].reshape(-1, 1, 1, 1)
    weights = weights.reshape(conv.groups, conv.group_filters, -1)
    sums = np.zeros(conv.output_shape, np.int64)
    for image, y, x in np.ndindex(conv.batch, *conv.out_image):
        rows = y * conv.stride[0] + conv.dilation[0] * np.arange(conv.kernel[0])
        columns = x * conv.stride[1] + conv.dilation[1] * np.arange(conv.kernel[1])
        window = data[image][:, rows[:, None], columns].reshape(conv.groups, 1, -1)
        sums[image, :, y, x] = (weights * window).sum(axis=2).ravel()
    return sums


def divided_to_even(integers, divisor):
    quotient, rest = np.divmod(integers, divisor)
    return quotient + (2 * rest + quotient % 2 > divisor)


@settings(max_examples=10)
@given(quantized(), RUNNABLE, THREADS, SEEDS)
def test_random_int8_schedules_on_random_shapes_are_right(workload, cpu, threads, seed):
    expect_right(workload, cpu, threads, seed)


@settings(max_examples=5)
@given(bfloat16(), RUNNABLE, THREADS, SEEDS)
@example(Bfloat16.of(PADDED), HOST, 2, 0)
@example(Bfloat16(operation=replace(DEPTHWISE, epilogue=ADDING)), HOST, 2, 0)
def test_random_bf16_schedules_on_random_shapes_are_right(workload, cpu, threads, seed):
    expect_right(workload, cpu, threads, seed)


@pytest.mark.parametrize(
    "workload",
    [
        Quantized(operation=replace(GROUPED, epilogue=Epilogue.of(True, True, RELU))),
        Quantized(
            operation=Dense(1, 5, 37, 13, Epilogue.of(True, True, activation_of("clip", -0.5, 1))),
            float_tensors=frozenset({"residual", "output"}),
        ),
        Quantized(operation=Dense(1, 7, 32, 9, ADDING), float_tensors=frozenset({"residual"})),
    ],
    ids=lambda workload: workload.name,
)
def test_plain_layouts_activations_and_float_tensors_are_right(workload):
    expect_right(workload, HOST, threads=2, seed=0)


@pytest.mark.parametrize("precision", [Quantized, Bfloat16])
@pytest.mark.parametrize("function", POOLINGS)
def test_every_pool_is_right(function, precision):
    pool = Pool2d(function, 2, 35, (6, 9), (3, 3), (2, 1), (1, 2), (1, 2, 0, 1), NHWC)
    expect_right(precision(operation=pool), HOST, threads=2, seed=0)


@pytest.mark.parametrize(
    ("conv", "asymmetric"),
    [
        pytest.param(DEEP, False, id="every algorithm"),
        pytest.param(replace(GROUPED, layouts=NHWC), True, id="groups, dilation, strides, batch"),
        pytest.param(DEPTHWISE.base_op, True, id="depthwise"),
    ],
)
def test_padding_stands_for_any_zero_point_with_odd_channel_counts(conv, asymmetric):
    workload = Quantized(operation=conv, float_tensors=FLOAT_OUTPUT, asymmetric=asymmetric)
    for run in runners(workload):
        for zero in (0, 255, 77):
            result, tensors = run(data_quantization=(1, zero), weight_scales=1)
            np.testing.assert_array_equal(result, whole_sums(workload, tensors))


def expect_exact_at_the_extremes(workload, template, **knobs):
    """Runs the largest sums of each sign, and the largest steps between neighbours."""
    space = template(workload, Machine(HOST, 1))
    harness = harness_for(workload)
    harness.spaces = [space]
    every = map(space.schedule, space.sample(np.random.default_rng(0), 2000))
    wanted = (schedule for schedule in every if knobs.items() <= schedule.knobs.items())
    by_instruction = {schedule.knobs["instruction"]: schedule for schedule in wanted}
    assert by_instruction.keys() == space.instructions.keys()
    stripes = np.indices(workload.operation.image).sum(axis=0) % 2 * 255
    cases = [(255, 0, -128), (255, 0, 127), (0, 255, -128), (stripes, 0, -128)]
    for schedule in by_instruction.values():
        run = runner(harness, schedule)
        for data, zero, weight in cases:
            operands = {"data": data, "weights": weight, "data_quantization": (1, zero)}
            if workload.asymmetric:
                operands["weight_zeros"] = -1 - weight
            result, tensors = run(**operands, weight_scales=1)
            expected = workload.reference(tensors).astype(np.float32)
            np.testing.assert_array_equal(result, expected, err_msg=str(schedule))


@pytest.mark.parametrize("asymmetric", [False, True])
def test_the_deepest_product_never_saturates(asymmetric):
    conv = Conv2d(1, MOST_TERMS, (1, 2), 3, (1, 1), layouts=NHWC)
    workload = Quantized(operation=conv, float_tensors=FLOAT_OUTPUT, asymmetric=asymmetric)
    expect_exact_at_the_extremes(workload, PanelProduct)


@pytest.mark.parametrize(
    ("stride", "size"), [(stride, size) for stride, row in WHOLE_WINOGRAD.items() for size in row]
)
def test_the_deepest_winograd_never_saturates(stride, size):
    algorithm = WHOLE_WINOGRAD[stride][size]
    channels = min(algorithm.most_terms, MOST_TERMS) // 9
    conv = Conv2d(1, channels, (algorithm.side,) * 2, 8, (3, 3), stride, layouts=NHWC)
    workload = Quantized(operation=conv, float_tensors=FLOAT_OUTPUT)
    expect_exact_at_the_extremes(workload, PanelWinograd, output_tile=size)


@pytest.mark.parametrize("levels", [1, 2])
def test_the_deepest_strassen_never_saturates(levels):
    conv = Conv2d(1, MOST_TERMS, (2**levels, 12), 32 * 2**levels, (1, 1), layouts=NHWC)
    workload = Quantized(operation=conv, float_tensors=FLOAT_OUTPUT)
    expect_exact_at_the_extremes(workload, PanelStrassen, levels=levels)


def test_winograd_leaves_a_convolution_that_is_too_deep_for_every_tile():
    workload = Quantized(operation=Conv2d(1, MOST_TERMS // 9, (4, 4), 8, (3, 3)))
    assert [type(space) for space in spaces_for(workload, Machine(HOST, 1))] == [PanelProduct]


@pytest.mark.parametrize("cpu", [HOST, CPUS["sse2"]], ids=["host", "sse2"])
@pytest.mark.parametrize("filters", [1, 35])
def test_tiny_output_scales_clip_at_0_and_255(filters, cpu):
    workload = Quantized(operation=Dense(1, 24, 9, filters, BIASED))
    (run,) = runners(workload, cpu)
    for scale in (1e-7, 1e-11, 1e-30):
        result, tensors = run(output_quantization=(scale, 101))
        assert set(result.flat) == {0, 255}
        np.testing.assert_array_equal(result, workload.reference(tensors))


@pytest.mark.parametrize(
    ("conv", "activation", "requantized"),
    [
        (PADDED, None, False),
        (PADDED, None, True),
        (replace(PADDED, kernel=(1, 1), filters=32), RELU, True),
        (DEPTHWISE, RELU, False),
    ],
)
def test_ties_round_to_even_before_an_odd_zero_point(conv, activation, requantized):
    conv = replace(conv, epilogue=Epilogue.of(True, True, activation))
    workload = Quantized(operation=conv, requantized=requantized)
    rng = np.random.default_rng(0)
    # Every value is a whole number of eighths.
    bias = rng.integers(-700, 700, conv.filters)
    operands = {
        "data": rng.integers(100, 140, conv.data.shape),
        "weights": rng.integers(-3, 4, conv.weights.shape),
        "bias": bias / 8,
        "weight_scales": 1 / 4,
        "data_quantization": (1 / 2, 119),
        "residual_quantization": (3 / 8, 127),
        "output_quantization": (4 / 8, 101),
    }
    if requantized:
        operands["sum_quantization"] = (2 / 8, 131)
    for run in runners(workload):
        result, tensors = run(**operands)
        eighths = whole_sums(workload, tensors) + bias.reshape(-1, 1, 1)
        if requantized:
            eighths = 2 * np.clip(divided_to_even(eighths, 2), -131, 255 - 131)
        eighths += 3 * (tensors["residual"].astype(np.int64) - 127)
        if activation:
            eighths = np.maximum(eighths, 0)
        expected = np.clip(divided_to_even(eighths, 4) + 101, 0, 255)
        assert (eighths % 4 == 2).sum() > 20
        np.testing.assert_array_equal(result, expected)
        np.testing.assert_array_equal(workload.reference(tensors), expected)


@pytest.mark.parametrize(
    ("line", "operand"),
    [
        ("elementwise_float|o+33|x0+33_0_1|t+float32_bfloat16", "x0"),
        ("dense_bfloat16|i+1_2|w+2_33|o+1_33|e+add|t+bfloat16_float32_bfloat16", "residual"),
    ],
)
def test_bf16_results_round_ties_to_even_and_keep_nan_and_infinity(line, operand):
    given_bits, rounded = np.tile(np.array(BFLOAT16_ROUNDINGS, np.uint32).T, 3).copy()
    workload = parse_line(line)
    (run,) = runners(workload)
    operands = dict.fromkeys(workload.operands, 0) | {operand: given_bits.view(np.float32)}
    with np.errstate(invalid="ignore"):
        result, _ = run(**operands)
    np.testing.assert_array_equal(result.ravel(), (rounded << 16).view(np.float32))


@pytest.mark.parametrize(
    "operation",
    [
        replace(GROUPED, layouts=NHWC, epilogue=Epilogue.of(activation=RELU)),
        Dense(1, 7, 13, 5),
        DEPTHWISE,
        Pool2d("max", 1, 9, (5, 5), (2, 2), layouts=NHWC),
    ],
    ids=lambda operation: operation.name,
)
def test_bf16_nan_and_infinity_do_not_leak_into_neighbours(operation):
    workload = Bfloat16(operation=operation)
    (run,) = runners(workload)
    for special in (np.nan, np.inf):
        data = ReferenceData(workload).tensors["data"]
        data.flat[data.size // 2] = as_elements(np.float32([special]), BFLOAT16)[0]
        with np.errstate(invalid="ignore"):
            result, tensors = run(data=data)
            expected = workload.reference(tensors)
        assert 0 < np.isfinite(expected).sum() < expected.size
        np.testing.assert_allclose(result, expected, rtol=2**-7, atol=1e-5)


@settings(max_examples=20)
@given(typed_formulas() | typed_concats(), RUNNABLE, THREADS, SEEDS)
def test_typed_elementwise_and_concat_are_right(workload, cpu, threads, seed):
    expect_right(workload, cpu, threads, seed)


def test_interleaving_rounds_ties_to_even_and_saturates():
    workload = parse_line("elementwise_float|o+2_77_3|x0+462_0_231_1_77|t+float32_uint8")
    harness = harness_for(workload, threads=2)
    schedule = harness.spaces[0].refit({"threaded": 1})
    assert type(harness.program(schedule).stages[0].code).__name__ == "InterleavingCode"
    halves = np.random.default_rng(0).integers(-50, 560, (2, 3, 77))
    result, _ = runner(harness, schedule)(x0=halves.ravel() / 2)
    expected = np.clip(divided_to_even(halves, 2), 0, 255).transpose(0, 2, 1)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("cpu", [HOST, CPUS["sse2"]], ids=["host", "sse2"])
@pytest.mark.parametrize("types", ["uint8_uint8", "bfloat16_float32", "float32_bfloat16"])
def test_a_transposed_copy_goes_by_squares_and_covers_odd_sizes(types, cpu):
    workload = parse_line(f"elementwise_float|o+3_70_33|x0+6930_0_2310_1_70|t+{types}")
    harness = harness_for(workload, cpu, threads=2)
    schedule = harness.spaces[0].refit({"threaded": 1})
    assert type(harness.program(schedule).stages[0].code).__name__ == "TransposingCode"
    assert harness.fault(schedule, harness.executable(schedule)) is None


@pytest.mark.parametrize("cpu", [HOST, CPUS["sse2"]], ids=["host", "sse2"])
def test_erf_of_every_normal_bf16_is_accurate_and_ends_at_exactly_one(cpu):
    x = np.arange(2**16, dtype=np.uint16)
    line = f"elementwise_float|o+{x.size}|x0+{x.size}_0_1|f+erf_0|t+bfloat16_float32"
    (run,) = runners(parse_line(line), cpu)
    result, _ = run(x0=x)
    with np.errstate(invalid="ignore"):
        numbers = as_numbers(x).astype(np.float64)
    np.testing.assert_allclose(result, erf(numbers), rtol=1e-6, atol=2e-38)
    # Anything less would leave GELU a share of a large negative input.
    assert set(np.abs(result[np.abs(numbers) >= 4])) == {1}


def test_a_concat_of_many_parts_keeps_its_type():
    workload = Concat(2, (1, 3) * 33, UINT8)
    (run,) = runners(workload)
    result, tensors = run()
    np.testing.assert_array_equal(result, np.hstack(list(tensors.values())))


@pytest.mark.parametrize(("size", "threads"), [(1, 1), (3, 2), (37, 7), (1001, 2)])
def test_byte_range_finds_an_extreme_at_either_end(size, threads):
    harness = harness_for(ByteRange(size), threads=threads)
    run = runner(harness, harness.spaces[0].refit({"threaded": 1}))

    def found(everywhere, place=0, there=None):
        data = np.full(size, everywhere, np.float32)
        data[place] = everywhere if there is None else there
        return run(data=data)[0].tolist()

    assert found(0) == [1, 0]
    assert found(1e-44) == [1, 0]  # A scale of zero could not be divided by.
    for place in (0, -1):
        assert found(1, place, there=510) == [2, 0]
        assert found(-1, place, there=-510) == [2, 255]
        if size > 1:
            assert found(-101, place, there=409) == [2, 50]


@pytest.mark.parametrize("cpu", [*CPUS.values(), *FEATURED], ids=lambda cpu: cpu.arch)
def test_every_cpu_has_valid_starts_finite_features_and_code_that_lowers(cpu):
    tiny = Dense(1, 1, 1, 1)
    cases = [Quantized(operation=DEEP), Quantized(operation=tiny), Bfloat16(operation=PADDED)]
    for workload in cases:
        for space in spaces_for(workload, Machine(cpu, 2)):
            assert all(schedule in space for schedule in (space.default, *space.starting_points))
            points = space.sample(np.random.default_rng(0), 8)
            assert len(points) >= 3
            assert all(np.isfinite(x).all() for x in feature_columns(space, points).values())
            for stage in space.program(space.schedule(points[0])).stages:
                stage.code.lower()


@settings(max_examples=40)
@given(quantized())
@example(Quantized(operation=Pool2d("mean", 1, 3, (5, 5), (2, 2))))
@example(Quantized(operation=Pool2d("mean", 1, 3, (5, 5), (2, 2), dilation=(2, 1))))
@example(Quantized(operation=Dense(1, 3, 5, 7), requantized=True))
@example(Quantized(operation=Dense(1, 3, 5, 7, epilogue=ADDING)))
@example(Quantized(operation=replace(GROUPED, epilogue=Epilogue.of(bias=True, activation=RELU))))
def test_the_library_multiplies_bytes_and_matches_the_reference(workload):
    if not isinstance(workload.operation, Dense):
        plain = replace(workload.operation, layouts=("nchw", "nchw"))
        workload = replace(workload, operation=plain)
    if not workload.has_library_kernel:
        assert not isinstance(workload.operation, Dense)
        return
    reference = ReferenceData(workload)
    output = np.zeros(workload.output.shape, workload.output.dtype.name)
    library_call(workload, reference.tensors, output, threads=1)()
    assert reference.mismatch(output) is None
    assert not _library_operators(workload, reference.tensors) & FLOAT_PRODUCTS


def _library_operators(workload, tensors):
    onnxruntime = onnxruntime_module()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = LOG_ONLY_FATAL
    with TemporaryDirectory() as folder:
        options.optimized_model_filepath = f"{folder}/optimized.onnx"
        onnxruntime.InferenceSession(onnx_model(workload, tensors).SerializeToString(), options)
        return {node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node}


def test_load_kernel_takes_and_checks_the_constants_of_an_int8_line():
    workload = Quantized(operation=replace(GROUPED, epilogue=ADDING), asymmetric=True)
    reference = ReferenceData(workload)
    constants = {name: reference.tensors[name] for name in workload.constants}
    kernel = autosched.load_kernel(workload.line, threads=1, **constants)
    result = kernel(reference.tensors["data"], reference.tensors["residual"])
    assert result.dtype == np.uint8
    assert reference.mismatch(result) is None

    with pytest.raises(InputError, match="weight_scales and weight_zeros and data_quantization"):
        autosched.load_kernel(workload.line, constants["weights"])
    for pair in [(0, 3), (np.nan, 3), (np.inf, 3), (0.1, 256), (0.1, -1), (3, 0.1)]:
        bad = constants | {"output_quantization": np.float32(pair)}
        with pytest.raises(InputError, match="output_quantization should hold a positive scale"):
            autosched.load_kernel(workload.line, **bad)


@pytest.mark.parametrize("layouts", ["nchw_nchw", "nhwc_nhwc"])
@pytest.mark.parametrize(
    ("word", "card", "cause"), [("int8", "a100", "products alone"), ("bfloat16", "t4", "sm_80")]
)
def test_a_gpu_refuses_a_line_for_its_type(word, card, cause, layouts):
    line = f"pool_{word}|i+1_4_4_4|w+2_2|o+1_4_2_2|ws+2_2|wd+1_1|p+0_0|f+max|l+{layouts}"
    with pytest.raises(InputError, match=cause):
        spaces_for(parse_line(line), gpu(card))


def test_no_template_with_channels_last_serves_a_float32_convolution():
    conv = Conv2d(1, 64, (28, 28), 64, (3, 3), padding=(1, 1, 1, 1))
    templates = [space.template for space in spaces_for(conv, Machine(HOST, 1))]
    assert templates == ["cpu.conv2d.direct", "cpu.conv2d.winograd"]
