"""Builds whole INT8 and BF16 models for CPUs that have more instructions than this one."""

import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tvm
from onnxruntime import quantization
from tvm import relax

import autosched
from autosched.backends.cpu import instruction_check
from autosched.backends.cpu.dot_instructions import DOT_INSTRUCTIONS
from autosched.backends.cpu.templates.low_precision.product.space import PanelProduct
from autosched.db.store import Store
from autosched.devices.host import detect_cpu
from autosched.devices.machine import Machine
from autosched.graph.onnx.file import load_model
from autosched.graph.onnx.importer import to_relax
from autosched.system.onnx_runtime import open_session
from autosched.workloads.lines import parse_line
from tests.backends.x86_model import modelled, without_faults
from tests.models import Net
from tests.support import CPUS, timed

pytestmark = [
    pytest.mark.skipif(detect_cpu().arch == "neon", reason="links and runs x86 code"),
    pytest.mark.usefixtures("no_tracker"),
]

DATA = np.random.default_rng(0).standard_normal((1, 32, 8, 8)).astype(np.float32)
ZEN_4 = replace(CPUS["avx512"], features=frozenset(["avx512_vnni", "avx512_bf16"]))
SAPPHIRE_RAPIDS = replace(ZEN_4, features=ZEN_4.features | {"amx_int8", "amx_bf16"})


class OneSample(quantization.CalibrationDataReader):
    def __init__(self):
        self._samples = iter([{"in0": DATA}])

    def get_next(self):
        return next(self._samples, None)


def model_in(precision):
    net = Net()
    x = net.Relu(net.conv(net.input(*DATA.shape), 32, 64, size=1))
    path = net.save(net.conv(x, 64, 32, size=1))
    if precision == "bf16":
        return path
    # With such weights, ONNX Runtime is exact on AVX2 too.
    options = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(path, "int8.onnx", OneSample(), **options)
    return Path("int8.onnx")


def described(cpu):
    Path("cpu.json").write_text(json.dumps(cpu.description))
    return "cpu.json"


def disassembly(library):
    return subprocess.run(["objdump", "-d", library], capture_output=True, text=True).stdout


def applied(path, **options):
    return autosched.ApplyTunedKernels(threads=1, **options)(to_relax(path, load_model(path, {})))


def expect_right(executable, path):
    run = relax.VirtualMachine(executable, tvm.cpu())["main"]
    result = run(tvm.runtime.tensor(DATA)).numpy()
    (expected,) = open_session(path.read_bytes(), 1).run(None, {"in0": DATA})
    assert np.linalg.norm(result - expected) < 0.01 * np.linalg.norm(expected)


def llvm(**options):
    return tvm.target.Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", **options})


@pytest.fixture
def all_proven(monkeypatch):
    verdicts = dict.fromkeys(DOT_INSTRUCTIONS, True)
    monkeypatch.setattr(instruction_check, "verdicts_here", lambda: verdicts)


@pytest.mark.parametrize(
    ("cpu", "precision", "mnemonics"),
    [
        (ZEN_4, "float32", ["vpdpbusd", "vpackuswb"]),
        (ZEN_4, "bf16", ["vdpbf16ps", "vcvtneps2bf16"]),
        (SAPPHIRE_RAPIDS, "float32", ["ldtilecfg", "tdpbusd"]),
        (SAPPHIRE_RAPIDS, "bf16", ["ldtilecfg", "tdpbf16ps", "vcvtneps2bf16"]),
    ],
)
def test_a_library_for_a_described_cpu_has_its_instructions(all_proven, cpu, precision, mnemonics):
    options = {"device": described(cpu), "precision": precision, "check": False}
    autosched.compile_model(model_in(precision), "model.so", **options)
    code = disassembly("model.so")
    assert [mnemonic for mnemonic in mnemonics if mnemonic not in code] == []
    assert not re.search(r"(call|jmp).*<autosched_(dot|to)_bf16(@plt)?>", code)


