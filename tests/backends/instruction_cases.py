"""Holds the CPUs and the odd workloads that each dot instruction is tried on."""

import os
from dataclasses import replace

import numpy as np

from autosched.backends.cpu.dot_instructions import DOT_INSTRUCTIONS
from autosched.backends.cpu.harness import CpuHarness
from autosched.devices.machine import Machine
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.half_precision import Bfloat16
from autosched.workloads.lines import parse_line
from autosched.workloads.matmul import BatchMatmul, Dense
from autosched.workloads.post_ops import RELU
from autosched.workloads.quantized import Quantized
from autosched.workloads.tensor import INT16
from tests.support import CPUS

# With it, every space runs its default and so many sampled schedules.
MORE_SCHEDULES = int(os.environ.get("AUTOSCHED_TEST_SCHEDULES", "0"))
FUSED = Epilogue.of(True, True, RELU)
LAST = ("nhwc", "nhwc")
PADDED = Conv2d(1, 19, (7, 9), 70, (3, 3), padding=(1, 1, 1, 1), layouts=LAST, epilogue=FUSED)
GROUPED = Conv2d(2, 14, (9, 5), 38, (2, 3), (2, 1), (1, 2), (0, 2, 1, 1), 2, layouts=LAST)
DEPTHWISE = replace(PADDED, channels=70, groups=70)
# Its rows are whole steps of any vector instruction, so they can be read in place.
ALIGNED = Dense(1, 41, 136, 66, epilogue=Epilogue.of(True, False, None))
BATCHED = BatchMatmul(3, 19, 37, 45)
ATTENTION = parse_line("attention_bfloat16|s+4_19_37_45_21|n+2_2|add0+1710_0_855_0_45")
FLOAT_OUTPUT = frozenset(["output"])
_IN_EVERY_TEMPLATE = ("avx512 pmaddwd crossed", "avx512 vpdpwssd", "neon integer multiply")


def cpu_for(dot):
    return replace(CPUS[dot.arch], features=dot.features)


def rows(*arches):
    return [dot for dot in DOT_INSTRUCTIONS if dot.arch in arches]


def row_name(dot):
    return f"{dot.arch} {dot.name}"


def products_for(dot):
    """Returns workloads with byte, BF16 and float32 results. Floats show one wrong product."""
    if not dot.is_integer:
        stored = [Bfloat16(operation=operation) for operation in (PADDED, ALIGNED, BATCHED)]
        return [*stored, Bfloat16.of(GROUPED), ATTENTION]
    return [
        Quantized(operation=PADDED, requantized=True),
        Quantized(operation=GROUPED, float_tensors=FLOAT_OUTPUT, asymmetric=True),
        Quantized(operation=ALIGNED, float_tensors=FLOAT_OUTPUT),
    ]


def windows():
    """Returns the INT8 and BF16 workloads that no dot instruction serves."""
    pool = "pool_int8|i+1_70_9_7|w+3_3|o+1_70_5_4|ws+2_2|wd+1_1|p+1_1|l+nhwc_nhwc|f+"
    pools = [parse_line(pool + function) for function in ("max", "mean")]
    return [Quantized(operation=DEPTHWISE), Bfloat16(operation=DEPTHWISE), *pools]


def harness_for(workload, cpu, threads=1):
    return CpuHarness(workload, Machine(cpu, threads))


def spaces_held_to(dot, harness):
    """Returns the spaces that can take the instruction, and leaves them no other."""
    spaces = [space for space in harness.spaces if space._takes(dot)]
    for space in spaces:
        space.instructions = {DOT_INSTRUCTIONS.index(dot): replace(dot, has_run=True)}
    return spaces


def sampled(space, count):
    points = space.sample(np.random.default_rng(0), count) if count else []
    return [space.schedule(point) for point in points]


def expect_right(harness, schedule, builder):
    executable = harness.load(builder.build(harness.program(schedule)))
    assert harness.fault(schedule, executable) is None, (harness.workload.line, schedule)


def schedules_of(space):
    return [space.default, *sampled(space, MORE_SCHEDULES)]


def expect_right_products(dot, builder):
    """Runs the first product's default, and a sampled schedule of every other space."""
    workloads = products_for(dot)
    # The many 16-bit rows share most of their code, so each takes one workload.
    if not MORE_SCHEDULES and dot.broadcast == INT16:
        workloads = workloads[:1] if row_name(dot) in _IN_EVERY_TEMPLATE else workloads[1:2]
    for number, workload in enumerate(workloads):
        harness = harness_for(workload, cpu_for(dot), threads=2)
        for space in spaces_held_to(dot, harness):
            is_first = not number and space is harness.spaces[0]
            usual = [space.default] if is_first else sampled(space, 1)
            for schedule in schedules_of(space) if MORE_SCHEDULES else usual:
                expect_right(harness, schedule, builder)
