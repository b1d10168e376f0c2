"""Compiles whole models for a GPU in FP16 and BF16, and runs them in TVM over the emulator."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from autosched.compile.launch_graph import graph_obstacle
from autosched.compile.rewrite import Rewriter
from autosched.devices.precision import Precision, Products
from autosched.graph.extract import extract_kernels
from autosched.graph.onnx.file import load_model
from autosched.graph.onnx.importer import to_relax
from autosched.lookup.choose import Lookup
from autosched.workloads.half_precision import Float16
from autosched.workloads.tensor import CHANNELS_LAST, FLOAT16
from tests import models
from tests.compile.stand_ins import autosched_on_emulator, run_with_cuda_13
from tests.models import Net
from tests.support import autosched, gpu

FP16 = gpu().allowing(Precision(products=Products.FP16))

pytestmark = pytest.mark.usefixtures("no_tracker")


def compiled(model, precision, *flags):
    return autosched_on_emulator(
        "compile", model, "--target", "cuda", "--precision", precision, *flags
    )


def wide_net():
    """Has a split reduction, more than 48 KiB of shared memory, and two results."""
    net = Net()
    x = net.input(40, 4096)
    hidden = net.Relu(net.MatMul(x, net.weights(4096, 256) / 4))
    return net.save(net.MatMul(net.Tanh(hidden), net.weights(256, 24)), hidden)


def half_ended_net():
    net = Net()
    x = net.input(2, 8, 6, 6, dtype=TensorProto.FLOAT16)
    path = net.save(net.Relu(net.Conv(x, net.weights(8, 8, 3, 3).astype(np.float16))))
    model = onnx.load(path)
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT16
    onnx.save(model, path)
    return path


def overflowing_net(gain=3e5):
    net = Net()
    hidden = net.MatMul(net.input(4, 16), net.weights(16, 16) * 300)
    return net.save(net.Sigmoid(net.MatMul(net.Mul(hidden, gain / 300), net.weights(16, 8) / gain)))


_CALLS = """
import json, numpy, onnxruntime
from tests.fake_gpu.tvm_on_emulator import events
import autosched
model = autosched.load_model("model.so")
session = onnxruntime.InferenceSession("model.onnx")
rng = numpy.random.default_rng(0)
errors = []
for _ in range(3):
    inputs = {p.name: (4 * rng.random(p.shape)).astype(p.dtype) for p in model.signature.inputs}
    events.clear()
    pairs = zip(model(inputs).values(), session.run(None, inputs), strict=True)
    errors += [float(abs(ours - right).max() / abs(right).max()) for ours, right in pairs]
print(json.dumps([max(errors), events]))
"""


@pytest.mark.parametrize(
    ("build", "precision", "most_error"),
    [
        (models.residual_net, "fp16", 3e-3),
        (models.mobile_net, "bf16", 3e-2),
        (models.branching_net, "fp16", 1e-2),
        (models.attention_net, "fp16", 2e-2),
        (models.residual_net, "float32", 1e-5),
        (wide_net, "fp16", 1e-2),
        (half_ended_net, "fp16", 3e-3),
    ],
)
def test_a_model_passes_its_check_and_replays_one_graph(build, precision, most_error, fake_gpu):
    done = compiled(build(), precision, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["checked"] and result["precision"] == precision
    assert {k["precision"] for k in result["kernels"] if k["is_product"]} == {precision}
    assert "PyTorch is missing" in result["uncompared"] and "no speed is claimed" in done.stderr
    error, events = json.loads(run_with_cuda_13(_CALLS)[-1])
    assert error < most_error
    assert result["is_graphed"] and events.count("graph") == 1 and len(events) <= 4


_KEPT_RESULTS = """
import numpy, tvm
import tests.fake_gpu.tvm_on_emulator
main = tvm.relax.VirtualMachine(tvm.runtime.load_module("./model.so"), tvm.cuda())["main"]
inputs = [numpy.full((40, 4096), value, "float32") for value in (1, -1, 1)]
first, second, third = (main(tvm.runtime.tensor(x, tvm.cuda())) for x in inputs)
for a, b, c in zip(first, second, third, strict=True):
    assert (a.numpy() == c.numpy()).all() and (a.numpy() != b.numpy()).any()
"""


def test_a_replay_leaves_earlier_results_alone_in_plain_tvm(fake_gpu):
    done = compiled(wide_net(), "fp16", "--no-check", "--json")
    assert any(
        k["schedule"]["knobs"].get("split", 1) > 1 for k in json.loads(done.stdout)["kernels"]
    )
    run_with_cuda_13(_KEPT_RESULTS)


_TF32_ON_ARGUMENTS = """
import tests.fake_gpu.tvm_on_emulator
import tvm
from pathlib import Path
from autosched.backends.registry import CUDA, spaces_for
from autosched.compile.build import build_model
from autosched.compile.guard import Reference, Running
from autosched.compile.rewrite import Rewriter
from autosched.devices.precision import LOOSEST
from autosched.graph.onnx.file import load_model
from autosched.graph.onnx.importer import to_relax
from autosched.lookup.choose import Choice, Lookup, Source