def test_an_unproven_instruction_comes_from_a_record_alone(monkeypatch, connection, caplog):
    monkeypatch.setattr(instruction_check, "verdicts_here", dict)
    path, options = model_in("float32"), {"device": described(SAPPHIRE_RAPIDS), "db": "kernels.db"}
    result = autosched.compile_model(path, "untuned.so", check=False, **options)
    assert "tdpbusd" not in disassembly("untuned.so")
    assert re.search("do without .*tdpbusd.*cannot be checked", caplog.text)

    machine, store = Machine(SAPPHIRE_RAPIDS, 1), Store(connection)
    line = next(k.workload for k in result.kernels if "convolution" in (k.workload or ""))
    space = PanelProduct(parse_line(line), machine)
    schedules = map(space.schedule, space.sample(np.random.default_rng(0), 200))
    schedule = next(s for s in schedules if space.instruction(s).name == "tdpbusd")
    store.add_trial(store.add_kernel(machine, line), None, timed(schedule, 0.5))
    autosched.compile_model(path, "tuned.so", check=False, **options)
    assert "tdpbusd" in disassembly("tuned.so")


def test_tvms_own_build_gives_a_right_int8_model_here():
    path, target = model_in("float32"), tvm.target.Target(detect_cpu().tvm_target)
    expect_right(relax.build(applied(path, target=target), target), path)


@pytest.mark.parametrize(
    ("mcpu", "precision", "mnemonic"),
    [
        ("cascadelake", "float32", "vpdpbusd"),
        ("znver4", "bf16", "vdpbf16ps"),
        ("sapphirerapids", "float32", "tdpbusd"),
        ("sapphirerapids", "bf16", "tdpbf16ps"),
    ],
)
def test_tvms_own_build_uses_the_targets_instructions(
    all_proven, monkeypatch, mcpu, precision, mnemonic
):
    # On a CPU with AVX-512, the pass would keep to the features that it has.
    monkeypatch.setattr("autosched.devices.host.detect_cpu", lambda: CPUS["avx2"])
    path, target = model_in(precision), llvm(mcpu=mcpu)
    built = relax.build(applied(path, target=target, precision=precision), target).mod
    (kernels,) = built.imports
    assert mnemonic in kernels.inspect_source("asm")
    built.write_to_file("model.vm")
    executable = tvm.get_global_func("ffi.Module.load_from_file.relax.VMExecutable")("model.vm")
    executable.import_module(modelled(kernels))
    with without_faults():
        expect_right(executable, path)


@pytest.mark.parametrize(
    ("cpu", "target", "lacking"),
    [
        (CPUS["avx2"], {}, "avx2"),
        (CPUS["avx512"], {"mcpu": "knl"}, "avx512bw"),
        (ZEN_4, {"mcpu": "skylake-avx512"}, "avx512vnni"),
        (SAPPHIRE_RAPIDS, {"mcpu": "znver4"}, "amx-int8"),
        (CPUS["sse2"], {"mtriple": "aarch64-linux-gnu"}, "sse2"),
        (replace(CPUS["neon"], features=frozenset(["asimddp"])), {"mcpu": "znver4"}, "dotprod"),
        (CPUS["avx2"], None, "target="),
    ],
)
def test_a_target_without_the_instructions_gets_float32(all_proven, cpu, target, lacking, caplog):
    target = None if target is None else llvm(**target)
    module = applied(model_in("float32"), device=described(cpu), target=target)
    assert re.search(f"{lacking}.*computes in float32", caplog.text)
    assert "llvm." not in module.script()


def test_a_target_with_more_instructions_than_the_device_is_taken():
    target = llvm(mcpu="znver4")
    module = applied(model_in("float32"), device=described(CPUS["avx2"]), target=target)
    assert "vpmadd" in relax.build(module, target).mod.imports[0].inspect_source("asm")
