import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autosched.backends.cuda.cubins import kernels_of
from autosched.backends.cuda.nnfusion import NNFUSION
from autosched.backends.cuda.nvrtc import compile_cubin, release
from autosched.backends.registry import spaces_for
from autosched.costmodel.features import featurize
from autosched.devices.precision import LOOSEST
from autosched.errors import BuildError
from autosched.measure.reference import ReferenceData
from autosched.workloads.concat import Concat
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.kernel_list import read_kernel_list
from autosched.workloads.lines import parse_line
from autosched.workloads.matmul import BatchMatmul, Dense
from autosched.workloads.post_ops import RELU
from autosched.workloads.reduction import Reduction
from tests.emulator import Emulated, KernelFaultError, run_outputs, run_program
from tests.support import (
    RESNET50,
    SMALL,
    convolutions,
    gpu,
    transposed_products,
    winograd_convolutions,
)

SHAPES = int(os.environ.get("AUTOSCHED_TEST_SHAPES", 16))
SEEDS, SIZES = st.integers(0, 2**16), st.sampled_from([1, 2, 7, 13, 16, 29, 48, 64, 100])
STREAM_LINES = [
    "pool_float|i+1_6_9_9|w+3_3|o+1_6_5_5|ws+2_2|wd+1_1|p+1_1|f+max",
    "pool_float|i+1_6_9_9|w+3_3|o+1_6_5_5|ws+2_2|wd+1_1|p+1_1|f+mean",
    "elementwise_float|o+128_384|x0+49152_0_384_1|x1+384_0_0_1|f+add_0_1_tanh_2",
    "elementwise_float|o+300|x0+300_0_1|c+-0.5_0.0|f+neg_1_sub_0_3_max_4_2|y+4_0",
]


def check(workload, seed, **knobs):
    """Checks a random schedule of each of its templates, with the threads in either order."""
    reference = ReferenceData(workload)
    for space in spaces_for(workload, gpu().allowing(LOOSEST)):
        drawn = space.schedule(space.sample(np.random.default_rng(seed), 1)[0])
        schedule = space.default if seed % 4 == 3 else space.refit(drawn.knobs | knobs)
        assert schedule in space
        results = run_outputs(space.program(schedule), workload, reference.tensors, seed % 2)
        for name, result in results.items():
            assert reference.mismatch(result, space.tolerance(schedule), name) is None, schedule


@settings(max_examples=2 * SHAPES)
@given(convolutions(), SEEDS, st.sampled_from([{}, {"fetch_data": 4, "fetch_weights": 4}]))
def test_random_convolutions_are_right(conv, seed, knobs):
    check(replace(conv, layouts=("nchw", "nchw")), seed, **knobs)


@settings(max_examples=SHAPES // 2)
@given(winograd_convolutions(), SEEDS)
def test_random_winograd_convolutions_are_right(conv, seed):
    check(replace(conv, layouts=("nchw", "nchw")), seed)


@settings(max_examples=SHAPES)
@given(convolutions(), SEEDS)
def test_random_depthwise_convolutions_are_right(conv, seed):
    channels = max(2, conv.group_channels)
    check(
        replace(
            conv, layouts=("nchw", "nchw"), channels=channels, filters=channels, groups=channels
        ),
        seed,
    )


@settings(max_examples=SHAPES)
@given(st.integers(0, 3), SIZES, SIZES, SIZES, st.booleans(), SEEDS)
def test_random_matrix_products_are_right(batch, rows, depth, columns, fused, seed):
    epilogue = Epilogue.of(not batch, True, RELU) if fused else Epilogue()
    check((BatchMatmul if batch else Dense)(batch or 1, rows, depth, columns, epilogue), seed)


@settings(max_examples=3 * SHAPES)
@given(transposed_products(), SEEDS, st.sampled_from([{}, {"pad": 1}, {"fetch_weights": 4}]))
def test_random_transposed_products_are_right(workload, seed, knobs):
    check(workload, seed, **knobs)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "workload",
    [
        *map(parse_line, STREAM_LINES),
        Concat(7, (3, 64, 1)),
        Reduction("max", 5, 77, 1),
        Reduction("mean", 3, 49, 10),
    ],
    ids=lambda workload: workload.name,
)
def test_the_other_operators_are_right(workload, seed):
    check(workload, seed)


def test_a_split_reduction_finishes_its_epilogue_once():
    dense = Dense(1, 1, 301, 50, Epilogue.of(True, True, RELU))
    reference = ReferenceData(dense)
    space = spaces_for(dense, gpu())[0]
    schedule = space.refit(space.default.knobs | {"split": 4, "portable": 0, "k_inner": 8})
    program = space.program(schedule)
    assert [stage.name for stage in program.stages] == ["core", "join"]
    assert reference.mismatch(run_program(program, dense, reference.tensors)) is None


