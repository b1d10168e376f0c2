"""OpenVINO and PyTorch, in float32, set up for the lowest latency. Needs the `bench` extra."""

import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from autosched.measure.timing import interleave, steady_times, timer_of
from autosched.workloads.conv2d import Conv2d
from experiments import zoo

Call = Callable[[], Any]


def openvino_call(model: bytes, inputs: Mapping[str, np.ndarray], threads: int) -> Call:
    # Without this package, OpenVINO has no telemetry.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": 1,
    }
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    for name, array in inputs.items():
        request.get_tensor(name).data[...] = array
    return lambda: request.infer(share_outputs=True)[0]


def pytorch_call(module: Any, inputs: Mapping[str, np.ndarray], threads: int) -> Call:
    """The fastest of three frozen forms: with oneDNN's packed weights, plain, and channels last."""
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    tensors = tuple(map(torch.from_numpy, inputs.values()))

    def frozen() -> Any:
        return torch.jit.freeze(
            torch.jit.trace(module.eval(), tensors, strict=False, check_trace=False)
        )

    with warnings.catch_warnings(action="ignore"):
        packed, plain = torch.jit.optimize_for_inference(frozen()), frozen()
        forms: dict[str, Call] = {
            "packed": lambda: packed(*tensors),
            "frozen": lambda: plain(*tensors),
        }
        # A lone kernel must take and give NCHW, so that form is only for a whole network.
        if tensors[0].ndim == 4 and not isinstance(module, torch.nn.Conv2d):
            module = module.to(memory_format=torch.channels_last)
            last = frozen()
            forms["channels last"] = lambda: last(
                tensors[0].contiguous(memory_format=torch.channels_last)
            )
    for call in [*forms.values()] * 2:  # The first runs are profiled, and then optimized.
        call()
    times = steady_times(interleave({name: timer_of(call) for name, call in forms.items()}, 0.1, 2))
    return forms[min(times, key=times.__getitem__)]


def pytorch_kernel(conv: Conv2d, weights: np.ndarray) -> Any:
    import torch

    layer = torch.nn.Conv2d(
        conv.channels, conv.filters, conv.kernel, conv.stride, conv.padding[:2], bias=False
    )
    layer.weight.data = torch.from_numpy(weights)
    return layer


def pytorch_model(name: str) -> Any:
    """The same layers as the ONNX file. VGG-19's weights differ, which does not change its time."""
    from torch import nn

    if name == "minilm":
        from transformers import AutoModel

        return AutoModel.from_pretrained(
            "sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False
        )
    if name != "vgg19":
        return getattr(zoo, name.removesuffix("_batch8"))()
    layers, channels = [], 3
    for width, depth in ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4)):
        for _ in range(depth):
            layers += [nn.Conv2d(channels, channels := width, 3, padding=1), nn.ReLU(inplace=True)]
        layers.append(nn.MaxPool2d(2))
    head = [nn.Linear(512 * 7 * 7, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), *head, nn.Linear(4096, 1000))
