"""Each test adds a row to the table of dot instructions, and edits nothing else."""

from dataclasses import replace

import numpy as np
import pytest
import tvm_ffi

from autosched.backends.cpu import dot_instructions
from autosched.backends.cpu.build import build_module
from autosched.backends.cpu.dot_instructions import DotInstruction, dot_instruction
from autosched.backends.cpu.emitter import Emitter
from autosched.backends.cpu.harness import CpuHarness
from autosched.backends.cpu.microkernel import DepthLoop, RegisterTile
from autosched.devices.host import detect_cpu, local_machine
from autosched.workloads.matmul import Dense
from autosched.workloads.tensor import FLOAT32, DType
from tests.support import CPUS, SMALL, WIDE_POINTWISE

UINT8, INT8 = DType("uint8", 1, "unsigned char"), DType("int8", 1, "signed char")
INT16, INT32 = DType("int16", 2, "short"), DType("int32", 4, "int")
ROWS, VECTORS, STEPS = 3, 2, 6

PMADDWD = DotInstruction(
    arch="sse2",
    broadcast=INT16,
    vector=INT16,
    sums=INT32,
    depth=2,
    intrinsic="llvm.x86.sse2.pmadd.wd",
    arguments=("broadcast", "vector"),
)
VNNI = DotInstruction(
    arch="avx512",
    feature="avx512_vnni",
    broadcast=UINT8,
    vector=INT8,
    sums=INT32,
    depth=4,
    intrinsic="llvm.x86.avx512.vpdpbusd.512",
)
SDOT = replace(
    VNNI, arch="neon", feature="asimddp", broadcast=INT8, intrinsic="llvm.aarch64.neon.sdot"
)


@pytest.fixture
def add_row(monkeypatch):
    table = list(dot_instructions.DOT_INSTRUCTIONS)
    monkeypatch.setattr(dot_instructions, "DOT_INSTRUCTIONS", table)
    return table.append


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
def test_an_instruction_that_sums_pairs_of_integers_gives_their_exact_product(add_row):
    add_row(PMADDWD)
    dot = dot_instruction(CPUS["sse2"], INT16, INT16)
    rng = np.random.default_rng(0)
    left = rng.integers(-999, 999, (ROWS, STEPS, 2), np.int16)
    right = rng.integers(-999, 999, (STEPS, VECTORS * dot.lanes, 2), np.int16)
    output = np.empty((ROWS, VECTORS * dot.lanes), np.int32)
    product = build_module(one_tile(dot), CPUS["sse2"])["main"]
    product(*(tvm_ffi.from_dlpack(array.reshape(-1)) for array in (left, right, output)))
    np.testing.assert_array_equal(output, np.einsum("rsv,scv->rc", left.astype(int), right))


@pytest.mark.parametrize(("row", "mnemonic"), [(VNNI, "vpdpbusd"), (SDOT, "sdot")])
def test_an_instruction_is_built_for_a_cpu_that_lists_its_feature(add_row, row, mnemonic):
    add_row(row)
    cpu = replace(CPUS[row.arch], features=frozenset([row.feature]))
    assert not row.runs_on(CPUS[row.arch])
    dot = dot_instruction(cpu, row.broadcast, row.vector)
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
        (core,) = (stage for stage in space.program(schedule).stages if stage.name == "core")
        assert "llvm.fma" in core.code.lower().script(), space.template
        assert harness.fault(schedule, harness.executable(schedule)) is None
