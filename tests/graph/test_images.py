"""Compiles the layers of UNets, and compares them with ONNX Runtime."""

import numpy as np
import pytest

from autosched.backends.cpu.template_list import TEMPLATES
from autosched.backends.cpu.templates.images.space import StreamedImages
from autosched.devices.catalogue import CATALOGUE
from autosched.devices.machine import Machine
from autosched.graph.extract import extract_kernels
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.group_norm import GroupNorm
from autosched.workloads.images import ImageWorkload
from tests.graph.low_precision import bfloat16_machine, both_runs, float_products, quantized
from tests.graph.test_ranged_import import Compiled, floats
from tests.models import Net, checked
from tests.support import MACHINE

GPU = Machine(CATALOGUE["a100"][0])


def exported_group_norm(net, x, shape, groups):
    """Adds the nodes that PyTorch writes for one."""
    grouped = net.Reshape(x, [0, groups, -1])
    normal = net.InstanceNormalization(grouped, net.weights(groups), net.weights(groups))
    along = (shape[1], *[1] * (len(shape) - 2))
    return net.Add(net.Mul(net.Reshape(normal, shape), net.weights(*along)), net.weights(*along))


def doubled(net, x, **attributes):
    return net.Resize(x, "", np.array([1, 1, 2, 2], np.float32), **attributes)


