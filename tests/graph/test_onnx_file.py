from pathlib import Path

import pytest
from onnx import TensorProto

from autosched.cli.options import parse_shapes
from autosched.errors import InputError
from autosched.graph.extract import extract_kernels
from tests.models import Net, residual_net
from tests.support import MACHINE


def lines(path, *flags):
    return [(k.workload.line, k.count) for k in extract_kernels(path, parse_shapes(flags), MACHINE)]


def test_a_dynamic_dimension_is_named_with_its_flag():
    fixed, path = lines(residual_net(batch=2)), residual_net(batch="N")
    with pytest.raises(InputError, match=r"dynamic dimensions: 'N'.*--shape N=SIZE"):
        lines(path)
    assert (
        lines(path, "N=2") == lines(path, "in0=2x3x20x20") == lines(path, "in0=2,3,20,20") == fixed
    )
    with pytest.raises(InputError, match="--shape in0=SIZEx3x20x20"):
        lines(residual_net(batch=None))


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("batch=1", "this model has in0, N"),
        ("in0=1x3x20", r"form \?x3x20x20"),
        ("in0=1x4x20x20", r"form \?x3x20x20"),
        ("N=0", "cannot read --shape"),
        ("1x3", "cannot read --shape"),
    ],
)
def test_bad_shape_flags(flag, cause):
    with pytest.raises(InputError, match=cause):
        lines(residual_net(batch="N"), flag)


def test_external_weights():
    Path("sub").mkdir()
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    path, weights = residual_net(path="sub/model.onnx", **options), Path("sub/weights.bin")
    assert lines(path) == lines(residual_net())
    for spoil in (lambda: weights.write_bytes(weights.read_bytes()[:999]), weights.unlink):
        spoil()
        with pytest.raises(InputError, match="external weights"):
            lines(path)


@pytest.mark.parametrize("kept", [0, 2, 500, -10])
def test_a_truncated_model(kept):
    path = residual_net()
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"model\.onnx is truncated"):
        lines(path)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda net: net.Det(net.input(3, 3)), "unsupported operator Det"),
        (lambda net: net.Magic(net.input(3), domain="acme"), "unsupported operator acme.Magic"),
        (lambda net: net.Magic(net.input(3)), "Magic"),
        (lambda net: net.Identity(net.input(3, dtype=TensorProto.STRING)), "'in0' .* dtype string"),
        (lambda net: net.TopK(net.input(3), [1], outputs=2, sorted=0)[0], "TopK: it uses sorted"),
    ],
)
def test_what_is_unsupported_is_named(build, cause):
    net = Net()
    with pytest.raises(InputError, match=cause):
        lines(net.save(build(net)))