@pytest.mark.parametrize("removed", [0, 1])
def test_the_emulator_catches_a_missing_barrier(removed):
    reference = ReferenceData(SMALL)
    space = spaces_for(SMALL, gpu())[0]
    knobs = space.default.knobs | {"split": 1, "c_inner": 2, "prefetch": 0}
    program = space.program(space.refit(knobs))
    (stage,) = program.stages
    parts = stage.code.statements.split("__syncthreads();")
    broken = "__syncthreads();".join(
        ["".join(parts[:2]), parts[2]] if removed == 0 else [parts[0], "".join(parts[1:])]
    )
    kernel = replace(stage.code, statements=broken, barriers=stage.code.barriers // 2)
    planted = replace(program, stages=(replace(stage, code=kernel),))
    assert reference.mismatch(run_program(program, SMALL, reference.tensors)) is None
    assert reference.mismatch(run_program(planted, SMALL, reference.tensors))


@pytest.mark.parametrize(
    "statement",
    [
        "x[0] = x[8];",
        "x[0] = (*(float4*)&x[1]).x;",
        "__shared__ float s[4]; s[4 + threadIdx.x] = 1;",
        "if (threadIdx.x) __syncthreads();",
        "if (blockIdx.x) __syncthreads();",
        "if (threadIdx.x && !blockIdx.x) __syncthreads();",
    ],
)
def test_the_emulator_catches_other_faults(statement):
    kernel = Emulated(f'extern "C" __global__ void k(float* x) {{ {statement} }}')
    with pytest.raises(KernelFaultError):
        kernel.run((2, 1, 1), (2, 1, 1), [np.zeros(8, np.float32)])


def test_every_point_of_resnet50_is_within_the_limits_and_has_features():
    rng = np.random.default_rng(0)
    for listed in read_kernel_list(RESNET50):
        space = spaces_for(listed.workload, gpu())[0]
        points = np.vstack(
            [space.sample(rng, 40), space.mutate(rng, space.points([space.default]), 40)]
        )
        assert len(points) > 50 and np.isfinite(featurize(space, points)).all()
        assert not any(space.tiling(space.schedule(p)).broken_limit(gpu().device) for p in points)
        assert space.tiling(space.default).blocks >= gpu().device.sms


@pytest.mark.nvidia
@pytest.mark.parametrize("alias", ["v100", "a100", "l4", "h100"])
def test_defaults_compile_with_no_spills(alias):
    if alias == "v100" and release() >= (13, 0):
        pytest.skip("CUDA 13 has no V100")
    # NVRTC 13.5 spills four words of one default, to hold it to 48 registers of its own accord.
    most_spilled = 0 if release() < (13, 5) else 16
    machine = gpu(alias).allowing(LOOSEST)
    for workload in (
        Conv2d(1, 64, (56, 56), 64, (3, 3), padding=(1, 1, 1, 1)),
        Conv2d(1, 96, (56, 56), 96, (3, 3), (2, 2), groups=96),
        Dense(1, 1, 2048, 1000, Epilogue.of(bias=True)),
        BatchMatmul(12, 128, 32, 128),
    ):
        for space in spaces_for(workload, machine):
            for kernel in kernels_of(space.program(space.default)):
                cubin = compile_cubin(kernel.source(), machine.device.arch)
                assert cubin.image.startswith(b"\x7fELF") and cubin.spilled_bytes <= most_spilled
                assert cubin.registers * kernel.threads <= 65536
                assert cubin.shared_bytes <= machine.device.shared_bytes_per_block


@pytest.mark.parametrize("alias", ["a100", "h100"])
def test_tf32_is_opt_in_and_uses_the_tensor_cores(alias):
    def tf32_spaces(machine):
        return [space for space in spaces_for(SMALL, machine) if space.algorithm == "tf32"]

    assert not tf32_spaces(gpu(alias)) and not tf32_spaces(gpu("v100").allowing(LOOSEST))
    space, pipelined = tf32_spaces(gpu(alias).allowing(LOOSEST))
    assert (space.template, pipelined.template) == ("cuda.tf32", "cuda.pipelined_tf32")
    source = kernels_of(space.program(space.default))[0].source()
    assert "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32" in source
    assert compile_cubin(source, gpu(alias).device.arch).spilled_bytes == 0
    with pytest.raises(BuildError, match="sm_80"):
        compile_cubin(source, "sm_70")


def test_the_nearest_portable_schedule_is_one_launch_with_no_bound():
    space = spaces_for(Conv2d(1, 2048, (7, 7), 512, (1, 1)), gpu())[0]
    assert space.default.knobs["split"] > 1
    (kernel,) = kernels_of(space.program(NNFUSION.nearest(space, space.default)))
    assert "__launch_bounds__" not in kernel.source() and "__align__" not in kernel.source()
