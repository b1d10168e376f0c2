"""Tests the register tile alone, with rows of the table of dot instructions."""

from dataclasses import replace

import numpy as np
import pytest
import tvm_ffi

from autosched.backends.cpu import dot_instructions
from autosched.backends.cpu.build import build_module
from autosched.backends.cpu.dot_instructions import DOT_INSTRUCTIONS, dot_instruction
from autosched.backends.cpu.emitter import Emitter
from autosched.backends.cpu.harness import CpuHarness
from autosched.backends.cpu.microkernel import DepthLoop, RegisterTile
from autosched.devices.host import detect_cpu, local_machine
from autosched.workloads.matmul import Dense
from autosched.workloads.tensor import FLOAT32
from tests.support import CPUS, SMALL, WIDE_POINTWISE

ROWS, VECTORS, STEPS = 3, 2, 6


@pytest.fixture
def add_row(monkeypatch):
    table = list(dot_instructions.DOT_INSTRUCTIONS)
    monkeypatch.setattr(dot_instructions, "DOT_INSTRUCTIONS", table)
    return table.append


def row_named(arch, name):
    return next(dot for dot in DOT_INSTRUCTIONS if (dot.arch, dot.name) == (arch, name))


def one_tile(dot):
    """Returns a function of [row][step][value] by [step][column][value], to [row][column]."""
    code = Emitter(dot.sums)
    columns = VECTORS * dot.lanes
    left = code.parameter("left", ROWS * STEPS * dot.depth, dot.broadcast)
    right = code.parameter("right", STEPS * columns * dot.depth, dot.vector)
    output = code.parameter("output", ROWS * columns)
    sums = RegisterTile(code, dot, ROWS, VECTORS)

    def operands(step):
        rows = [(row * STEPS + step) * dot.depth for row in range(ROWS)]
        vectors = [(step * columns + n * dot.lanes) * dot.depth for n in range(VECTORS)]
        return (
            [sums.load_broadcast(left, at) for at in rows],
            [sums.load_vector(right, at) for at in vectors],
        )

    sums.clear()
    sums.multiply(DepthLoop(code, STEPS, unroll=2), operands)
    sums.store(output, lambda row, vector: row * columns + vector * dot.lanes)
    return code.function()


@pytest.mark.skipif(detect_cpu().arch == "neon", reason="runs an x86 instruction")
def test_an_instruction_that_sums_pairs_of_integers_gives_their_exact_product():
    dot = row_named("sse2", "pmaddwd")
    rng = np.random.default_rng(0)
    left = rng.integers(-999, 999, (ROWS, STEPS, 2), np.int16)
    right = rng.integers(-999, 999, (STEPS, VECTORS * dot.lanes, 2), np.int16)
    output = np.empty((ROWS, VECTORS * dot.lanes), np.int32)
    product = build_module(one_tile(dot), CPUS["sse2"])["main"]
    product(*(tvm_ffi.from_dlpack(array.reshape(-1)) for array in (left, right, output)))
    np.testing.assert_array_equal(output, np.einsum("rsv,scv->rc", left.astype(int), right))


@pytest.mark.parametrize(("arch", "mnemonic"), [("avx512", "vpdpbusd"), ("neon", "sdot")])
def test_an_instruction_is_built_for_a_cpu_that_lists_its_feature(arch, mnemonic):
    dot = row_named(arch, mnemonic)
    cpu = replace(CPUS[arch], features=dot.features)
    assert dot.runs_on(cpu)
    assert not dot.runs_on(CPUS[arch])
    assembly = build_module(one_tile(dot), cpu).inspect_source("asm")
    assert assembly.count(mnemonic) == 2 * ROWS * VECTORS


@pytest.mark.parametrize("workload", [SMALL, WIDE_POINTWISE, Dense(1, 5, 24, 20)])
def test_every_product_multiplies_with_the_row(add_row, workload):
    machine = local_machine(1)
    usual = dot_instruction(machine.device, FLOAT32, FLOAT32)
    add_row(replace(usual, intrinsic="llvm.fma", arguments=("broadcast", "vector", "sums")))
    harness = CpuHarness(workload, machine)
    for space in harness.spaces:
        schedule = space.default
        if "instruction" in schedule.knobs:
            added = len(dot_instructions.DOT_INSTRUCTIONS) - 1
            schedule = space.refit(schedule.knobs | {"instruction": added})
        (core,) = (stage for stage in space.program(schedule).stages if stage.name == "core")
        assert "llvm.fma" in core.code.lower().script(), space.template
        assert harness.fault(schedule, harness.executable(schedule)) is None
