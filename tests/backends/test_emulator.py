"""Checks the emulator's PTX against a second source, and that it catches a broken pipeline."""

import re
from dataclasses import replace

import numpy as np
import pytest

from autosched.backends.cuda.elements import narrowed, widened
from autosched.backends.cuda.templates.pipelined import instructions
from autosched.backends.cuda.templates.pipelined.instructions import MMA_INSTRUCTIONS
from autosched.backends.cuda.templates.pipelined.tiles import Tile
from autosched.backends.cuda.text import Text
from autosched.workloads.elements import as_elements, as_numbers
from autosched.workloads.half_precision import Bfloat16, Float16
from autosched.workloads.matmul import Dense
from autosched.workloads.quantized import Quantized
from autosched.workloads.tensor import BFLOAT16, FLOAT16, FLOAT32, INT8
from tests.backends.test_pipelined import fault, space_of
from tests.emulator import Emulated, bank_conflicts

# These are the layouts of CUTLASS's `MMA_Traits` for sm_80 and `Copy_Traits` for sm_75. Each gives
# the sizes and strides of a lane's digits and of a value's, fastest first. They place a value in a
# column-major matrix: [rows, depth] for left, [columns, depth] for right, and [rows, columns].
_SUMS = {4: 32, 8: 1}, [(2, 16), (2, 8)]
_LEFT_AND_RIGHT = {
    FLOAT32: (({4: 16, 8: 1}, [(2, 8), (2, 64)]), ({4: 8, 8: 1}, [(2, 32)])),
    FLOAT16: (({4: 32, 8: 1}, [(2, 16), (2, 8), (2, 128)]), ({4: 16, 8: 1}, [(2, 8), (2, 64)])),
    INT8: (({4: 64, 8: 1}, [(4, 16), (2, 8), (2, 256)]), ({4: 32, 8: 1}, [(4, 8), (2, 128)])),
}
_LEFT_AND_RIGHT[BFLOAT16] = _LEFT_AND_RIGHT[FLOAT16]
# These count 16-bit elements, in the rows that lanes 0 to 31 name.
_LOADED = {
    False: ({32: 2}, [(2, 1), (4, 64)]),
    True: ({4: 16, 8: 1}, [(2, 8), (4, 64)]),
}


def places(layout):
    """Returns the place of each lane's each value."""

    def offsets(digits):
        sizes, strides = zip(*digits, strict=True)
        return np.array(strides) @ np.unravel_index(np.arange(np.prod(sizes)), sizes, order="F")

    lanes, values = layout
    return offsets(lanes.items())[:, None] + offsets(values)


def run_warp(parameters, text, tensors, threads=32):
    kernel = Emulated(f'extern "C" __global__ void k({parameters}) {{\n{text}}}')
    return kernel.run((1, 1, 1), (threads, 1, 1), tensors)[0]


@pytest.mark.parametrize("dtype", MMA_INSTRUCTIONS, ids=lambda dtype: dtype.name)
def test_fragments_lie_as_in_cutlass(dtype):
    mma, rng = MMA_INSTRUCTIONS[dtype], np.random.default_rng(0)
    left, right = rng.integers(0, 200, (16, mma.depth)), rng.integers(-99, 99, (8, mma.depth))
    factors = zip((left, right), _LEFT_AND_RIGHT[dtype], (mma.left, mma.right), strict=True)
    held = [as_elements(x.ravel("F")[places(layout)], kind) for x, layout, kind in factors]
    text = Text()
    mma.multiply(text, "&d[threadIdx.x * 4]", "&a[threadIdx.x * 4]", "&b[threadIdx.x * 2]")
    parameters = f"unsigned* a, unsigned* b, {mma.sums.c_name}* d"
    *_, sums = run_warp(parameters, text, [*held, np.ones(128, mma.sums.name)])
    assert (sums.reshape(32, 4) == 1 + (left @ right.T).ravel("F")[places(_SUMS)]).all()


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_deals_elements_as_in_cutlass(transposed):
    text = Text()
    text.add("__shared__ __align__(16) unsigned char rows[512];")
    instructions.copy_chunk(text, "threadIdx.x * 16", "&source[threadIdx.x * 8]", [])
    instructions.commit_copies(text)
    instructions.wait_for_copies(text, pending=0)
    words = "&loaded[threadIdx.x * 4]"
    instructions.load_matrices(text, words, "threadIdx.x * 16", transposed=transposed)
    tensors = [np.arange(256, dtype=np.uint16), np.zeros(256, np.uint16)]
    _, loaded = run_warp("unsigned short* source, unsigned* loaded", text, tensors)
    assert (loaded.reshape(32, 8) == places(_LOADED[transposed])).all()


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=["fp16", "bf16"])
def test_conversions_round_as_numpy_does(dtype):
    rng = np.random.default_rng(0)
    edges = [
        0,
        -0.0,
        65504,
        65519.9,
        65520,
        1e9,
        np.inf,
        np.nan,
        2049,
        2051,
        2.0**-25,
        3 * 2.0**-25,
    ]
    numbers = rng.standard_normal(1024) * 10.0 ** rng.integers(-9, 6, 1024)
    numbers = np.concatenate([edges, numbers])[:1024].astype(np.float32)
    text = Text()
    text.add(f"x[threadIdx.x] = {widened(text, narrowed(text, 'x[threadIdx.x]', dtype), dtype)};")
    (rounded,) = run_warp("float* x", text, [numbers], threads=1024)
    np.testing.assert_array_equal(rounded, as_numbers(as_elements(numbers, dtype)))


