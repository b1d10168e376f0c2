"""TVM's sketches compete with the templates on some products, and serve only where they won."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax

import autosched
from autosched.backends.cpu.harness import CpuHarness
from autosched.backends.registry import spaces_for
from autosched.commands.train import read_training_groups
from autosched.db.store import Store
from autosched.devices.host import detect_cpu, local_machine
from autosched.graph.isolation import module_of
from autosched.lookup.choose import Lookup, Source
from autosched.spaces.program import SKETCHED
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.matmul import BatchMatmul, Dense
from autosched.workloads.post_ops import RELU, activation_of
from tests.models import Net, checked, rewritten
from tests.support import MACHINE, FakeRunner, run_tuner

SKETCH = "cpu.product.sketch"
PRODUCT = BatchMatmul(6, 8, 32, 24)
DEPTHWISE = Conv2d(1, 4, (6, 48), 4, (3, 3), padding=(1, 1, 1, 1), groups=4)


class Rigged(FakeRunner):
    """Gives every sketch one made-up time, and every other schedule another."""

    def __init__(self, sketch_ratio, machine=MACHINE):
        super().__init__(machine)
        self.ratio = lambda schedule: sketch_ratio if schedule.template == SKETCH else 1.0


@st.composite
def contested(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    activation = one_of(None, RELU, activation_of("clip", -np.inf, 0.5))
    epilogue = Epilogue.of(False, draw(st.booleans()), activation)
    if draw(st.booleans()):
        return BatchMatmul(one_of(1, 3), one_of(1, 7, 16), one_of(1, 20), one_of(4, 24), epilogue)
    kernel, gap = (one_of(1, 3), one_of(1, 2, 5)), one_of(1, 2)
    _, left, _, right = padding = one_of((0, 0, 0, 0), (1, 2, 0, 1))
    image = 7, 52 + gap * (kernel[1] - 1) - left - right
    epilogue = Epilogue.of(draw(st.booleans()), epilogue.residual, activation)
    window = {"stride": (one_of(1, 2), 1), "dilation": (gap, gap), "padding": padding}
    return Conv2d(one_of(1, 2), 3, image, 3, kernel, groups=3, epilogue=epilogue, **window)


@settings(max_examples=12)
@given(contested())
def test_a_products_sketches_are_right(workload):
    harness = CpuHarness(workload, local_machine(None))
    space = harness.spaces[-1]
    assert space.template == SKETCH
    for schedule in (
        space.default,
        *map(space.schedule, space.sample(np.random.default_rng(0), 1)),
    ):
        assert harness.fault(schedule, harness.executable(schedule)) is None, schedule


@pytest.mark.parametrize(
    "workload",
    [
        Dense(1, 8, 32, 24),
        BatchMatmul(12, 384, 64, 384),
        BatchMatmul(12, 49, 32, 49),
        replace(DEPTHWISE, image=(14, 14)),
        replace(DEPTHWISE, channels=8, filters=8, groups=8, layouts=("nchwc", "nchwc")),
    ],
    ids=lambda workload: workload.name,
)
def test_no_trial_is_spent_where_sketches_lose(workload):
    assert SKETCH not in [space.template for space in spaces_for(workload, MACHINE)]


@pytest.mark.parametrize(("ratio", "least", "most"), [(2, 3, 3), (1.1, 8, 16), (0.5, 18, 23)])
def test_trials_go_to_the_families_that_can_still_win(connection, ratio, least, most):
    trials = run_tuner(connection, {PRODUCT: 1}, Rigged(ratio), trials=24).new_trials
    assert least <= Counter(trial.schedule.template for trial in trials)[SKETCH] <= most


def test_a_sketch_serves_only_the_kernel_that_it_was_timed_on(connection):
    run_tuner(connection, {PRODUCT: 1}, Rigged(0.5), trials=6)
    lookup = Lookup(Store(connection), MACHINE)
    own = lookup.choose(PRODUCT)
    assert (own.source, own.schedule.template) == (Source.TUNED, SKETCH)
    for other in (replace(PRODUCT, rows=16), replace(PRODUCT, epilogue=Epilogue((RELU,)))):
        assert lookup.choose(other).schedule.template != SKETCH


def test_a_model_file_learns_from_the_templates_trials_alone(connection):
    trials = run_tuner(connection, {PRODUCT: 1}, Rigged(2), trials=12).new_trials
    ((group,),) = read_training_groups(Store(connection), [MACHINE]).values()
    assert len(group.examples) == sum(trial.schedule.template != SKETCH for trial in trials) == 9


def misaligned(array):
    copy = np.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize(
    "workload", [PRODUCT, replace(DEPTHWISE, epilogue=Epilogue.of(True, False, RELU))]
)
def test_a_winning_sketch_takes_any_array_and_keeps_nans(connection, workload):
    run_tuner(connection, {workload: 1}, Rigged(0.5, local_machine(None)), trials=4)
    tensors = workload.sample(np.random.default_rng(0))
    tensors["data"].flat[100] = np.nan
    expected = workload.reference(tensors)
    inputs = [misaligned(tensors.pop(name)) for name in workload.inputs]
    kernel = autosched.load_kernel(workload.line, db=connection.path, **tensors)
    result = kernel(*inputs, out=misaligned(np.zeros(expected.shape, np.float32)))
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_a_winning_sketch_runs_inside_a_model(connection):
    net = Net()
    product = net.MatMul(net.Tanh(net.input(2, 3, 8, 32)), net.input(2, 3, 32, 24))
    path = net.save(net.Sigmoid(product))
    machine = local_machine(None)
    run_tuner(connection, {PRODUCT: 1}, Rigged(0.5, machine), trials=4)
    lookup = Lookup(Store(connection), machine)
    assert rewritten(path, lookup).choices[PRODUCT].schedule.template == SKETCH
    checked(path, lookup)


@pytest.mark.parametrize("pipeline", ["default", "fusing"])
def test_a_winning_sketch_survives_tvms_own_pipelines(connection, pipeline):
    run_tuner(connection, {PRODUCT: 1}, Rigged(0.5, local_machine(None)), trials=4)
    tensors = PRODUCT.sample(np.random.default_rng(0))
    inputs = [relax.Var(n, relax.TensorType(a.shape, "float32")) for n, a in tensors.items()]
    target = tvm.target.Target(detect_cpu().tvm_target)
    apply = autosched.ApplyTunedKernels(db=connection.path, target=target)
    module = apply(module_of(inputs, relax.op.matmul(*inputs), relax.BlockBuilder()))
    assert any(SKETCHED in function.attrs for function in module.functions.values())
    passes = relax.get_default_pipeline(target) if pipeline == "fusing" else "default"
    machine = relax.VirtualMachine(tvm.compile(module, target, relax_pipeline=passes), tvm.cpu())
    result = machine["main"](*map(tvm.runtime.tensor, tensors.values()))
    np.testing.assert_allclose(result.numpy(), PRODUCT.reference(tensors), atol=1e-5)
