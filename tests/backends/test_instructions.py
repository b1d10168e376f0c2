"""Holds every x86 dot instruction to its disassembly, and to a model of what it does."""

import re
from dataclasses import replace

import numpy as np
import pytest

from autosched.backends.cpu import harness as harness_module
from autosched.backends.cpu import instruction_probe
from autosched.backends.cpu.build import LlvmBuilder, build_module
from autosched.backends.cpu.dot_instructions import DOT_INSTRUCTIONS, Form, instructions_of
from autosched.backends.cpu.instruction_check import is_proven
from autosched.devices.host import detect_cpu
from autosched.devices.machine import Machine
from tests.backends import instruction_cases as cases
from tests.backends.x86_model import ModelledBuilder
from tests.support import CPUS

pytestmark = pytest.mark.skipif(detect_cpu().arch == "neon", reason="runs x86 code")

ARCHES = ["sse2", "avx2", "avx512"]  # A CPU that has one has those before it.
ROWS = [dot for dot in cases.rows(*ARCHES) if dot.intrinsic or dot.arch == "avx512"]
TDPBUSD = next(dot for dot in ROWS if dot.name == "tdpbusd")


def pattern_of(dot):
    """Returns what matches the instruction at its full width."""
    register = {"sse2": "xmm", "avx2": "ymm", "avx512": "zmm"}[dot.arch]
    if dot.form is Form.MATRIX:
        register = "tmm"
    fused = "mulps" if dot.arch == "sse2" else r"vfmadd\d+ps"
    mnemonic = {"fma": fused, "integer multiply": "vpm(ulld|addwd)"}.get(dot.name)
    # A CPU with AVX-VNNI alone cannot decode the usual encoding.
    prefix = r"\{vex\}\s+" if dot.feature == "avx_vnni" else ""
    return rf"{prefix}{mnemonic or dot.name.split()[0]}\s.*%{register}"


@pytest.mark.parametrize("dot", ROWS, ids=cases.row_name)
def test_each_instruction_is_emitted_and_gives_right_products(dot):
    builder = ModelledBuilder(cases.cpu_for(dot))
    cases.expect_right_products(dot, builder)
    assembly = builder.modules[0].inspect_source("asm")
    assert re.search(pattern_of(dot), assembly)
    assert not re.search(r"(call|jmp)\w*\s.*autosched_", assembly)


@pytest.mark.parametrize("dot", ROWS, ids=cases.row_name)
def test_each_instruction_that_this_cpu_has_gives_right_products(dot):
    host = detect_cpu()
    if ARCHES.index(dot.arch) > ARCHES.index(host.arch) or not dot.features <= host.features:
        pytest.skip("this CPU lacks the instruction")
    cases.expect_right_products(dot, LlvmBuilder(cases.cpu_for(dot)))


@pytest.mark.parametrize("arch", ["avx2", "avx512"])
def test_a_tile_of_three_vectors_is_never_taken_apart_into_scalars(arch):
    conv = replace(cases.PADDED, channels=32, filters=96)
    harness = cases.harness_for(cases.Quantized(operation=conv, requantized=True), CPUS[arch])
    for space in harness.spaces:
        schedule = next(s for s in cases.sampled(space, 200) if s.knobs["tile_vectors"] == 3)
        (core,) = space.program(schedule).stages
        assembly = build_module(core.code.lower(), CPUS[arch]).inspect_source("asm")
        assert not re.search("vinsertps|vpinsrd", assembly), schedule


@pytest.mark.parametrize("dot", [dot for dot in ROWS if not dot.has_run], ids=cases.row_name)
def test_the_probe_passes_an_instruction_that_works(monkeypatch, dot):
    machine = Machine(cases.cpu_for(dot), 1)
    monkeypatch.setattr(instruction_probe, "local_machine", lambda threads: machine)
    builder = ModelledBuilder(machine.device)
    monkeypatch.setattr(harness_module, "LlvmBuilder", lambda cpu: builder)
    assert instruction_probe.fault_of(DOT_INSTRUCTIONS.index(dot)) is None
    narrowing = "packuswb" if dot.is_integer else "cvtneps2bf16"
    assert narrowing in builder.modules[-1].inspect_source("ll")


def test_windows_narrow_their_results_rightly_with_avx512():
    builder = ModelledBuilder(CPUS["avx512"])
    for workload in cases.windows():
        harness = cases.harness_for(workload, builder.cpu)
        cases.expect_right(harness, harness.default, builder)
    assert re.search(r"vpackuswb\s.*%zmm", builder.assembly)


def test_the_models_agree_with_the_instructions_that_this_cpu_has():
    cpu = detect_cpu()
    rows = {dot.intrinsic: dot for dot in instructions_of(cpu).values() if dot.is_integer}
    for dot in filter(is_proven, rows.values()):
        harness = cases.harness_for(cases.products_for(dot)[2], cpu)
        program = harness.program(cases.spaces_held_to(dot, harness)[0].default)
        results = []
        for builder in (LlvmBuilder(cpu), ModelledBuilder(cpu)):
            harness.spoil_output(program.output)
            harness.load(builder.build(program)).run()
            results.append(harness.output.copy())
        # One product is ten thousand times as large as this.
        np.testing.assert_allclose(*results, rtol=0, atol=1e-6, equal_nan=False, err_msg=dot.name)


@pytest.mark.parametrize(
    ("dropped", "fault"),
    [("syscall", "not asked"), ("ldtilecfg", "not configured"), ("tilerelease", "not released")],
)
def test_the_model_of_amx_misses_no_step(dropped, fault):
    def edit(text):
        return re.sub(rf"^ .*call .*@[\w.]*{dropped}\(.*$", "", text, flags=re.M)

    builder = ModelledBuilder(cases.cpu_for(TDPBUSD), edit)
    harness = cases.harness_for(cases.Quantized(operation=cases.Dense(1, 2, 8, 8)), builder.cpu)
    (space,) = cases.spaces_held_to(TDPBUSD, harness)
    with pytest.raises(AssertionError, match=fault):
        cases.expect_right(harness, space.default, builder)


def test_amx_bf16_is_not_used_without_the_instruction_that_rounds_its_results():
    cpu = replace(CPUS["avx512"], features=frozenset(["amx_int8", "amx_bf16"]))
    names = {dot.name for dot in instructions_of(cpu).values()}
    assert names & {"tdpbusd", "tdpbf16ps"} == {"tdpbusd"}
