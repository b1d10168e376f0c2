"""Runs `autosched quantize`, and takes a trained classifier from it to a library."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from autosched.commands import quantize
from autosched.errors import InputError
from autosched.system.onnx_runtime import open_session
from tests.compile.support import compiled, if_node, pretend_load
from tests.graph import low_precision as nets
from tests.graph.low_precision import saved_samples
from tests.models import Net, attention_net
from tests.support import ROOT, autosched

IN_PLAIN_TVM = """
import numpy as np, tvm
from tvm import relax
main = relax.VirtualMachine(tvm.runtime.load_module("digits.so"), tvm.cpu())["main"]
images = np.load("held_out.npz")["in0"]
np.save("scores.npy", [main(tvm.runtime.tensor(image[None])).numpy()[0] for image in images])
"""


def float_scores(path, images):
    session = open_session(str(path), 1)
    return np.concatenate([session.run(None, {"in0": image[None]})[0] for image in images])


def digits_classifier(images, labels):
    """Returns a model with fixed random filters, and two dense layers trained on their output."""
    net = Net()
    x = net.Relu(net.conv(net.input(1, 1, 8, 8), 1, 16))
    x = net.Flatten(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]))
    features = float_scores(net.save(x), images)
    trained = MLPClassifier([32], learning_rate_init=0.01, tol=1e-2, random_state=0)
    trained.fit(features, labels)
    hidden, last = zip(trained.coefs_, trained.intercepts_, strict=True)
    return net.save(net.Gemm(net.Relu(net.Gemm(x, *hidden)), *last), path="digits.onnx")


def printed_json(*arguments):
    result = autosched(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def logged_metrics(run_id):
    with closing(sqlite3.connect("runs.db")) as db:
        return dict(db.execute("SELECT key, value FROM metrics WHERE run_uuid = ?", [run_id]))


def test_a_digits_classifier_loses_at_most_a_point(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('runs.db').absolute()}")
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    seen, held_out, seen_labels, labels = train_test_split(images, digits.target, random_state=0)
    path = digits_classifier(seen, seen_labels)
    np.savez("seen.npz", in0=seen[:200])
    np.savez("held_out.npz", in0=held_out)

    written = printed_json("quantize", path, "--inputs", "seen.npz", "-o", "int8.onnx")
    # Logging would take a tune this short longer than its trials do.
    Path("untracked").mkdir()
    Path("untracked/mlflow.py").write_text("raise ImportError(__name__)")
    untracked = os.environ | {"PYTHONPATH": f"{Path('untracked').absolute()}:{ROOT}"}
    tuned = autosched("tune", "int8.onnx", "--trials", 1, "--threads", 1, env=untracked)
    assert tuned.returncode == 0, tuned.stderr
    built = printed_json(
        "compile", "int8.onnx", "--inputs", "held_out.npz", "--threads", 1, "-o", "digits.so"
    )
    plain = os.environ | built["environment"] | {"PYTHONPATH": ""}
    subprocess.run([sys.executable, "-c", IN_PLAIN_TVM], env=plain, check=True)

    before = np.mean(float_scores(path, held_out).argmax(1) == labels)
    after = np.mean(np.load("scores.npy").argmax(1) == labels)
    assert before > 0.95
    assert after >= before - 0.01
    assert [k["precision"] for k in built["kernels"] if k["is_product"]] == ["int8"] * 3
    for report in (written, built):
        metrics = logged_metrics(report["mlflow_run_id"])
        assert metrics["model_top1_agreement"] > 0.98
        assert 0 < metrics["model_error"] < 0.05


@pytest.fixture
def quantizing(monkeypatch):
    """Returns the command as a function, which logs nothing to MLflow."""
    monkeypatch.setattr(quantize, "track_other", lambda *_: None)
    pretend_load(monkeypatch, busy=False)

    def run(path, arrays=None, output="out.onnx", method="auto"):
        if arrays is None:
            saved_samples(path)
        else:
            np.savez("samples.npz", **arrays)
        return quantize.quantize_model(path, Path("samples.npz"), Path(output), method)

    return run


def one_layer(*shape):
    net = Net()
    x = net.input(*shape)
    if not shape:
        net.inputs[0].type.tensor_type.ClearField("shape")
    return net.save(net.MatMul(x, net.weights(8, 4)))


def drawn(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def branching():
    net = Net()
    x = net.conv(net.input(1, 4, 6, 6), 4, 8)
    flag = net.input(dtype=onnx.TensorProto.BOOL)
    return net.save(if_node(net, "choice", flag, lambda: net.Neg(x), lambda: net.Abs(x)))


def in_float16():
    return nets.in_float16(nets.dense_net(), ends_too=True)


@pytest.mark.parametrize("build", [branching, in_float16])
def test_what_it_writes_compiles(build, quantizing):
    assert quantizing(build()).error < 0.05
    result = compiled(Path("out.onnx"), inputs=Path("samples.npz"))
    assert result.check.accuracy.error < 0.05
    assert not result.float_fallbacks


def test_attention_is_quantized_dynamically(quantizing):
    result = quantizing(attention_net())
    assert result.method == "dynamic"
    assert 0 < result.error < 0.05


def test_static_quantization_leaves_attention_whole(quantizing):
    quantizing(attention_net(), method="static")
    (fallback,) = compiled(Path("out.onnx"), inputs=Path("samples.npz")).float_fallbacks
    assert fallback.name.startswith("attention")


def test_probabilities_are_not_rounded_to_bytes(quantizing, capfd):
    net = Net()
    scores = net.Flatten(net.conv(net.input(1, 4, 10, 10), 4, 10))
    assert quantizing(net.save(net.Softmax(scores))).error < 0.05
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("declared", "given"),
    [(("batch", "length", 8), (20, 5, 8)), (("batch", 8), (20, 3, 8)), ((), (20, 8))],
)
def test_dynamic_axes_take_the_samples_sizes_and_stay_dynamic(declared, given, quantizing):
    path = one_layer(*declared)
    assert quantizing(path, {"in0": drawn(*given)}).samples == 20
    assert onnx.load("out.onnx").graph.input == onnx.load(path).graph.input


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"x": drawn(4, 5, 8)}, {}, "samples.npz holds 'x', but the model's inputs are 'in0'"),
        ({"in0": drawn(4, 5, 9)}, {}, r"'in0' has shape \(4, 5, 9\)"),
        ({"in0": drawn(4, 0, 8)}, {}, "sample 0 of samples.npz is empty"),
        ({"in0": drawn(4, 5, 8) - np.inf}, {}, "'in0' is not finite in sample 0"),
        ({"in0": drawn(4, 5, 8)}, {"output": "model.onnx"}, "must not be the model itself"),
        ({"in0": drawn(4, 5, 8)}, {"output": "samples.npz/out.onnx"}, "cannot write"),
        ({"in0": drawn(4, 5, 8)}, {"method": "fast"}, "choose auto, static, dynamic"),
    ],
)
def test_bad_arguments_are_refused(arrays, options, message, quantizing):
    with pytest.raises(InputError, match=message):
        quantizing(one_layer("batch", "length", 8), arrays, **options)
    assert not Path("out.onnx").exists()


def test_a_quantized_model_is_refused(quantizing):
    with pytest.raises(InputError, match="is quantized already"):
        quantizing(nets.quantized(nets.dense_net(), "dynamic"))


def test_a_model_without_weights_is_refused(quantizing):
    net = Net()
    x = net.input(3, 3)
    with pytest.raises(InputError, match="has no convolution or dense layer"):
        quantizing(net.save(net.MatMul(x, x)), method="static")
    assert not Path("out.onnx").exists()