DENSE = Dense(1, 60, 700, 64)
WORKLOADS = [DENSE, Float16(operation=DENSE), Bfloat16(operation=DENSE), Quantized(operation=DENSE)]
_KNOBS = {
    "m_warps": 2,
    "n_warps": 2,
    "m_tiles": 2,
    "n_tiles": 4,
    "slices": 2,
    "split": 1,
    "band": 1,
}
_WAIT = r'asm volatile\("cp.async.wait_group (\d);".*'


def _in_the_loop(pattern, replacement):
    def planted(statements):
        before, loop, rest = statements.partition("for (int step")
        return before + loop + re.sub(pattern, replacement, rest, count=1)

    return planted


FAULTS = {
    "no first wait": lambda statements: re.sub(_WAIT, "", statements, count=1),
    "no wait": _in_the_loop(_WAIT, ""),
    "a wait for too little": _in_the_loop(_WAIT, lambda wait: wait[0].replace(wait[1], "2")),
    "no commit": _in_the_loop(r'asm volatile\("cp.async.commit.*', ""),
    "no barrier": _in_the_loop(r"__syncthreads\(\);", ""),
    "a copy over the slot in use": _in_the_loop(r"copy\(writing", "copy(reading"),
}


def planted_fault(workload, plant):
    space = space_of(workload)
    program = space.program(space.refit(space.default.knobs | _KNOBS | {"stages": 3}))
    *copies, core = program.stages
    statements = plant(core.code.statements)
    lost = core.code.statements.count("__syncthreads") - statements.count("__syncthreads")
    kernel = replace(core.code, statements=statements, barriers=1 if lost else core.code.barriers)
    return fault(space, replace(program, stages=(*copies, replace(core, code=kernel))))


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.precision)
def test_a_missing_wait_is_caught_in_each_type(workload):
    assert planted_fault(workload, str) is None
    assert planted_fault(workload, FAULTS["no wait"])


@pytest.mark.parametrize("name", FAULTS)
def test_any_other_break_in_the_pipeline_is_caught(name):
    assert planted_fault(WORKLOADS[1], FAULTS[name])


def test_bank_conflicts_are_counted(monkeypatch):
    def conflicts(**knobs):
        space = space_of(Float16(operation=Dense(1, 64, 256, 64)))
        schedule = space.refit(space.default.knobs | _KNOBS | knobs)
        return bank_conflicts(space.program(schedule).stages[-1].code)

    # Four warps copy 4 steps of 128 rows of 8 chunks, and each loads 17 slices of 16 matrices.
    loads = 4 * 17 * 16
    assert conflicts(slices=4, swizzle=1) == conflicts(slices=4, swizzle=0) == (0, 512 + loads)
    # Two padded rows of 4 chunks overlap in one bank.
    assert conflicts(slices=2, swizzle=0)[0] == 512
    monkeypatch.setattr(Tile, "offset", lambda _, row, chunk: f"({row}) * 128 + ({chunk}) * 16")
    assert conflicts(slices=4, swizzle=1)[0] == 7 * loads
