import json
from pathlib import Path

import pytest
import tvm

from autosched import ApplyTunedKernels
from autosched.graph.onnx_file import load_model
from autosched.graph.onnx_import import to_relax
from autosched.workloads.lines import parse_line
from tests.formats.test_export import judge
from tests.models import Net, residual_net
from tests.support import autosched


def test_a_model_builds_for_an_absent_gpu_and_uses_its_records(connection):
    model = residual_net()
    lines = autosched("extract", model, "--device", "a100").stdout.split()
    assert not any("nchwc" in line for line in lines)
    judge(connection, parse_line(lines[0]).bare)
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
    x = net.ConvTranspose(net.Softmax(net.input(1, 4, 6, 6)), net.weights(4, 2, 3, 3))
    done = autosched("compile", net.save(x), "--device", "v100", "--no-check")
    assert done.returncode == 0, done.stderr
    assert "(generic)" in done.stdout


def test_the_pass_serves_a_cuda_target():
    path, target = residual_net(), tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
    apply = ApplyTunedKernels(target=target)
    tvm.compile(apply(to_relax(path, load_model(path, {}))), target)
    assert all(kernel.schedule["template"].startswith("cuda.") for kernel in apply.coverage)


def test_a_device_of_the_other_kind_is_refused():
    done = autosched("compile", residual_net(), "--target", "cpu", "--device", "a100")
    assert done.returncode == 2 and "--target cuda" in done.stderr


@pytest.mark.gpu
def test_a_model_is_checked_on_a_real_gpu():
    if not tvm.cuda().exist:
        pytest.skip("TVM's CUDA runtime does not load")
    done = autosched("compile", residual_net(), "--target", "cuda", "--json")
    assert json.loads(done.stdout)["times"]["relative_error"] < 1e-4
