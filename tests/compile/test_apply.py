"""Runs the pass in a pipeline of TVM's own."""

import numpy as np
import pytest
import tvm
from tvm import relax

import autosched
from autosched.backends.cpu.templates.pointwise.space import PointwiseConv2d
from autosched.compile.build import build_model
from autosched.db.store import Store
from autosched.devices.host import detect_cpu, local_machine
from autosched.graph.isolation import module_of
from autosched.lookup.choose import Lookup
from autosched.workloads.conv2d import Conv2d
from tests.models import Net, checked
from tests.support import FakeRunner, run_tuner, timed

CONV = Conv2d(1, 16, (9, 9), 32, (3, 3), padding=(1, 1, 1, 1))
RNG = np.random.default_rng(0)
DATA, WEIGHTS = (RNG.standard_normal(s, np.float32) for s in ((1, 16, 9, 9), (32, 16, 3, 3)))
GAIN, SHIFT, MEAN, VARIANCE = RNG.random((4, 32, 1, 1), np.float32) + 0.5
NORMALIZED = (CONV.reference({"data": DATA, "weights": WEIGHTS}) - MEAN) / np.sqrt(VARIANCE + 1e-5)
EXPECTED = np.maximum(NORMALIZED * GAIN + SHIFT, 0)


def network(weights_as_input=False):
    builder, inputs = (
        relax.BlockBuilder(),
        [relax.Var("x", relax.TensorType(DATA.shape, "float32"))],
    )
    weights = relax.const(WEIGHTS)
    if weights_as_input:
        inputs.append(weights := relax.Var("w", relax.TensorType(WEIGHTS.shape, "float32")))
    with builder.function("main", inputs):
        with builder.dataflow():
            convolved = relax.op.nn.conv2d(inputs[0], weights, padding=1)
            statistics = [relax.const(x.ravel()) for x in (GAIN, SHIFT, MEAN, VARIANCE)]
            normalized = builder.emit(
                relax.op.nn.batch_norm(convolved, *statistics, 1, training=False)
            )
            output = builder.emit_output(relax.op.nn.relu(normalized[0]))
        builder.emit_func_output(output)
    return builder.get()


@pytest.mark.parametrize("pipeline", ["default", "fusing"])
@pytest.mark.parametrize("weights_as_input", [False, True])
def test_a_plain_lists_record_serves_the_fused_kernel(connection, pipeline, weights_as_input):
    run_tuner(connection, {CONV: 1}, FakeRunner(local_machine(None)), trials=8)
    target = tvm.target.Target(detect_cpu().tvm_target)
    apply = autosched.ApplyTunedKernels(db="kernels.db", target=target)
    module = tvm.transform.Sequential([apply])(network(weights_as_input))
    assert (apply.coverage[0].source, apply.coverage[0].count) == ("tuned", 1)
    assert weights_as_input or [k.workload for k in apply.coverage] == [f"{CONV.line}|e+bias_relu"]
    passes = relax.get_default_pipeline(target) if pipeline == "fusing" else "default"
    machine = relax.VirtualMachine(tvm.compile(module, target, relax_pipeline=passes), tvm.cpu())
    inputs = map(tvm.runtime.tensor, (DATA, WEIGHTS)[: 1 + weights_as_input])
    np.testing.assert_allclose(machine["main"](*inputs).numpy(), EXPECTED, atol=1e-4)


@pytest.mark.parametrize("pipeline", ["ours", "TVM's"])
def test_a_pointwise_kernels_panel_survives_lowering(connection, pipeline):
    net, machine, store = Net(), local_machine(None), Store(connection)
    path = net.save(net.Relu(net.conv(net.input(1, 67, 31, 33), 67, 29, size=1)))
    conv = Conv2d(1, 67, (31, 33), 29, (1, 1))
    schedule = PointwiseConv2d(conv, machine).refit({"pack": 1})
    store.add_trial(store.add_kernel(machine, conv.line), None, timed(schedule, 0.5))
    result = checked(
        path, Lookup(store, machine), _tvm_build if pipeline == "TVM's" else build_model
    )
    assert [choice.schedule for choice in result.choices.values()] == [schedule]


def _tvm_build(module, builder):
    return tvm.compile(module, tvm.target.Target(builder.host.tvm_target))


def test_nothing_is_silent(caplog):
    autosched.ApplyTunedKernels(target="llvm")(network())
    assert "1 of 1 tunable kernels are not tuned (1 default)" in caplog.text
    assert detect_cpu().arch in ("sse2", "neon") or "the target names no CPU" in caplog.text
    legalized = autosched.ApplyTunedKernels()
    legalized(relax.transform.LegalizeOps()(network()))
    assert any(kernel.workload.startswith("cudnn_convolution") for kernel in legalized.coverage)
    autosched.ApplyTunedKernels(only_tuned=True)(network())
    assert "has no tuned kernel of this module" in caplog.text
    with pytest.raises(autosched.AutoschedError, match="not tuned"):
        autosched.ApplyTunedKernels(strict=True)(network())


def test_symbolic_sizes_are_served_up_to_their_bounds(caplog):
    weights = RNG.standard_normal((24, 24), np.float32) / 5
    x = relax.Var("x", relax.TensorType([2, tvm.tirx.Var("n", "int64"), 24], "float32"))
    y = relax.op.matmul(x, relax.const(weights))
    shares = relax.op.nn.softmax(relax.op.matmul(y, relax.op.permute_dims(x, [0, 2, 1])))
    module = module_of([x], relax.op.matmul(shares, x))
    target = tvm.target.Target(detect_cpu().tvm_target)
    apply = autosched.ApplyTunedKernels(target=target)
    apply(module)
    assert "tir_var_upper_bound" in caplog.text

    module["main"] = module["main"].with_attr("tir_var_upper_bound", {"n": 40})
    module = apply(module)
    assert {kernel.name.split()[0] for kernel in apply.coverage} == {"dense", "attention"}
    passes = relax.get_default_pipeline(target)
    main = relax.VirtualMachine(tvm.compile(module, target, relax_pipeline=passes), tvm.cpu())[
        "main"
    ]
    for length in (1, 7, 40):
        data = RNG.standard_normal((2, length, 24), np.float32)
        powers = np.exp(data.astype(np.float64) @ weights @ data.swapaxes(1, 2))
        expected = powers / powers.sum(axis=2, keepdims=True) @ data
        np.testing.assert_allclose(main(tvm.runtime.tensor(data)).numpy(), expected, atol=1e-4)
    with pytest.raises((ValueError, RuntimeError)):
        main(tvm.runtime.tensor(np.zeros((2, 41, 24), np.float32)))
