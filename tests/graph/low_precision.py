"""Builds small models, has ONNX Runtime quantize them, and runs them both there and here."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from autosched.backends.cpu.threads import use_threads
from autosched.backends.registry import CPU
from autosched.compile.build import build_model
from autosched.compile.guard import Running
from autosched.devices.host import local_machine
from autosched.devices.precision import Precision, Products
from autosched.graph.onnx.walk import input_types
from autosched.lookup.choose import Lookup
from autosched.system.onnx_runtime import onnxruntime_module, open_session
from tests.models import Net, rewritten


def bfloat16_machine():
    return replace(local_machine(None), precision=Precision(products=Products.BF16))


def samples_for(path, count=4):
    rng = np.random.default_rng(1)

    def draw(shape, dtype):
        if dtype.kind == "f":
            return rng.standard_normal(shape)
        return rng.integers(0, 256 if dtype.itemsize == 1 and dtype.kind != "b" else 2, shape)

    types = input_types(onnx.load(path)).items()
    return [{name: draw(*form).astype(form[1]) for name, form in types} for _ in range(count)]


class _Reader:
    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(self.samples, None)


def quantized(path, form="QDQ", activations="QUInt8", weights="QInt8", **options):
    """Returns the path of the model in a form of ONNX Runtime's: QDQ, QOperator or dynamic."""
    onnxruntime_module()
    from onnxruntime import quantization

    output = Path("quantized.onnx")
    options["weight_type"] = quantization.QuantType[weights]
    # On AVX2, ONNX Runtime's own products of bytes saturate unless weights have 7 bits.
    options.setdefault("reduce_range", form != "QDQ")
    if form == "dynamic":
        quantization.quantize_dynamic(path, output, **options)
        return output
    options["quant_format"] = quantization.QuantFormat[form]
    options["activation_type"] = quantization.QuantType[activations]
    quantization.quantize_static(path, output, _Reader(samples_for(path)), **options)
    return output


def both_runs(path, machine=None):
    """Returns the kernels, their outputs, and ONNX Runtime's from the file as it is written."""
    machine = machine or local_machine(None)
    result = rewritten(path, Lookup(None, machine))
    use_threads(machine.threads)
    inputs = samples_for(path)[0]
    running = Running(build_model(result.module, CPU.model_builder(machine)), inputs)
    session = open_session(str(path), 1, as_written=True)
    return result, running.outputs_for(inputs), session.run(None, inputs)


def float_products(result):
    served = [w.line for w in result.counts if w.precision == "float32" and not w.memory_bound]
    return served + [name for name in result.generic if name.startswith(("conv", "matmul"))]


def block_net(**options):
    """Returns a stem, a pool, a depthwise block with a residual, and a classifier."""
    net = Net()
    x = net.Relu(net.conv(net.input(2, 3, 12, 12), 3, 16))
    x = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    y = net.Clip(net.conv(x, 16, 16, group=16), 0.0, 6.0)
    x = net.Relu(net.Add(net.conv(y, 16, 16, 1), x))
    pooled = net.Flatten(net.GlobalAveragePool(x))
    return net.save(net.Gemm(pooled, net.weights(10, 16), net.weights(10), transB=1), **options)


def concat_net():
    net = Net()
    x = net.conv(net.input(1, 5, 9, 9), 5, 8)
    pooled = net.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4)
    joined = net.Concat(net.Relu(net.conv(x, 8, 6, 1)), pooled, x, axis=1)
    return net.save(net.conv(joined, 22, 7, 1))


def gated_net():
    net = Net()
    x = net.LeakyRelu(net.conv(net.input(1, 8, 6, 6), 8, 16, 1), alpha=0.2)
    gate = net.Sigmoid(net.conv(net.GlobalAveragePool(x), 16, 16, 1))
    return net.save(net.Softmax(net.conv(net.Mul(x, gate), 16, 4, 1), axis=1), gate)


def dense_net():
    net = Net()
    x = net.Relu(net.Add(net.MatMul(net.input(2, 5, 19), net.weights(19, 24)), net.weights(24)))
    return net.save(net.MatMul(x, net.weights(24, 7)))


def gemm_net():
    net = Net()
    x = net.Gemm(net.input(3, 20), net.weights(20, 12), net.weights(12), alpha=0.5)
    return net.save(net.Gemm(x, net.weights(9, 12), net.weights(9), transB=1))


def padded_net():
    net = Net()
    x = net.Pad(net.conv(net.input(1, 4, 8, 8), 4, 8, 1), [0, 0, 0, 1, 0, 0, 2, 1])
    return net.save(net.conv(x, 8, 8, strides=[2, 2], pads=[0] * 4))


def round_trip(net, x, scale=0.05, zero=120, dtype=np.uint8, **attributes):
    steps = np.array(scale, np.float32), np.array(zero, dtype)
    return net.DequantizeLinear(net.QuantizeLinear(x, *steps, **attributes), *steps, **attributes)


def byte_weights(net, *shape, dtype=np.int8, zero=0):
    limits = np.iinfo(dtype)
    codes = net.rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return net.DequantizeLinear(codes, 0.003, dtype(zero))


def with_output_type(path, element_type):
    model = onnx.load(path)
    for entry in model.graph.output:
        entry.type.tensor_type.elem_type = element_type
    onnx.save(model, path)
    return path


def in_float16(path, *, ends_too):
    onnxruntime_module()
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=not ends_too), path)
    return path


def saved_samples(path, count=16):
    samples = samples_for(path, count)
    np.savez("samples.npz", **{name: [one[name] for one in samples] for name in samples[0]})
    return Path("samples.npz")