def last_template(workload):
    *_, space = spaces_for(workload, machine)
    print(space.template)
    return Choice(space, space.default, Source.TUNED)

machine = CUDA.local_target().machine.allowing(LOOSEST)
model = load_model(Path("model.onnx"), {})
module = Rewriter(to_relax(Path("model.onnx"), model), Lookup(None, machine)).rewrite(last_template)
reference = Reference(model, threads=1)
executable = build_model(module.module, CUDA.model_builder(machine))
running = Running(executable, reference.inputs, tvm.cuda())
for _ in range(2):
    reference.check(running.run(), LOOSEST.model_tolerance)
"""


def test_pipelined_tf32_packs_weights_that_are_arguments_in_each_call(fake_gpu):
    net = Net()
    net.save(net.Conv(net.input(1, 6, 9, 9), net.input(10, 6, 3, 3), pads=[1] * 4))
    assert run_with_cuda_13(_TF32_ON_ARGUMENTS) == ["cuda.pipelined_tf32"]


@pytest.mark.torch
@pytest.mark.parametrize(
    ("build", "precision"), [(models.residual_net, "fp16"), (models.attention_net, "bf16")]
)
def test_the_opponent_is_pytorch_on_the_same_gpu(build, precision, fake_libraries):
    done = compiled(build(), precision, "--json")
    result = json.loads(done.stdout)
    assert result["uncompared"] is None
    assert result["times"]["library"].endswith(
        f"({precision.upper()}, channels-last, in a CUDA graph)"
    )
    assert 0 < result["times"]["library_relative_error"] < 0.05
    assert "That of ONNX Runtime" in done.stderr


def test_profile_takes_each_kernel_from_the_devices_events(fake_gpu):
    done = autosched_on_emulator(
        "profile", models.residual_net(), "--target", "cuda", "--precision", "fp16", "--json"
    )
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)["kernels"]
    # The double's clock gives a launch 5 to 8 us, and the emulator takes milliseconds.
    assert len(kernels) == 6 and all(0.004 < kernel["model_ms"] < 0.02 for kernel in kernels)


def test_the_check_catches_an_overflow_and_bf16_has_none(fake_gpu):
    done = compiled(overflowing_net(), "fp16")
    assert done.returncode == 1 and not Path("model.so").exists()
    assert "FP16 overflows past 65504" in done.stderr and "--precision bf16" in done.stderr
    assert compiled(overflowing_net(), "bf16").returncode == 0


@pytest.mark.nvidia
def test_an_overflow_is_caught_with_no_gpu_and_real_inputs_can_clear_it():
    command = "compile", overflowing_net(), "--device", "a100", "--precision", "fp16"
    done = autosched(*command)
    assert done.returncode == 1 and "FP16 overflows" in done.stderr and "--inputs" in done.stderr
    np.savez("small.npz", in0=np.full((2, 4, 16), 1e-3, np.float32))
    done = autosched(*command, "--inputs", "small.npz", "--json")
    assert "only the range of FP16" in json.loads(done.stdout)["check"]["not_checked"][0]


@pytest.mark.nvidia
@pytest.mark.parametrize("build", [half_ended_net, wide_net, models.attention_net])
def test_a_model_builds_with_nvrtc_alone(build):
    done = autosched("compile", build(), "--device", "h100", "--precision", "fp16")
    assert done.returncode == 0, done.stderr
    assert b"mma.sync.aligned.m16n8k16" in Path("model.so").read_bytes()


def test_images_stay_channels_last_and_in_fp16_from_layer_to_layer():
    first, *inner, last = (k.workload for k in extract_kernels(models.residual_net(), {}, FP16))
    assert first.output.dtype == FLOAT16 and last.float_tensors == {"output"}
    for layer in inner:
        assert isinstance(layer, Float16) and not layer.float_tensors
        assert layer.operation.layouts == (CHANNELS_LAST, CHANNELS_LAST)


def test_weights_that_would_overflow_keep_their_product_in_float32():
    net = Net()
    path = net.save(
        net.MatMul(net.MatMul(net.input(4, 16), net.weights(16, 16) * 1e6), net.weights(16, 8))
    )
    assert [k.workload.precision for k in extract_kernels(path, {}, FP16)] == ["float32", "fp16"]


@pytest.mark.parametrize("card", ["v100", "t4"])
def test_an_older_card_is_told_why_it_computes_in_float32(card):
    done = autosched("extract", models.residual_net(), "--device", card, "--precision", "fp16")
    assert "using float32" in done.stderr and "from sm_80 on" in done.stderr
    assert done.returncode == 0 and "float16" not in done.stdout


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda net, x: net.Cast(net.NonZero(x), to=TensorProto.FLOAT), "outside a kernel"),
        (lambda net, x: net.Reshape(x, net.input(2, dtype=TensorProto.INT64)), "size depends"),
    ],
)
def test_a_model_that_a_replay_could_get_wrong_gets_no_graph(build, cause):
    net = Net()
    path = net.save(net.Tanh(build(net, net.Relu(net.input(12)))))
    lookup = Lookup(None, FP16)
    module = Rewriter(to_relax(path, load_model(path, {})), lookup).rewrite(lookup.choose).module
    assert cause in graph_obstacle(module)
