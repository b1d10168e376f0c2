import numpy as np
import pytest
import tvm
from onnx import TensorProto, helper
from tvm import relax

from autosched.backends.registry import CPU
from autosched.compile.build import build_model
from autosched.compile.guard.running import as_arrays
from autosched.compile.rewrite import Rewriter
from autosched.devices.host import local_machine
from autosched.errors import InputError
from autosched.graph.onnx.file import load_model
from autosched.graph.onnx.importer import to_relax
from autosched.lookup.choose import Lookup
from autosched.system.onnx_runtime import open_session
from tests.graph import ranged_nets
from tests.models import Net


class Compiled:
    def __init__(self, path, shapes):
        lookup = Lookup(None, local_machine(1))
        self.module = to_relax(path, load_model(path, shapes))
        module = Rewriter(self.module, lookup).rewrite(lookup.choose).module
        executable = build_model(module, CPU.model_builder(lookup.machine))
        self.main = relax.VirtualMachine(executable, tvm.cpu())["main"]
        self.session = open_session(str(path), 1, quiet=True)

    def run(self, *arrays):
        return as_arrays(self.main(*map(tvm.runtime.tensor, arrays)))

    def check(self, *arrays):
        feed = {f"in{number}": array for number, array in enumerate(arrays)}
        for result, expected in zip(self.run(*arrays), self.session.run(None, feed), strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5, strict=True)


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_an_encoder_serves_every_size_with_no_shape_work_at_run_time():
    model = Compiled(ranged_nets.encoder(), ranged_nets.ENCODER_RANGES)
    main = model.module["main"]
    assert dict(main.attrs["tir_var_upper_bound"]) == {"batch": 3, "length": 20}
    body = main.script().split("range 1..20")[1]
    assert not [word for word in ("match_cast", "shape_to_tensor", "T.min", "//") if word in body]
    for shape in [(1, 1), (2, 7), (3, 20)]:
        tokens = np.random.default_rng(0).integers(7, size=shape)
        model.check(tokens, (tokens != 1).astype(np.int64))
    for shape, message in [((4, 2), r"'batch' .* 1\.\.3"), ((1, 21), r"'length' .* 1\.\.20")]:
        with pytest.raises(RuntimeError, match=message):
            model.run(np.zeros(shape, np.int64), np.zeros(shape, np.int64))
    with pytest.raises(RuntimeError, match="'length' is out of the range"):
        model.run(np.zeros((1, 0), np.int64), np.zeros((1, 0), np.int64))


@pytest.mark.parametrize("total", ["total", "past + length"])
def test_a_decoder_takes_any_cache_and_refuses_a_mask_of_another_length(total):
    shapes = {"length": "1..6", "past": "0..9"} | ({"total": "1..12"} if total == "total" else {})
    model = Compiled(ranged_nets.decoder(total), shapes)
    for length, past in [(1, 0), (6, 0), (1, 9), (3, 5)]:
        model.check(floats(1, length, 8), floats(1, past + length), floats(1, past, 8))
    message = r"sizes total and length\+past must be equal" if total == "total" else "in1"
    for wrong in (7, 9):
        with pytest.raises(RuntimeError, match=message):
            model.run(floats(1, 3, 8), floats(1, wrong), floats(1, 5, 8))


def test_other_uses_of_sizes_are_right_from_an_empty_tensor_on():
    model = Compiled(ranged_nets.moves(), {"n": range(10)})
    for size in (9, 0, 1, 2, 5):
        model.check(floats(size, 6))


def test_a_cnn_takes_a_range_for_an_unnamed_batch():
    model = Compiled(ranged_nets.image_net(None, 3, 8, 8), {"in0": "1..4x3x8x8"})
    for batch in (1, 4):
        model.check(floats(batch, 3, 8, 8))


def test_a_cnn_takes_ranges_for_its_image():
    model = Compiled(ranged_nets.image_net(1, 3, "h", "w"), {"h": "2..16", "w": "2..16"})
    model.check(floats(1, 3, 2, 16))
    model.check(floats(1, 3, 10, 6))
    with pytest.raises(RuntimeError, match=r"Concat .* must be equal"):
        model.run(floats(1, 3, 7, 6))


def test_no_index_reads_from_an_empty_table():
    net = Net()
    path = net.save(net.Gather(net.input("rows", 2), net.input("count", dtype=TensorProto.INT64)))
    model = Compiled(path, {"rows": "0..4", "count": "0..4"})
    model.check(floats(3, 2), np.array([-1, 0]))
    model.check(floats(0, 2), np.zeros(0, np.int64))
    for rows in (0, 2):
        with pytest.raises(RuntimeError, match="an index is out of range"):
            model.run(floats(rows, 2), np.array([2]))


def test_sizes_that_can_never_agree_are_refused():
    net = Net()
    path = net.save(net.Add(net.input("a"), net.input("b")))
    with pytest.raises(InputError, match="the sizes b and a must be equal"):
        to_relax(path, load_model(path, {"a": "2..4", "b": "5..8"}))


def test_a_branch_holds_only_its_own_runs_to_its_conditions():
    def branch(operator, *inputs):
        result = helper.make_tensor_value_info(operator, TensorProto.FLOAT, None)
        return helper.make_graph(
            [helper.make_node(operator, inputs, [operator])], "b", [], [result]
        )

    net = Net()
    x, y = net.input("a"), net.input("b")
    branches = {"then_branch": branch("Add", x, y), "else_branch": branch("Neg", x)}
    path = net.save(net.Relu(net.If(net.Greater(net.Size(x), 3), **branches)))
    model = Compiled(path, {"a": "1..8", "b": "1..8"})
    model.check(floats(2), floats(5))
    model.check(floats(5), floats(5))
    with pytest.raises(RuntimeError, match="must be equal"):
        model.run(floats(5), floats(4))
