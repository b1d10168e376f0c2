import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import pytest

from autosched import InputError, compile_model, load_model
from tests.models import Net
from tests.serving.support import (
    ODD_NAME,
    cache_inputs,
    cache_library,
    compiled,
    embedding_inputs,
    saved,
)
from tests.support import ROOT


def expected(library, inputs):
    session = onnxruntime.InferenceSession(library.with_suffix(".onnx"))
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_same(outputs, wanted):
    assert list(outputs) == list(wanted)
    for name, array in wanted.items():
        np.testing.assert_allclose(outputs[name], array, atol=1e-5, strict=True)


def in_a_new_process(script, *arguments, path=()):
    environment = {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, *path]))}
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.check_output(command, env=environment, text=True, timeout=120)


def test_arrays_go_in_and_come_out_by_name(embedding):
    model, inputs = load_model(embedding), embedding_inputs(0)
    wanted = expected(embedding, inputs)
    assert_same(model(**inputs), wanted)
    assert_same(model({ODD_NAME: inputs[ODD_NAME].tolist()}, in0=inputs["in0"]), wanted)
    assert "input  in0: float32[16, 64]\n" in repr(model)
    assert "output same/x: float32[16, 64]\n" in repr(model)


def placed(array, offset):
    block = np.empty(array.nbytes + 128, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, block, -block.ctypes.data % 64 + offset)
    copy[...] = array
    return copy


def test_arrays_may_lie_in_any_way(embedding):
    model, inputs = load_model(embedding), embedding_inputs(0)
    wanted, x = expected(embedding, inputs), inputs["in0"]
    frozen = placed(x, 0)
    frozen.flags.writeable = False
    strided = [np.asfortranarray(x), x.repeat(2, 1)[:, ::2], x[::-1].copy()[::-1]]
    for array in (frozen, placed(x, 1), placed(x, 16), *strided):
        assert_same(model(inputs | {"in0": array}), wanted)


def test_an_axis_of_one_may_have_any_stride(decoder):
    inputs = cache_inputs(np.zeros((1, 256), "f"), 1)
    inputs["new"] = placed(np.ones((1, 512), "f"), 0)[:, :256]
    inputs["mask"] = placed(np.ones(2, "f"), 0)[:, None]
    assert load_model(decoder)(inputs)["scaled"].sum() == 512


def test_results_belong_to_the_caller(embedding):
    model, inputs = load_model(embedding), embedding_inputs(0)
    inputs["in0"] = placed(inputs["in0"], 0)
    wanted = expected(embedding, inputs)
    for name, array in (spoiled := model(inputs)).items():
        np.testing.assert_allclose(spoiled[name], wanted[name], atol=1e-5)
        array[...] = -1
    kept = model(inputs)
    for seed in range(1, 5):
        model(embedding_inputs(seed))
    del model
    assert_same(kept, wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"in0": None, "in1": 0}, r"no input 'in1', and the input 'in0' is missing. Pass in0: fl"),
        ({"in0": np.zeros((16, 64))}, r"'in0' is float64.*asarray\(..., 'float32'\)"),
        ({"in0": np.zeros((16, 64), ">f4")}, "'in0' is >f4"),
        ({"in0": np.zeros((8, 64), "f")}, r"shape \[8, 64\]; pass \[16, 64\], or compile"),
        ({"in0": np.zeros(16, "f")}, "reshape it"),
        ({"in0": "text"}, "holds no numbers"),
        ({"in0": [[1], [2, 3]]}, "is no array"),
        ({ODD_NAME: np.full(16, 10)}, "refused these inputs: the Gather node .* a size of 10$"),
    ],
)
def test_a_wrong_input_is_refused_and_the_model_goes_on(embedding, change, message):
    model, inputs = load_model(embedding), embedding_inputs(0)
    with pytest.raises(InputError, match=message):
        model({name: value for name, value in (inputs | change).items() if value is not None})
    assert_same(model(inputs), expected(embedding, inputs))


def test_inputs_need_their_names_once(embedding):
    model, inputs = load_model(embedding), embedding_inputs(0)
    with pytest.raises(InputError, match="by name"):
        model(inputs["in0"])
    with pytest.raises(InputError, match="'in0' is given twice"):
        model(inputs, in0=inputs["in0"])


def test_eight_threads_share_a_model_and_leave_nothing_behind(embedding, decoder):
    pooled, serial = load_model(embedding), load_model(decoder)
    wanted = [expected(embedding, embedding_inputs(seed)) for seed in range(8)]
    together = threading.Barrier(8)

    def work(seed):
        allowed = os.sched_getaffinity(0)
        inputs, step = embedding_inputs(seed), cache_inputs(np.zeros((seed, 256), "f"), 2)
        together.wait()
        results = [(pooled(inputs), serial(step)) for _ in range(20)]
        for outputs, stepped in results:
            assert_same(outputs, wanted[seed])
            assert stepped["scaled"].sum() == 2 * 256 * 2 * (seed + 1)
        assert os.sched_getaffinity(0) == allowed
        together.wait()
        count = psutil.Process().num_threads()
        together.wait()
        return count

    pooled(embedding_inputs(0))
    before = psutil.Process().num_threads()
    for _ in range(2):
        with ThreadPoolExecutor(8) as threads:
            # A pool for each caller would add eight threads more, or over that.
            assert max(threads.map(work, range(8))) < before + 8 + 4


