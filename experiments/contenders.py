"""Sets up autosched and its peers for a race. Each peer runs at its best, and as it comes.

Each function is called in a process of its own. The peers need the `bench` extra.
"""

import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from autosched.measure.timing import interleave, steady_times, timer_of
from autosched.workloads.conv2d import Conv2d
from experiments import zoo
from experiments.race import FLOAT32, Entry, hide_pytorch

BEST_OF_OPENVINO = {
    "PERFORMANCE_HINT": "LATENCY",
    "INFERENCE_PRECISION_HINT": "f32",
    "NUM_STREAMS": 1,
    "ENABLE_CPU_PINNING": True,
}
_OPENVINO_PRECISIONS = {"f32": FLOAT32, "bf16": "BF16", "f16": "FP16"}


@dataclass(frozen=True)
class Subject:
    """Describes what is raced: a model of the zoo, or one convolution with its weights."""

    name: str
    onnx_file: Path
    inputs: dict[str, np.ndarray]
    cpus: list[int]  # Each thread has one.
    conv: Conv2d | None = None
    weights: np.ndarray | None = None

    @property
    def threads(self) -> int:
        return len(self.cpus)


def tuned_kernel(
    conv: Conv2d, tensors: dict[str, np.ndarray], db: Path, threads: int, winograd: bool = True
) -> Entry:
    """Returns the kernel as `load_kernel` gives it, with an output that is allocated once."""
    hide_pytorch()
    from autosched import load_kernel
    from autosched.backends.cpu.executable import aligned_copy, aligned_empty

    kernel = load_kernel(conv.line, tensors["weights"], db=db, threads=threads, winograd=winograd)
    data = aligned_copy(tensors["data"].ravel()).reshape(tensors["data"].shape)
    out = aligned_empty(conv.output).reshape(conv.output_shape)
    return Entry(lambda: kernel(data, out=out))


def compiled_model(subject: Subject, library: Path) -> Entry:
    """Returns the library in plain TVM, set up as `compile` says."""
    hide_pytorch()
    os.environ["TVM_NUM_THREADS"] = str(subject.threads)
    import tvm
    from tvm import relax

    main = relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cpu())["main"]
    tensors = [tvm.runtime.tensor(array) for array in subject.inputs.values()]
    return Entry(lambda: main(*tensors))


def loaded_model(subject: Subject, library: Path) -> Entry:
    """Returns the library as `load_model` gives it, with NumPy arrays in and out."""
    from autosched import load_model

    model = load_model(library)
    return Entry(lambda: model(**subject.inputs))


def reference_output(subject: Subject) -> np.ndarray:
    """Returns a model's first output in ONNX Runtime with no graph optimization."""
    onnxruntime = _onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _session(subject, options).run(None, subject.inputs)[0]


def onnxruntime_as_it_comes(subject: Subject) -> Entry:
    session = _session(subject, _onnxruntime().SessionOptions())
    return Entry(lambda: session.run(None, subject.inputs))


def onnxruntime_without_saturation(subject: Subject) -> Entry:
    """Returns a session whose products of bytes are exact, as on AVX2 they are not by default."""
    options = _onnxruntime().SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = _session(subject, options)
    return Entry(lambda: session.run(None, subject.inputs))


def pinned_session(subject: Subject) -> Any:
    options = _onnxruntime().SessionOptions()
    first, *others = subject.cpus
    if others:
        # It counts CPUs from 1, and leaves the calling thread to its user.
        places = ";".join(str(cpu + 1) for cpu in others)
        options.add_session_config_entry("session.intra_op_thread_affinities", places)
        os.sched_setaffinity(0, {first})
    return _session(subject, options)


def onnxruntime_at_its_best(subject: Subject) -> Entry:
    """Returns a session with pinned threads, and with inputs and outputs that are bound once."""
    onnxruntime = _onnxruntime()
    session = pinned_session(subject)
    binding = session.io_binding()

    def aligned(array: np.ndarray) -> Any:
        value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type)
        value.update_inplace(array)
        return value

    inputs = {name: aligned(array) for name, array in subject.inputs.items()}
    outputs = [aligned(array) for array in session.run(None, subject.inputs)]
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for entry, value in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(entry.name, value)

    def call() -> list[Any]:
        session.run_with_iobinding(binding)
        return outputs

    return Entry(call)


