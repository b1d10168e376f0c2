"""Builds the libraries that the tests call, each once."""

import numpy as np
import onnx
from onnx import TensorProto
from tvm import relax, tirx

from autosched.backends.registry import CPU
from autosched.compile.build import build_model
from autosched.compile.describe import describe_model
from autosched.compile.link import find_linker, link
from autosched.compile.model import compile_onnx
from autosched.devices.host import local_machine
from autosched.serving.record import read_record
from tests.models import Net

ODD_NAME = 'ids:0 "*/\\??/%s\né'


def compiled(path, output, *, threads=None, shapes=None, target=None, **options):
    return compile_onnx(
        path,
        output,
        target or CPU.local_target(threads=threads),
        path.with_name("kernels.db"),
        shapes or {},
        strict=False,
        check=False,
        tune_command="TUNE",
        **options,
    )


def record_of(path):
    with path.open("rb") as file:
        return read_record(file, path)


def saved(net, path, **outputs):
    """Saves a net with outputs of these names, whose types ONNX infers."""
    for name, tensor in outputs.items():
        net.nodes.append(onnx.helper.make_node("Identity", [tensor], [name]))
    model = onnx.load(net.save(*outputs, path=path))
    for entry in model.graph.output:
        entry.ClearField("type")
    onnx.save(model, path)
    return path


def embedding_net(path):
    """Saves a model whose outputs are computed, an input, a weight, and one of those again."""
    net = Net()
    x = net.input(16, 64)
    net.input(16, dtype=TensorProto.INT64)
    net.inputs[1].name = ODD_NAME
    rows = net.Gather(net.weights(10, 64), ODD_NAME)
    y = net.Relu(net.MatMul(net.Add(x, rows), net.weights(64, 256)))
    return saved(
        net, path, **{"y": y, "same/x": x, "weight": net.Identity(net.weights(3)), "twin": y}
    )


def embedding_inputs(seed):
    rng = np.random.default_rng(seed)
    return {"in0": rng.standard_normal((16, 64), np.float32), ODD_NAME: rng.integers(0, 10, 16)}


def cache_library(path, *, planned=True):
    """Writes a decoder's step: it appends `new` to `cache`, and scales that by `mask`."""
    past, length = tirx.Var("past length", "int64"), tirx.Var("length", "int64")
    shapes = {"mask": [past + length, 1], "cache": [past, 256], "new": [length, 256]}
    parameters = [relax.Var(name, relax.TensorType(s, "float32")) for name, s in shapes.items()]
    parameters.append(relax.Var("shift", relax.TensorType([length, 1], "float32")))
    mask, cache, new, shift = parameters
    attributes = {
        "tir_var_lower_bound": {"past length": 0, "length": 1},
        "tir_var_upper_bound": {"past length": 4096, "length": 8},
        "relax.memory_plan_dynamic_func_output": planned,
    }
    blocks = relax.BlockBuilder()
    with blocks.function("main", parameters, attributes):
        present = blocks.emit(relax.op.concat([cache, blocks.emit(new + shift)]))
        blocks.emit_func_output(relax.Tuple([present, blocks.emit(present * mask)]))
    module = blocks.get()
    builder = CPU.model_builder(local_machine(1))
    executable = build_model(module, builder)
    record = describe_model(
        module["main"],
        executable,
        builder,
        inputs=[*shapes, "shift"],
        outputs=["present", "scaled"],
        precisions=[],
    )
    return link(executable, path, find_linker(builder.host), builder, record)


def cache_inputs(cache, length):
    return {
        "mask": np.full((len(cache) + length, 1), 2, np.float32),
        "cache": cache,
        "new": np.full((length, 256), len(cache), np.float32),
        "shift": np.ones((length, 1), np.float32),
    }
