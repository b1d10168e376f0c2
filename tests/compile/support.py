"""Compiles in this process, with timings that are short and as busy as a test says."""

from pathlib import Path

from onnx import TensorProto, helper

from autosched.backends.registry import CPU
from autosched.compile import model
from autosched.compile.guard import decisions
from autosched.devices.host import local_machine
from autosched.graph.extract import extract_kernels
from autosched.measure.timing import interleave
from tests.support import FakeRunner, run_tuner

DB, OUTPUT = Path("kernels.db"), Path("model.so")


def compiled(path, *, output=OUTPUT, strict=False, check=True, target=None, **options):
    return model.compile_onnx(
        path,
        output,
        target or CPU.local_target(),
        DB,
        {},
        strict=strict,
        check=check,
        tune_command="TUNE",
        **options,
    )


def pretend_load(monkeypatch, *, busy):
    def briefly(timers, *_, **__):
        rounds = interleave(timers, 0, 3)
        rounds.busy = busy
        return rounds

    for module in (model, decisions):
        monkeypatch.setattr(module, "interleave", briefly)


def tune_convolutions(connection, path):
    machine = local_machine(None)
    kernels = [k.workload for k in extract_kernels(path, {}, machine) if k.workload.op == "conv2d"]
    plain = dict.fromkeys((workload.base_op for workload in kernels), 1)
    run_tuner(connection, plain, FakeRunner(machine), trials=12)


def _branch(net, name, make):
    """Returns the nodes that `make` adds as a graph of their own."""
    start = len(net.nodes)
    result = make()
    nodes = net.nodes[start:]
    # A Net names each tensor by its count of nodes, which must not fall.
    net.nodes[start:] = [
        helper.make_node("Identity", ["in0"], [f"unused{name}{n}"]) for n in range(len(nodes))
    ]
    output = helper.make_tensor_value_info(result, TensorProto.FLOAT, None)
    return helper.make_graph(nodes, name, [], [output])


def if_node(net, name, condition, then, otherwise):
    branches = _branch(net, f"{name}t", then), _branch(net, f"{name}e", otherwise)
    return net.If(condition, then_branch=branches[0], else_branch=branches[1], name=name)
