"""Tests the comparison with cuDNN and cuBLAS, with PyTorch on the CPU in their place."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings

from autosched.backends.cuda.vendor_calls import library_calls
from autosched.measure.reference import ReferenceData
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.matmul import BatchMatmul, Dense
from autosched.workloads.post_ops import RELU, activation_of
from tests.support import autosched, convolutions, listed_kernels, transposed_products, write_list

pytestmark = pytest.mark.torch

FUSED = Conv2d(1, 8, (8, 8), 16, (1, 1), epilogue=Epilogue.of(True, True, RELU))
DENSE = Dense(1, 16, 32, 16)
TUNE = ["--target", "cuda", "--trials", 0]


def checked_forms(workload):
    import torch

    from tests.fake_gpu.torch_on_cpu import add_fused_convolutions

    add_fused_convolutions()
    reference = ReferenceData(workload)
    tensors = {name: torch.from_numpy(array.copy()) for name, array in reference.tensors.items()}
    calls = list(library_calls(torch, workload, tensors))
    for call in 2 * calls:  # A call that changed its operands would be wrong the second time.
        assert reference.mismatch(call.run().numpy()) is None
    return [(call.layout, call.fused) for call in calls]


@settings(max_examples=40)
@given(transposed_products())
def test_every_form_of_a_transposed_product_is_right(workload):
    assert ("plain", False) in checked_forms(workload)


@settings(max_examples=60)
@given(convolutions())
def test_every_form_of_a_convolution_is_right(conv):
    forms = checked_forms(replace(conv, layouts=("nchw", "nchw")))
    assert {layout for layout, _ in forms} == {"plain", "channels-last"}
    assert any(fused for _, fused in forms) == (conv.epilogue.activation == RELU)


@pytest.mark.parametrize(
    ("workload", "count"),
    [
        (replace(FUSED, epilogue=Epilogue.of(True, False, activation_of("clip", 0, 0.5))), 4),
        (DENSE, 2),
        (Dense(1, 3, 20, 7, Epilogue.of(True, False, RELU)), 4),
        (Dense(1, 3, 20, 7, Epilogue.of(False, False, activation_of("clip", 0, 0.5))), 4),
        (Dense(1, 3, 20, 7, Epilogue.of(True, True, RELU)), 2),
        (BatchMatmul(2, 3, 20, 7, Epilogue.of(False, True, RELU)), 1),
    ],
)
def test_every_form_of_the_other_kernels_is_right(workload, count):
    assert len(set(checked_forms(workload))) == count


def test_the_opponent_is_the_fastest_form_in_our_precision(fake_libraries, no_tracker):
    conv, dense = listed_kernels(autosched("tune", write_list(FUSED, DENSE), *TUNE, "--json"))
    times = {(f["precision"], f["layout"], f["fused"]): f["ms"] for f in conv["library_forms"]}
    assert len(times) == 8 and times["FP32", "plain", False] == pytest.approx(0.022)
    assert conv["library"] == "cuDNN double (FP32)"
    assert conv["library_ms"] == times["FP32", "channels-last", True] == pytest.approx(0.0128)
    # Left to themselves, cuDNN uses TF32 and cuBLAS does not.
    assert conv["library_default_ms"] == pytest.approx(0.0064)
    assert dense["library_ms"] == dense["library_default_ms"] == pytest.approx(0.016)
    table = autosched("tune", "list.txt", *TUNE).stdout
    assert "its default" in table and "In its default precision, the library is" in table


def test_a_tf32_winner_meets_the_library_in_tf32(fake_libraries):
    script = """
import json
from autosched.backends.registry import CUDA
from autosched.backends.registry import spaces_for
from autosched.devices.precision import LOOSEST
from tests.measure.test_cuda_library import DENSE
with CUDA.open_runner(CUDA.local_target()) as runner:
    tensor_cores = spaces_for(DENSE, runner.machine.allowing(LOOSEST))[-1]
    verdict = runner.finals(DENSE, [tensor_cores.default], 0.1)
print(json.dumps([verdict.library, verdict.library_ms, verdict.library_default_ms]))
"""
    name, *times = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert name.endswith("(TF32)") and times == pytest.approx([0.008, 0.016])


def test_a_wrong_form_is_reported_and_not_timed(fake_libraries, no_tracker, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_TORCH", "broken")
    done = autosched("tune", write_list(FUSED), *TUNE, "--json")
    assert listed_kernels(done)[0]["library_ms"] == pytest.approx(0.0188)
    assert "channels-last, fused was not timed: its result differs" in done.stderr


def test_mending_pytorch_and_tuning_again_compares_the_kernels(fake_gpu, no_tracker, monkeypatch):
    first = autosched("tune", write_list(DENSE), *TUNE, "--json")
    assert listed_kernels(first)[0]["library_ms"] is None
    assert "cannot use this GPU; uninstall it, and run pip install" in first.stderr
    monkeypatch.setenv("FAKE_GPU_TORCH", "1")
    (kernel,) = listed_kernels(autosched("tune", "list.txt", *TUNE, "--json"))
    assert kernel["library_ms"] == pytest.approx(0.016)


def test_a_pytorch_that_dropped_the_v100_is_named(fake_libraries, no_tracker, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_ARCH", "70")
    done = autosched("tune", write_list(DENSE), *TUNE)
    assert "has no kernels for sm_70; run pip install 'autosched[gpu-cu12]'" in done.stderr