def openvino_as_it_comes(subject: Subject) -> Entry:
    """Returns OpenVINO with only its threads set. It then picks BF16 on a CPU that has it."""
    compiled = openvino_model(subject, {})
    request = compiled.create_infer_request()
    precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    return Entry(lambda: request.infer(subject.inputs)[0], _OPENVINO_PRECISIONS[precision])


def openvino_at_its_best(subject: Subject) -> Entry:
    """Returns OpenVINO in float32, with one stream of pinned threads and no copies."""
    request = openvino_model(subject, BEST_OF_OPENVINO).create_infer_request()
    for name, array in subject.inputs.items():
        request.get_tensor(name).data[...] = array
    return Entry(lambda: request.infer(share_outputs=True)[0])


def pytorch_as_it_comes(subject: Subject) -> Entry:
    """Returns the eager module, without gradients."""
    module, tensors = _pytorch_module(subject)
    return Entry(lambda: module(*tensors))


def pytorch_at_its_best(subject: Subject) -> Entry:
    """Returns the fastest frozen form (packed weights, plain or channels last), pinned."""
    if subject.threads > 1:
        os.environ["OMP_PROC_BIND"] = "true"
    import torch

    module, tensors = _pytorch_module(subject)

    def frozen() -> Any:
        return torch.jit.freeze(torch.jit.trace(module, tensors, strict=False, check_trace=False))

    with warnings.catch_warnings(action="ignore"):
        packed = torch.jit.optimize_for_inference(frozen())
        plain = frozen()
        forms: dict[str, Callable[[], Any]] = {
            "packed": lambda: packed(*tensors),
            "frozen": lambda: plain(*tensors),
        }
        # A lone kernel must take and give NCHW, so that form is only for a whole network.
        if tensors[0].ndim == 4 and not subject.conv:
            module = module.to(memory_format=torch.channels_last)
            last = frozen()
            forms["channels last"] = lambda: last(
                tensors[0].contiguous(memory_format=torch.channels_last)
            )
    for call in [*forms.values()] * 2:  # The first runs are profiled, and then optimized.
        call()
    timers = {name: timer_of(call) for name, call in forms.items()}
    times = steady_times(interleave(timers, seconds=0.1, least_rounds=2))
    return Entry(forms[min(times, key=times.__getitem__)])


PEERS: dict[str, Callable[[Subject], Entry]] = {
    "ONNX Runtime": onnxruntime_at_its_best,
    "ONNX Runtime as it comes": onnxruntime_as_it_comes,
    "OpenVINO": openvino_at_its_best,
    "OpenVINO as it comes": openvino_as_it_comes,
    "PyTorch": pytorch_at_its_best,
    "PyTorch as it comes": pytorch_as_it_comes,
}


def _onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _session(subject: Subject, options: Any) -> Any:
    options.intra_op_num_threads = subject.threads
    options.log_severity_level = 3  # It logs only errors.
    return _onnxruntime().InferenceSession(subject.onnx_file, options, ["CPUExecutionProvider"])


def openvino_model(subject: Subject, settings: dict[str, Any]) -> Any:
    """Returns the model compiled for the shapes of the subject's inputs, if it has any."""
    # Without this package, OpenVINO has no telemetry.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    graph = core.read_model(subject.onnx_file.read_bytes())
    if subject.inputs:
        graph.reshape({name: list(array.shape) for name, array in subject.inputs.items()})
    return core.compile_model(graph, "CPU", {"INFERENCE_NUM_THREADS": subject.threads, **settings})


def _pytorch_module(subject: Subject) -> tuple[Any, tuple[Any, ...]]:
    """Returns the subject as a module, and its inputs as aligned tensors."""
    import torch

    torch.set_num_threads(subject.threads)
    torch.set_grad_enabled(False)
    if conv := subject.conv:
        module = torch.nn.Conv2d(
            conv.channels, conv.filters, conv.kernel, conv.stride, conv.padding[:2], bias=False
        )
        module.weight.data = torch.tensor(subject.weights)
    else:
        module = zoo.pytorch_model(subject.name, subject.onnx_file)
    return module.eval(), tuple(map(torch.tensor, subject.inputs.values()))
