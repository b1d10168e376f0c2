"""Runs one build at many sizes, on kernels whose outer loops a run counts."""

import numpy as np
import pytest
import tvm
from tvm import relax

from autosched.backends.cpu.threads import use_threads
from autosched.backends.registry import CPU, spaces_for
from autosched.compile.build import build_model
from autosched.compile.guard.running import as_arrays
from autosched.compile.rewrite import Rewriter
from autosched.devices.host import local_machine
from autosched.graph.extract import extract_kernels
from autosched.graph.onnx.file import load_model
from autosched.graph.onnx.importer import to_relax
from autosched.lookup.choose import Choice, Lookup, Source
from autosched.system.onnx_runtime import open_session
from autosched.workloads.lines import parse_line
from tests.graph import ranged_nets
from tests.graph.low_precision import bfloat16_machine, quantized
from tests.models import Net
from tests.support import gpu


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


class Built:
    """Gives each stand-in a random schedule, so that the variants of a kernel differ."""

    def __init__(self, path, shapes, machine=None, seed=0):
        machine = machine or local_machine(None)
        rng = np.random.default_rng(seed)

        def choose(workload):
            spaces = [s for s in spaces_for(workload, machine) if not s.needs_measuring]
            space = spaces[-1]  # That is Strassen's, where it serves.
            return Choice(space, space.schedule(space.sample(rng, 1)[0]), Source.TUNED)

        use_threads(machine.threads)
        module = to_relax(path, load_model(path, shapes))
        self.result = Rewriter(module, Lookup(None, machine)).rewrite(choose)
        self.ops = {workload.op for workload in self.result.counts}
        executable = build_model(self.result.module, CPU.model_builder(machine))
        self._main = relax.VirtualMachine(executable, tvm.cpu())["main"]
        self._session = open_session(str(path), 1, exact_int8=True)

    def check(self, *arrays, error=1e-5):
        feed = {f"in{number}": array for number, array in enumerate(arrays)}
        results = as_arrays(self._main(*map(tvm.runtime.tensor, arrays)))
        for result, right in zip(results, self._session.run(None, feed), strict=True):
            most = error * np.abs(right).max(initial=1)
            np.testing.assert_allclose(result, right, rtol=0, atol=most, strict=True)


def test_a_dense_layer_is_right_for_every_count_of_rows_with_one_copy_of_its_weights():
    net = Net()
    x = net.input("rows", 44)
    y = net.Add(net.Add(net.MatMul(x, net.weights(44, 44)), net.weights(44)), x)
    model = Built(net.save(net.Relu(y)), {"rows": "0..300"})
    assert [w.rows for w in model.result.counts] == [1, 10, 27, 72]
    for rows in (*range(80), 131, 300):
        model.check(floats(rows, 44))
    constants = []
    relax.analysis.post_order_visit(model.result.module["main"], constants.append)
    sizes = [c.value.numpy().size for c in constants if isinstance(c, tvm.ir.GenericConst)]
    assert sum(size >= 44 * 44 for size in sizes) == 1


@pytest.mark.parametrize("seed", range(2))
def test_strassens_algorithm_shares_those_weights_and_takes_any_rows(seed):
    net = Net()
    y = net.Add(net.MatMul(net.input("rows", 256), net.weights(256, 128)), net.input("rows", 128))
    model = Built(net.save(y), {"rows": "1..400"}, seed=seed)
    templates = [choice.schedule.template for choice in model.result.choices.values()]
    assert templates == ["cpu.matmul.panels"] * 2 + ["cpu.matmul.strassen"] * 2
    for rows in (1, 2, *range(17, 60), 97, 98, 99, 400):
        model.check(floats(rows, 256), floats(rows, 128))


@pytest.mark.parametrize("precision", ["float32", "bf16", "int8"])
def test_an_encoder_runs_on_templates_at_every_size(precision):
    path = ranged_nets.encoder()
    if precision == "int8":
        path = quantized(path, "dynamic", op_types_to_quantize=["MatMul"])
    machine = bfloat16_machine() if precision == "bf16" else None
    model = Built(path, ranged_nets.ENCODER_RANGES, machine)
    assert model.ops >= {"dense", "attention", "norm"}
    assert {w.precision for w in model.result.counts if w.op == "dense"} == {precision}
    assert not [name for name in model.result.generic if "matmul" in name or "transpose" in name]
    for shape in [(1, 1), (3, 1), (1, 2), (2, 7), (1, 17), (3, 20)]:
        tokens = np.random.default_rng(0).integers(7, size=shape)
        model.check(tokens, (tokens != 1).astype(np.int64), error=2e-2 if machine else 1e-4)


def test_a_decoder_has_one_kernel_for_its_two_masks_and_any_cache():
    model = Built(ranged_nets.decoder(), ranged_nets.DECODER_RANGES)
    masks = {tuple(m.kind for m in w.masks) for w in model.result.counts if w.op == "attention"}
    assert masks == {("add", "set")}
    for length, past in [(1, 0), (6, 0), (1, 9), (3, 5), (2, 1)]:
        model.check(floats(1, length, 8), floats(1, past + length), floats(1, past, 8))


def test_a_cnn_runs_its_kernels_once_for_each_image():
    model = Built(ranged_nets.image_net("batch", 3, 8, 8), {"batch": "1..5"})
    assert {w.batch for w in model.result.counts if w.op in ("conv2d", "pool")} == {1}
    for batch in (1, 2, 5):
        model.check(floats(batch, 3, 8, 8))


def test_norms_and_batched_products_take_ranges():
    net = Net()
    x = net.input("batch", "length", 12)
    outputs = net.Softmax(x), net.MatMul(x, net.input("batch", 12, 5)), net.ReduceMax(x, [2])
    path = net.save(*outputs, net.Softmax(net.Transpose(x, perm=[0, 2, 1])))
    model = Built(path, {"batch": "1..3", "length": "1..70"})
    assert model.ops >= {"norm", "matmul", "reduce"}
    for batch, length in [(1, 1), (2, 9), (3, 70)]:
        model.check(floats(batch, length, 12), floats(batch, 12, 5))


def test_the_stand_ins_have_lines_and_a_gpu_leaves_ranges_to_tvm():
    path, ranges = ranged_nets.encoder(), ranged_nets.ENCODER_RANGES
    workloads = [kernel.workload for kernel in extract_kernels(path, ranges, local_machine(1))]
    assert [parse_line(workload.line) for workload in workloads] == workloads
    assert len({workload.name for workload in workloads}) == len(workloads)
    assert extract_kernels(path, ranges, gpu()) == []
