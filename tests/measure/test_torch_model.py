"""Checks PyTorch's runs of ONNX models, which are a GPU's opponent, against ONNX Runtime."""

import numpy as np
import pytest

from autosched.compile.guard import Reference
from autosched.errors import AutoschedError
from autosched.graph.onnx.file import load_model, simplified
from tests import models
from tests.models import Net

pytestmark = pytest.mark.torch


def every_other_operator():
    net = Net()
    x = net.input(1, 4, 6, 6)
    up = net.Resize(net.HardSigmoid(x), "", np.float32([1, 1, 2, 2]))
    smooth = net.Resize(net.HardSwish(x), "", "", [1, 4, 12, 12], mode="linear")
    wide = net.ConvTranspose(net.LeakyRelu(x), net.weights(4, 4, 2, 2), strides=[2, 2])
    y = net.InstanceNormalization(net.Sum(up, smooth, wide), net.weights(4), net.weights(4))
    y = net.Pad(net.batch_norm(net.Softplus(y), 4), [0, 0, 1, 0, 0, 0, 0, 2], mode="edge")
    y = net.AveragePool(net.Concat(y, net.Neg(y), axis=1), kernel_shape=[3, 3], pads=[1] * 4)
    first, second = net.Split(net.Slice(y, [1], [-1], [3], [2]), outputs=2, axis=1, num_outputs=2)
    y = net.Where(net.Not(net.Less(first, second)), net.Max(first, second), net.Sin(second))
    y = net.Squeeze(net.Unsqueeze(net.Gather(y, np.int64(-2), axis=2), [-1, 0]), [0])
    y = net.Expand(net.ReduceSum(net.Pow(y, 2.0), [1]), [3, 1, 1, 2])
    return net.save(
        net.LogSoftmax(y, axis=2), net.GlobalMaxPool(net.Cast(net.Greater(x, 9.0), to=1))
    )


def torch_model(path):
    import torch

    from autosched.backends.cuda.torch_model import TorchModel

    return TorchModel(torch, simplified(path, load_model(path, {})).graph, torch.float32)


@pytest.mark.parametrize(
    "build",
    [
        models.residual_net,
        models.mobile_net,
        models.nhwc_net,
        models.attention_net,
        every_other_operator,
    ],
)
def test_it_gives_what_onnx_runtime_does(build, monkeypatch):
    import torch

    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    path = build()
    reference = Reference(load_model(path, {}), threads=1)
    results = torch_model(path)({name: torch.from_numpy(x) for name, x in reference.inputs.items()})
    for result, right in zip(results, reference.run(), strict=True):
        np.testing.assert_allclose(result.numpy(), right, rtol=1e-3, atol=1e-4)


def test_an_operator_that_it_lacks_is_named():
    with pytest.raises(AutoschedError, match="cannot run LRN in PyTorch"):
        torch_model(models.branching_net())
