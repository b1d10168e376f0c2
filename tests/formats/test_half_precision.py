"""Follows FP16 and BF16 kernels for a GPU through `tune`, `suggest`, `batch` and `export`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from autosched.measure.reference import ReferenceData
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.elements import as_elements
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.lines import parse_line
from autosched.workloads.matmul import Dense
from autosched.workloads.post_ops import RELU
from autosched.workloads.tensor import BFLOAT16, FLOAT16
from tests.emulator import Emulated, unwritten
from tests.support import autosched, listed_kernels, write_list

CONV = Conv2d(
    1, 3, (9, 9), 16, (3, 3), padding=(1, 1, 1, 1), epilogue=Epilogue.of(True, True, RELU)
)
LONG_SUM = Dense(1, 40, 4096, 256)
A100 = "--target", "cuda", "--device", "a100"
_TYPES = {"float16": FLOAT16, "bfloat16": BFLOAT16}

pytestmark = pytest.mark.usefixtures("no_tracker")


def run_as_the_manifest_says(entry):
    """Runs an exported file with no help from its template, and says how its result is wrong."""
    workload = parse_line(entry["workload"])
    reference = ReferenceData(workload)
    buffers = dict(reference.tensors)
    for step, values in entry["weight_moves"]:
        weights = buffers["weights"]
        if step == "pad":
            buffers["weights"] = np.pad(weights, [(0, count) for count in values])
        elif step == "cast":
            buffers["weights"] = as_elements(weights, _TYPES[values[0]])
        else:
            buffers["weights"] = getattr(weights, step)(values)
    for name in buffers.keys() & entry["channels_last"]:
        buffers[name] = buffers[name].transpose(0, 2, 3, 1)
    kernels = Emulated(Path("out", entry["file"]).read_text())
    for launch in entry["launches"]:
        for name, size in launch["arguments"].items():
            dtype = launch["types"][name].replace("bfloat16", "uint16")
            fresh = np.zeros(size, dtype) if name in entry["counters"] else unwritten(size, dtype)
            buffers[name] = np.ascontiguousarray(buffers.get(name, fresh))
            assert (buffers[name].size, buffers[name].dtype) == (size, dtype)
        pointers = [buffers[name].ctypes.data for name in launch["arguments"]]
        options = {"dynamic_bytes": launch["shared_bytes"], "name": launch["name"]}
        assert kernels.launch(launch["grid"], launch["block"], pointers, **options) >= 0
    result = buffers["output"]
    if "output" in entry["channels_last"]:
        batch, channels, *image = workload.output_shape
        result = result.reshape(batch, *image, channels).transpose(0, 3, 1, 2)
    return reference.mismatch(result.reshape(workload.output_shape))


def exported(precision, *flags):
    words = "--format", "cuda", "-o", "out", "--list", "list.txt", "--precision", precision
    done = autosched("export", *A100, *words, *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(Path("out/kernels.json").read_text())["kernels"]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_suggested_kernel_runs_as_its_manifest_says(precision):
    done = autosched("suggest", write_list(CONV, LONG_SUM), *A100, "--precision", precision)
    assert done.returncode == 0, done.stderr
    conv, dense = exported(precision, "--include-predicted")
    assert conv["channels_last"] == ["data", "residual", "output"]
    assert dense["counters"] == ["arrivals"] and dense["launches"][0]["shared_bytes"] > 48 * 2**10
    assert "cudaFuncSetAttribute" in Path("out", dense["file"]).read_text()
    assert [run_as_the_manifest_says(entry) for entry in (conv, dense)] == [None, None]


@pytest.mark.torch
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_tuned_kernel_meets_the_library_in_its_precision(precision, fake_libraries):
    flags = "--target", "cuda", "--precision", precision, "--trials", 3, "--json"
    conv, dense = listed_kernels(autosched("tune", write_list(CONV, LONG_SUM), *flags))
    assert conv["library"] == f"cuDNN double ({precision.upper()})"
    assert dense["library"].endswith(f"({precision.upper()})")
    assert {(form["layout"], form["failure"]) for form in conv["library_forms"]} == {
        ("plain", ""),
        ("channels-last", ""),
    }
    assert [run_as_the_manifest_says(entry) for entry in exported(precision)] == [None, None]


def test_a_batch_is_timed_and_imported(fake_gpu):
    flags = "--precision", "fp16", "--trials", 2, "-o", "batch"
    assert autosched("batch", write_list(CONV, LONG_SUM), *A100, *flags).returncode == 0
    subprocess.run([sys.executable, "batch/timer.pyz"], check=True)
    rows = map(json.loads, filter(None, Path("batch/results.jsonl").read_text().splitlines()))
    assert {row["trial"]["outcome"] for row in rows if "trial" in row} <= {"ok", "cut"}
    assert autosched("import", "batch/results.jsonl").returncode == 0
    assert [entry["origin"] for entry in exported("fp16", "--include-unverified")] == [
        "measured"
    ] * 2


def test_nnfusion_keeps_its_float32_kernels():
    flags = "--precision", "fp16", "--nnfusion", "--json"
    done = autosched("suggest", write_list(LONG_SUM), *A100, *flags)
    assert "NNFusion takes only float32 kernels" in done.stderr
    assert [kernel["workload"] for kernel in json.loads(done.stdout)["kernels"]] == [LONG_SUM.line]


def test_a_command_for_gpus_refuses_another_target():
    done = autosched(
        "batch", write_list(CONV), "--target", "cpu", "--device", "a100", "-o", "batch"
    )
    assert done.returncode == 2 and "--target cuda" in done.stderr
