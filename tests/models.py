"""Small ONNX models, and the steps from one to numbers."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from autosched.compile.guard import Reference, Running
from autosched.compile.library import build_model
from autosched.compile.rewrite import Rewriter
from autosched.db.lookup import Lookup
from autosched.devices.host import local_machine
from autosched.graph.onnx_file import load_model
from autosched.graph.onnx_import import to_relax
from autosched.measure.threads import use_threads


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


def rewritten(path, lookup=None):
    lookup = lookup or Lookup(None, local_machine(None))
    return Rewriter(to_relax(path, load_model(path, {})), lookup).rewrite(lookup.choose)


def checked(path, lookup=None, build=build_model):
    """Compiles and runs a model, fails unless it matches ONNX Runtime, and gives its kernels."""
    machine, result = local_machine(None), rewritten(path, lookup)
    use_threads(machine.threads)
    reference = Reference(load_model(path, {}), 1)
    outputs = Running(build(result.module, machine.device), reference.inputs).run()
    assert reference.check(outputs) < 2e-5
    return result
