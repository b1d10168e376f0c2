"""Builds small ONNX models, and compiles and runs them."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from autosched.backends.cpu.threads import use_threads
from autosched.backends.registry import CPU
from autosched.compile.build import build_model
from autosched.compile.guard import Reference, Running
from autosched.compile.rewrite import Rewriter
from autosched.devices.host import local_machine
from autosched.graph.onnx.file import load_model
from autosched.graph.onnx.importer import to_relax
from autosched.lookup.choose import Lookup


class Net:
    """`net.Relu(x)` adds a node. Arrays and lists among its inputs become initializers."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.nodes, self.inputs, self.initializers = [], [], []

    def input(self, *shape, dtype=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(f"in{len(self.inputs)}", dtype, shape))
        return self.inputs[-1].name

    def weights(self, *shape):
        return (self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    def conv(self, x, channels, filters, size=3, group=1, **attributes):
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [size // 2] * 4)
        weights = self.weights(filters, channels // group, size, size)
        return self.Conv(x, weights, self.weights(filters), group=group, **attributes)

    def batch_norm(self, x, channels):
        gain, shift, mean, spread = (self.weights(channels) for _ in range(4))
        return self.BatchNormalization(x, gain, shift, mean, spread**2 + 0.5)

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, **attributes):
            names = [f"t{len(self.nodes)}_{number}" for number in range(outputs)]
            self.nodes.append(
                helper.make_node(op_type, map(self._name, inputs), names, **attributes)
            )
            return names[0] if outputs == 1 else names

        return add

    def _name(self, value):
        if isinstance(value, str):
            return value
        array = np.array(value, np.float32 if isinstance(value, float) else None)
        self.initializers.append(numpy_helper.from_array(array, f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def save(self, *outputs, path="model.onnx", opset=18, **options):
        results = [helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, results, self.initializers)
        domains = {node.domain: 1 for node in self.nodes} | {"": opset}
        opsets = [helper.make_opsetid(*entry) for entry in domains.items()]
        onnx.save(helper.make_model(graph, ir_version=9, opset_imports=opsets), path, **options)
        return Path(path)


def residual_net(batch=1, **options):
    net = Net()
    stem = net.Relu(net.batch_norm(net.conv(net.input(batch, 3, 20, 20), 3, 16), 16))
    x = net.MaxPool(stem, kernel_shape=[2, 2], strides=[2, 2])
    for _ in range(2):
        x = net.Relu(net.Add(net.batch_norm(net.conv(x, 16, 16), 16), x))
    pooled = net.Flatten(net.GlobalAveragePool(x))
    return net.save(net.Gemm(pooled, net.weights(10, 16), net.weights(10), transB=1), **options)


def mobile_net():
    net = Net()
    x = net.conv(net.input(2, 3, 17, 17), 3, 16, strides=[2, 2], auto_pad="SAME_LOWER")
    wide = net.Clip(net.conv(x, 16, 32, 1), 0.0, 6.0)
    wide = net.Clip(net.conv(wide, 32, 32, group=32), 0.0, 0.5)
    gate = net.Sigmoid(net.conv(net.GlobalAveragePool(wide), 32, 32, 1))
    return net.save(net.Add(net.conv(net.Mul(wide, gate), 32, 16, 1), x), gate)


def branching_net():
    net = Net()
    x = net.conv(net.input(1, 5, 13, 13), 5, 16)
    pooled = net.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4)
    x = net.Concat(net.conv(x, 16, 32, 1), pooled, x, axis=1)
    x = net.conv(net.Relu(net.batch_norm(x, 64)), 64, 18, group=2)
    x = net.Transpose(net.Reshape(x, [1, 2, 9, 13, 13]), perm=[0, 2, 1, 3, 4])
    x = net.conv(net.Reshape(x, [1, 18, 13, 13]), 18, 18, group=18, strides=[2, 2])
    x = net.MaxPool(net.LRN(x, size=5), kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    return net.save(net.Softmax(x, axis=1))


def nhwc_net():
    net = Net()
    x = net.input(1, 12, 12, 16)
    for _ in range(3):
        y = net.conv(net.Transpose(x, perm=[0, 3, 1, 2]), 16, 16, auto_pad="SAME_UPPER")
        x = net.Relu(net.Add(net.Transpose(y, perm=[0, 2, 3, 1]), net.weights(16)))
    return net.save(net.ReduceMean(x, [1, 2], keepdims=0))


def attention_net():
    net = Net()
    x = net.Gather(net.weights(5, 24), net.input(2, 11, dtype=TensorProto.INT64))

    def heads(order):
        projected = net.Add(net.MatMul(x, net.weights(24, 24)), net.weights(24))
        return net.Transpose(net.Reshape(projected, [2, 11, 3, 8]), perm=order)

    scores = net.Div(net.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), 0.5)
    mixed = net.MatMul(net.Softmax(scores), heads([0, 2, 1, 3]))
    y = net.Add(net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [2, 11, 24]), x)
    y = net.LayerNormalization(y, net.weights(24), net.weights(24))
    return net.save(net.Mul(y, net.Add(net.Erf(y), 1.0)))


def lstm_net(direction="bidirectional"):
    net = Net()
    count = 2 if direction == "bidirectional" else 1
    parameters = (
        net.weights(count, 48, 7) * 4,
        net.weights(count, 48, 12) * 4,
        net.weights(count, 96),
    )
    state = ("", net.input(count, 2, 12), net.input(count, 2, 12)) if count == 1 else ()
    outputs = net.LSTM(
        net.input(3, 2, 7), *parameters, *state, outputs=3, hidden_size=12, direction=direction
    )
    return net.save(*outputs)


def epilogue_net():
    """Returns a model with each order of steps that follows a product, fusable or not."""
    net = Net()
    x = net.input(1, 16, 6, 6)
    rows = net.input(5, 16)
    followers = [
        lambda y: net.Clip(net.Relu(y), -1.0, 6.0),
        lambda y: net.Min(y, 0.5),
        lambda y: net.Max(net.Min(y, 0.5), 0.75),
        lambda y: net.Add(net.Relu(y), x),
        lambda y: net.Add(net.Add(y, x), net.weights(16, 1, 1)),
        lambda y: net.Add(net.Add(y, x), x),
        lambda y: net.Mul(net.Add(y, x), net.weights(16, 1, 1)),
        lambda y: net.Relu(net.Mul(y, net.weights(16, 1, 1))),
        lambda y: net.Sigmoid(y),
        lambda y: net.Mul(y, net.Sigmoid(y)),
    ]
    outputs = [follow(net.conv(x, 16, 16, 1)) for follow in followers]
    outputs.append(net.Relu(net.Add(net.MatMul(rows, net.weights(16, 16)), rows)))
    outputs.append(net.Relu(net.Add(net.MatMul(x, x), x)))
    return net.save(*outputs)


def rewritten(path, lookup=None):
    lookup = lookup or Lookup(None, local_machine(None))
    return Rewriter(to_relax(path, load_model(path, {})), lookup).rewrite(lookup.choose)


def checked(path, lookup=None, build=build_model):
    """Compiles and runs a model, fails unless it matches ONNX Runtime, and gives its kernels."""
    machine, result = local_machine(None), rewritten(path, lookup)
    use_threads(machine.threads)
    reference = Reference(load_model(path, {}), 1)
    outputs = Running(build(result.module, CPU.model_builder(machine)), reference.inputs).run()
    assert reference.check(outputs) < 2e-5
    return result