def unet(width=16, batch=2):
    net = Net()
    x = net.conv(net.input(batch, 3, 8, 8), 3, width)
    skip = net.Relu(exported_group_norm(net, x, [-1, width, 8, 8], groups=width // 2))
    x = net.conv(net.MaxPool(skip, kernel_shape=[4, 4], strides=[4, 4]), width, width)
    x = net.InstanceNormalization(x, net.weights(width), net.weights(width), epsilon=1e-3)
    x = net.Mul(x, net.Sigmoid(x))
    x = net.conv(doubled(net, x, mode="linear"), width, width, 1)
    weights, bias = net.weights(width, width, 2, 2), net.weights(width)
    x = net.Relu(net.batch_norm(net.ConvTranspose(x, weights, bias, strides=[2, 2]), width))
    return net.save(net.conv(net.Concat(skip, x, axis=1), 2 * width, 2))


def image_kernels(result):
    return [workload for workload in result.counts if isinstance(workload, ImageWorkload)]


@pytest.mark.parametrize(("width", "layout"), [(16, "nchwc"), (6, "nchw")])
def test_a_unet_has_one_kernel_for_each_layer_and_converts_no_layout(width, layout):
    result = checked(unet(width))
    assert [(w.op, w.layout, w.line.partition("|e+")[2]) for w in image_kernels(result)] == [
        ("group_norm", layout, "relu"),
        ("group_norm", layout, "silu"),
        ("resize", layout, ""),
        ("depth_to_space", layout, "relu"),
    ]
    assert not result.generic and "elementwise" not in {w.op for w in result.counts}


def test_a_range_of_batches_takes_the_kernels_of_one_image():
    path, shapes = unet(batch="batch"), {"batch": "1..3"}
    model = Compiled(path, shapes)
    for batch in (1, 3):
        model.check(floats(batch, 3, 8, 8))
    workloads = [kernel.workload for kernel in extract_kernels(path, shapes, MACHINE)]
    assert [(w.batch, w.layout) for w in workloads if isinstance(w, ImageWorkload)] == [
        (1, "nchwc")
    ] * 4


def test_a_gpu_tunes_a_resize_as_an_expression():
    net = Net()
    path = net.save(doubled(net, net.input(1, 64, 128, 128), mode="linear"))
    (kernel,) = extract_kernels(path, {}, GPU)
    assert kernel.workload.op == "expression"


def test_a_unet_in_bfloat16_keeps_its_channels_last():
    result, (ours,), (theirs,) = both_runs(unet(6), bfloat16_machine())
    assert float_products(result) == []
    assert [workload.layout for workload in image_kernels(result)] == ["nhwc"] * 4
    assert np.linalg.norm(ours - theirs) < 2e-2 * np.linalg.norm(theirs)


def test_a_quantized_unet_multiplies_bytes_in_its_transposed_convolution():
    result, (ours,), (theirs,) = both_runs(quantized(unet(6)))
    assert float_products(result) == []
    assert np.linalg.norm(ours - theirs) < 2e-2 * np.linalg.norm(theirs)


def test_a_device_without_the_templates_gets_the_same_result(monkeypatch):
    kernels = extract_kernels(unet(), {}, GPU)
    assert not any(isinstance(kernel.workload, ImageWorkload) for kernel in kernels)
    for template in StreamedImages.__subclasses__():
        assert template in TEMPLATES
        monkeypatch.setattr(template, "serves", lambda *_: False)
    assert not image_kernels(checked(unet(6)))


@pytest.mark.parametrize("seed", range(4))
def test_random_transposed_convolutions(seed):
    rng, net = np.random.default_rng(seed), Net()
    outputs = []
    for rank, groups in ((1, 1), (2, 1), (2, 2)):
        strides, dilations = rng.integers(1, 4, rank), rng.integers(1, 3, rank)
        kernel, image = rng.integers(1, 6, rank), rng.integers(6, 10, rank)
        filters = int(rng.choice([1, 3, 16]))
        grown = net.ConvTranspose(
            net.input(2, 2 * groups, *image.tolist()),
            net.weights(2 * groups, filters, *kernel),
            net.weights(filters * groups),
            group=groups,
            strides=strides.tolist(),
            dilations=dilations.tolist(),
            pads=rng.integers(0, 3, 2 * rank).tolist(),
            output_padding=rng.integers(0, strides).tolist(),
        )
        outputs.append(net.Relu(grown))
    result = checked(net.save(*outputs))
    assert not result.generic and "expression" not in {w.op for w in result.counts}


@pytest.mark.parametrize(("kernel", "extra", "convolutions"), [(2, 0, 1), (3, 1, 4), (4, 0, 1)])
def test_a_transposed_convolution_multiplies_by_no_inserted_zeros(kernel, extra, convolutions):
    net = Net()
    window = {"strides": [2, 2], "pads": [(kernel - 1) // 2] * 4, "output_padding": [extra] * 2}
    grown = net.ConvTranspose(
        net.input(1, 16, 32, 32), net.weights(16, 16, kernel, kernel), **window
    )
    kernels = extract_kernels(net.save(grown), {}, MACHINE)
    flops = [k.workload.flops * k.count for k in kernels if isinstance(k.workload, Conv2d)]
    assert len(flops) == convolutions
    assert sum(flops) < 1.1 * 2 * (16 * 32 * kernel) ** 2


@pytest.mark.parametrize(("opset", "factors"), [(18, 2), (21, 6)])
def test_onnxs_own_group_normalization_takes_in_a_residual(opset, factors):
    net = Net()
    x = net.input(2, 6, 5, 7)
    normal = net.GroupNormalization(x, net.weights(factors), net.weights(factors), num_groups=2)
    (norm,) = checked(net.save(net.Relu(net.Add(normal, x)), opset=opset)).counts
    assert norm.line == "group_norm_float|i+2_6_5_7|g+2|e+add_relu"


def test_only_what_is_per_channel_joins_a_norm():
    net = Net()

    def normal(shape):
        return exported_group_norm(net, net.input(*shape), list(shape), groups=2)

    shared = normal((1, 4, 4, 4))
    outputs = [
        *(net.Mul(normal((1, 4, 4, 4)), net.weights(*s)) for s in ((4,), (4, 1), (1, 4, 1, 1))),
        net.Mul(net.Relu(normal((2, 4, 9))), net.weights(4, 1)),
        net.Add(normal((1, 4, 4, 3, 2)), net.weights(4, 1, 1)),
        net.Relu(shared),
        net.Mul(shared, 3.0),
    ]
    counts = checked(net.save(*outputs)).counts
    assert {w.channels for w in counts if isinstance(w, GroupNorm)} == {4}
    assert sum(count for w, count in counts.items() if w.op == "elementwise") == 6


def test_each_mode_of_resize_and_a_reflected_border_are_one_kernel():
    net = Net()
    x = net.input(1, 3, 9, 11)
    outputs = [
        doubled(net, x, mode="nearest"),
        doubled(net, x, mode="cubic", coordinate_transformation_mode="align_corners"),
        net.Resize(x, "", "", [1, 3, 9, 4], mode="linear"),
        net.Pad(x, [0, 0, 2, 1, 0, 0, 3, 0], mode="reflect"),
    ]
    result = checked(net.save(*outputs))
    assert [workload.taps for workload in result.counts].count((1, 1)) == 2
    assert len(result.counts) == 4 and not result.generic
