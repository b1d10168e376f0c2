"""Runs `experiments.gpu_check` against the test doubles, on a machine without TVM or MLflow."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from autosched.backends.cuda.cubins import kernels_of
from autosched.backends.registry import CUDA, spaces_for
from autosched.devices.precision import LOOSEST
from experiments.gpu_check import HALF_PRODUCTS, PRODUCTS
from tests.measure.test_cuda import TINY
from tests.support import autosched, gpu, listed_kernels, write_list


def gpu_check(*arguments):
    Path("absent").mkdir()
    for name in ("tvm", "tvm_ffi", "mlflow", "onnx", "onnxruntime", "typer"):
        Path("absent", f"{name}.py").write_text("raise ImportError(__name__)")
    path = f"{Path('absent').resolve()}:{os.environ['PYTHONPATH']}"
    options = ["--out", "out", "--list", write_list(TINY), "--trials", 3, "--side", 64]
    options += ["--no-model", *arguments]
    command = [sys.executable, "-m", "experiments.gpu_check", *map(str, options)]
    status = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}).returncode
    return status, json.loads(Path("out/results.json").read_text())


@pytest.mark.torch
def test_it_checks_every_template_and_tunes_beside_the_library(fake_libraries):
    status, results = gpu_check("--samples", 1)
    assert (status, results["failures"]) == (0, [])
    checked = {row["schedule"]["template"] for row in results["templates"]}
    need_tvm = {"cuda.sketch", "cuda.rule"}
    assert checked == {template.template for template in CUDA.templates} - need_tvm
    searches = "float32", "tf32", "fp16", "fp16-cubed"
    assert all(results[name]["totals"]["speedup_vs_library"] for name in searches)
    kernels = listed_kernels(autosched("status", "--db", "out/kernels.db", "--json"))
    assert sorted((k["trials"], k["origin"]) for k in kernels) == [
        (n, "measured") for n in (3, 3, 4)
    ]
    assert results["fp16"]["kernels"][0]["library"] == "cuDNN double (FP16)"
    assert results["fp16-cubed"]["kernels"][0]["library"].endswith("(FP16)")


def test_it_goes_on_past_each_failure(fake_gpu, monkeypatch):
    *_, winograd, tensor_cores, _ = spaces_for(PRODUCTS[0], gpu().allowing(LOOSEST))
    faults = {
        kernels_of(space.program(space.default))[0].digest: fault
        for space, fault in ((winograd, "build_error"), (tensor_cores, "sticky"))
    }
    monkeypatch.setenv("FAKE_GPU_FAULTS", json.dumps(faults))
    status, results = gpu_check("--samples", 0)
    first, second, *others = results["failures"]
    assert status == 1 and "winograd4" in first and "cuda.tf32" in second
    assert len(others) == len(PRODUCTS + HALF_PRODUCTS) + 4 and all(
        "library" in failure for failure in others
    )
    assert results["tf32"]["totals"]["total_trials"] == 4


def test_it_ends_on_time_when_a_kernel_hangs(fake_gpu, monkeypatch):
    space = spaces_for(PRODUCTS[0], gpu())[0]
    digest = kernels_of(space.program(space.default))[0].digest
    monkeypatch.setenv("FAKE_GPU_FAULTS", json.dumps({digest: "timeout"}))
    status, results = gpu_check("--seconds", 10)
    assert status == 1 and results["failures"][0] == "the templates: it ran out of time"
    assert len(results["seconds"]) == 6
