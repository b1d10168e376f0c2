import json
from pathlib import Path

import pytest
import tvm

from autosched import ApplyTunedKernels
from autosched.backends.cuda import nvrtc
from autosched.backends.cuda.driver import Driver
from autosched.backends.cuda.extras import needs_cuda_12
from autosched.backends.cuda.machine_code import machine_code
from autosched.backends.cuda.tvm_runtime import _fix
from autosched.backends.registry import spaces_for
from autosched.compile.profile import _bound
from autosched.devices.precision import LOOSEST
from autosched.graph.onnx.file import load_model
from autosched.graph.onnx.importer import to_relax
from autosched.lookup.choose import Choice
from autosched.lookup.machines import MachineFlags, resolve_target
from autosched.workloads.lines import parse_line
from autosched.workloads.matmul import Dense
from tests.compile.stand_ins import run_with_cuda_13
from tests.formats.test_export import judge
from tests.models import Net, residual_net
from tests.support import autosched, gpu

pytestmark = pytest.mark.nvidia


def test_a_model_builds_for_an_absent_gpu_and_uses_its_records(connection):
    model = residual_net()
    lines = autosched("extract", model, "--device", "a100").stdout.split()
    assert not any("nchwc" in line for line in lines)
    judge(connection, parse_line(lines[0]).base_op)
    done = autosched(
        "compile", model, "--target", "cuda", "--device", "a100", "--no-check", "--json"
    )
    assert done.returncode == 0, done.stderr
    sources = {k["workload"]: k["source"] for k in json.loads(done.stdout)["kernels"]}
    assert sources.keys() == set(lines) and sources[lines[0]] == "tuned"
    assert f"autosched: {lines[0]}".encode() in Path("model.so").read_bytes()
    assert "tune model.onnx --target cuda" in done.stderr


def test_an_operator_with_no_template_gets_a_gpu_schedule():
    net = Net()
    x = net.ConvTranspose(net.Softmax(net.Sin(net.input(1, 4, 6, 6))), net.input(4, 2, 3, 3))
    done = autosched("compile", net.save(x), "--device", "t4", "--no-check")
    assert done.returncode == 0, done.stderr
    assert "(generic)" in done.stdout and "sum 1x2x8x8 over 4x3x3" in done.stdout


def test_a_build_for_a_v100_warns_or_names_the_extra_that_can():
    done = autosched("compile", residual_net(), "--device", "v100")
    if nvrtc.release() < (13, 0):
        assert done.returncode == 0 and "this library may not load" in done.stderr
    else:
        assert done.returncode == 1 and "pip install 'autosched[cuda]'" in done.stderr


_LOAD = """
sys.modules["cuda"] = sys.modules["autosched"] = None
import numpy, tvm
machine = tvm.relax.VirtualMachine(tvm.runtime.load_module("./model.so"), tvm.cuda())
machine["main"](tvm.runtime.tensor(numpy.zeros((1, 3, 20, 20), "float32"), tvm.cuda()))
"""
_BUILD = """
from autosched.cli.main import app
from autosched.lookup import machines as machine
machine.detect_gpu = lambda ordinal: None
app(["compile", "model.onnx", "--device", "a100"], standalone_mode=False)
from autosched.backends.cuda.tvm_runtime import cuda_device
assert cuda_device(0).exist
"""


@pytest.mark.parametrize("beside_the_runtime", [False, True])
def test_a_library_builds_and_loads_with_no_toolkit(beside_the_runtime, monkeypatch):
    monkeypatch.setenv("CUDA_PATH", "none")
    (folder := Path('odd "folder\\').absolute()).mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    model = residual_net()
    if beside_the_runtime:
        run_with_cuda_13(_BUILD)
    else:
        assert autosched("compile", model, "--device", "a100").returncode == 0
    loaded, *launched = run_with_cuda_13(_LOAD)
    assert loaded == "loaded ELF"
    assert launched[0] == "launched conv2d_0_core_kernel" and "dense" in launched[-1]


def test_a_model_is_built_as_its_kernels_were_when_they_were_timed():
    source = 'extern "C" __global__ void f(float* x) { x[0] = tanhf(x[0]); }'
    timed = nvrtc.compile_cubin(source, "sm_80").image
    assert machine_code(f"#include <cuda/std/cstdint>\n{source}", "sm_80").startswith(timed)


def test_a_card_that_joined_the_catalogue_does_not_make_an_arch_ambiguous():
    flags = [
        MachineFlags(tvm_target={"kind": "cuda", "arch": arch}) for arch in ("sm_86", "sm_90a")
    ]
    names = [resolve_target(each, Path("none.db"), print).machine.device.name for each in flags]
    assert names == ["NVIDIA GeForce RTX 3080", "NVIDIA H100 80GB HBM3"]


def test_the_pass_serves_a_cuda_target():
    path, target = residual_net(), tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
    apply = ApplyTunedKernels(target=target)
    tvm.compile(apply(to_relax(path, load_model(path, {}))), target)
    assert all(kernel.schedule["template"].startswith("cuda.") for kernel in apply.coverage)


@pytest.mark.parametrize(("arch", "precision"), [("sm_80", "fp16"), ("sm_75", "float32")])
def test_the_pass_gives_fp16_to_a_target_that_can_build_it(arch, precision, caplog):
    path, target = residual_net(), tvm.target.Target({"kind": "cuda", "arch": arch})
    apply = ApplyTunedKernels(target=target, device="a100", precision="fp16")
    tvm.compile(apply(to_relax(path, load_model(path, {}))), target)
    assert {kernel.precision for kernel in apply.coverage} == {precision}
    assert ("the target is sm_75" in caplog.text) == (arch == "sm_75")


def test_a_device_of_the_other_kind_is_refused():
    done = autosched("compile", residual_net(), "--target", "cpu", "--device", "a100")
    assert done.returncode == 2 and "--target cuda" in done.stderr


@pytest.mark.gpu
def test_a_model_is_checked_on_a_real_gpu():
    driver = Driver(0)
    if needs_cuda_12(driver.describe().capability, driver.version):
        pytest.skip("TVM's CUDA runtime does not serve this GPU or its driver")
    done = autosched("compile", residual_net(), "--target", "cuda", "--json")
    assert json.loads(done.stdout)["times"]["relative_error"] < 1e-4


def test_a_tf32_kernel_is_bound_by_the_tensor_cores():
    machine, product = gpu().allowing(LOOSEST), Dense(1, 4096, 4096, 4096)
    plain, tf32, pipelined = (
        _bound(Choice(space, space.default, "default"), machine.device.stated_limits, True)[0]
        for space in spaces_for(product, machine)
    )
    assert (plain, tf32, pipelined) == pytest.approx((7.05, 0.881, 0.881), rel=0.01)


def test_a_missing_cudart_is_named_with_its_fix():
    cause = "libcudart.so.13: cannot open shared object file"
    if nvrtc.release() < (13, 0):
        assert _fix(cause) == "run pip install 'autosched[gpu]'"
    else:
        folder = _fix(cause).removeprefix("add ").removesuffix(" to LD_LIBRARY_PATH")
        assert Path(folder, "libcudart.so.13").exists()