def test_a_cache_grows_from_nothing_and_is_fed_back_with_no_copy(decoder):
    model, cache = load_model(decoder), np.zeros((0, 256), "f")
    for length in (3, 1, 1, 1, 1):
        cache = model(cache_inputs(cache, length))["present"]
        assert not isinstance(cache.base, np.ndarray)
    assert cache[:, 0].tolist() == [1, 1, 1, 4, 5, 6, 7]
    assert "output present: float32[length+past length, 256]" in repr(model)
    assert model.signature.dimensions == {"past length": (0, 4096), "length": (1, 8)}


@pytest.mark.parametrize(
    ("length", "change", "message"),
    [
        (9, {}, r"'length' is 9 in the input 'new'.* serves 1\.\.8.*--shape length=1\.\.9"),
        (0, {}, "'length' is 0"),
        (2, {"shift": np.ones((3, 1), "f")}, "disagree on 'length': it is 2 in 'new' and 3 in 'sh"),
        (2, {"mask": np.ones((2, 1), "f")}, "'mask' has 2 for its axis .* must be 7"),
    ],
)
def test_sizes_must_be_in_range_and_agree(decoder, length, change, message):
    with pytest.raises(InputError, match=message):
        load_model(decoder)(cache_inputs(np.zeros((5, 256), "f"), length) | change)


def test_a_model_that_is_compiled_with_ranges_serves_each_size(monkeypatch, caplog):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    net = Net()
    new = net.MatMul(net.input("batch", "length", 16), net.weights(16, 32))
    present = net.Concat(net.input("batch", "past", 32), new, axis=1)
    halved = net.Slice(present, [0], [2**62], [1], [2])
    fixed = net.MatMul(net.input(64, 64), net.weights(64, 64))
    path = saved(net, Path("model.onnx"), present=present, halved=halved, fixed=fixed)
    shapes = {"batch": 2, "length": range(1, 9), "past": "0..64"}
    result = compile_model(path, shapes=shapes, check=False)
    assert result.signature.outputs[0].shape == (2, "length+past", 32)
    assert "--shape batch=2 --shape length=1..8 --shape past=0..64" in caplog.text
    model, cache = load_model("model.so"), np.zeros((2, 0, 32), "f")
    for length in (8, 1, 3):
        inputs = {"in0": net.weights(2, length, 16), "in1": cache, "in2": net.weights(64, 64)}
        outputs = model(inputs)
        assert_same(outputs, expected(path, inputs))
        cache = outputs["present"]


def test_kept_results_hold_their_own_size(decoder):
    model, before = load_model(decoder), psutil.Process().memory_info().vms
    kept = [model(cache_inputs(np.zeros((n % 20, 256), "f"), 1)) for n in range(1000)]
    assert [len(result["present"]) for result in kept] == [n % 20 + 1 for n in range(1000)]
    assert psutil.Process().memory_info().vms - before < 2**27  # Their blocks would take 8 GiB.


def test_memory_stays_bounded_where_it_is_not_planned():
    assert not cache_library(Path("model.so"), planned=False).is_planned
    model, before = load_model("model.so"), psutil.Process().memory_info().vms
    for past in range(0, 1600, 4):
        model(cache_inputs(np.zeros((past, 256), "f"), 1))
    assert psutil.Process().memory_info().vms - before < 2**28  # Every size would take 625 MiB.


LIGHT_CALLS = """
import os, sys
import numpy as np
import autosched

model = autosched.load_model(sys.argv[1])
inputs = {port.name: np.ones(port.shape, port.dtype) for port in model.signature.inputs}
first = model(inputs)["y"]
if os.fork() == 0:
    os._exit(int((model(inputs)["y"] != first).any()))
assert os.wait()[1] == 0
print(*{name.partition(".")[0] for name in sys.modules}, open("/proc/self/maps").read())
"""


def test_nothing_heavy_is_imported_and_a_forked_process_can_call(embedding, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('PyTorch was imported')")
    loaded = in_a_new_process(LIGHT_CALLS, embedding, path=[tmp_path])
    heavy = {"tvm", "onnx", "onnxruntime", "lightgbm", "scipy", "torch", "optuna", "mlflow"}
    assert heavy.isdisjoint(loaded.split())
    assert "libtvm_runtime.so" in loaded and "libtvm_compiler" not in loaded


DATA_DEPENDENT_CALL = """
import numpy as np
import autosched

model = autosched.load_model("model.so")
np.savez("outputs.npz", **model(in0=np.array([3, 0, 1, 3, 0, 2], "f")))
from tvm import relax
"""


def test_operators_that_tvm_runs_in_python_need_no_compiler():
    net = Net()
    x = net.input(6)
    places = net.NonZero(x)
    values, firsts, inverse, counts = net.Unique(x, sorted=0, outputs=4)
    unique = {"values": values, "firsts": firsts, "inverse": inverse, "counts": counts}
    largest, _ = net.TopK(x, [2], outputs=2)
    others = {"places": places, "shape": net.Shape(places), "largest": largest}
    result = compiled(saved(net, Path("model.onnx"), **unique, **others), Path("model.so"))
    assert "output places: int64[1, ?]" in str(result.signature)
    in_a_new_process(DATA_DEPENDENT_CALL)
    wanted = expected(Path("model.so"), {"in0": np.array([3, 0, 1, 3, 0, 2], "f")})
    assert_same(dict(np.load("outputs.npz")), wanted)
