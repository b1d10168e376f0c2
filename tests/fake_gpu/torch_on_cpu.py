"""Stands in for PyTorch's CUDA half. Results are computed on the CPU, and times are made up.

A product takes PRODUCT_MS, half of that in TF32, and 0.8 of it in channels-last. Each further
kernel takes ELEMENTWISE_MS. With $FAKE_GPU_TORCH=broken, cuDNN's fused calls forget the ReLU.
With $FAKE_GPU_TORCH=cu12, it serves a V100 too.
"""

import os
from contextlib import contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

PRODUCT_MS, ELEMENTWISE_MS = 0.016, 0.002

_gpu = SimpleNamespace(clock_ms=0.0)

# On AVX2, oneDNN segfaults on some grouped convolutions whose padding is wider than the image.
torch.backends.mkldnn.enabled = False


@cache
def add_fused_convolutions():
    """Gives the CPU the two operators that only cuDNN has, under PyTorch's own signatures."""

    def add_relu(data, weights, added, alpha, bias, *window):
        result = torch.conv2d(data, weights, bias, *window) + alpha * added
        return result if os.environ.get("FAKE_GPU_TORCH") == "broken" else result.relu()

    def relu(data, weights, bias, *window):
        return add_relu(data, weights, 0, 0, bias, *window)

    library = torch.library.Library("aten", "IMPL")
    library.impl("cudnn_convolution_add_relu", add_relu, "CPU")
    library.impl("cudnn_convolution_relu", relu, "CPU")
    return library


class _Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ms, self._results = 0.0, {}

    def __torch_dispatch__(self, operator, types, arguments, options=None):
        name = operator.__name__
        if "conv" in name:
            ms = PRODUCT_MS * (1 if arguments[0].is_contiguous() else 0.8)
            ms /= 2 if torch.backends.cudnn.allow_tf32 else 1
            separate_bias = name.startswith("convolution") and arguments[2] is not None
            self.ms += ms + ELEMENTWISE_MS * separate_bias
        elif "mm" in name:
            self.ms += PRODUCT_MS / (2 if torch.backends.cuda.matmul.allow_tf32 else 1)
        elif "view" in name or operator.is_view:
            return operator(*arguments, **options or {})
        else:
            self.ms += ELEMENTWISE_MS
        # A graph of one call repeats it on the same tensors. They are kept, so no id comes twice.
        key = name, *(id(x) if torch.is_tensor(x) else repr(x) for x in arguments)
        if key not in self._results:
            self._results[key] = operator(*arguments, **options or {}), arguments
        return self._results[key][0]

    def replay(self):
        _gpu.clock_ms += self.ms


class _Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.ms = _gpu.clock_ms

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return end.ms - self.ms


@contextmanager
def _capture(graph, stream):
    with graph:
        yield


def pose_as_gpu():
    add_fused_convolutions()
    oldest = "sm_70" if os.environ["FAKE_GPU_TORCH"] == "cu12" else "sm_75"
    torch.Tensor.cuda = lambda tensor: tensor
    torch.backends.cudnn.version = lambda: "double"
    vars(torch.cuda).update(
        is_available=lambda: True,
        get_arch_list=lambda: [oldest, "sm_80", "sm_90a", "compute_120"],
        set_device=lambda _: None,
        synchronize=lambda: None,
        Stream=object,
        stream=nullcontext,
        CUDAGraph=_Graph,
        graph=_capture,
        Event=_Event,
    )
