"""The vendor libraries on a GPU: cuDNN and cuBLAS, through PyTorch, at their default math."""

from collections.abc import Callable, Mapping
from typing import Any

from autosched.errors import AutoschedError
from autosched.measure.answer import Answer
from autosched.measure.cuda.rig import GraphTimer
from autosched.spaces.program import TOLERANCE
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.matmul import Matmul

_TF32_TOLERANCE = 1e-2  # It keeps 10 bits of each factor.
_WARM_UP_RUNS = 3


def library_timer(
    answer: Answer, workload: Conv2d | Matmul, ordinal: int
) -> tuple[GraphTimer, str]:
    """Timed as our kernels are: in graphs, by device events, with warm caches."""
    torch = _torch()
    torch.cuda.set_device(ordinal)
    torch.backends.cudnn.benchmark = True
    tensors = {name: torch.from_numpy(array).cuda() for name, array in answer.tensors.items()}
    call = library_call(torch, workload, tensors)
    if isinstance(workload, Conv2d):
        name, allowed = f"cuDNN {torch.backends.cudnn.version()}", torch.backends.cudnn.allow_tf32
    else:
        name, allowed = (
            f"cuBLAS of CUDA {torch.version.cuda}",
            torch.backends.cuda.matmul.allow_tf32,
        )
    tf32 = allowed and torch.cuda.get_device_capability()[0] >= 8
    # cuDNN picks its algorithm in the first runs, which cannot be part of a graph.
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for _ in range(_WARM_UP_RUNS):
            result = call().cpu().numpy()
    if mismatch := answer.mismatch(result, _TF32_TOLERANCE if tf32 else 10 * TOLERANCE):
        raise AutoschedError(f"{name} {mismatch}")

    def record(count: int) -> Any:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            for _ in range(count):
                call()
        return graph, call  # The graph does not keep the call's tensors alive.

    def time_graph(recorded: Any, runs: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        recorded[0].replay()
        start.record()
        for _ in range(runs):
            recorded[0].replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    return GraphTimer(record, time_graph), f"{name} ({'TF32' if tf32 else 'FP32'})"


def library_call(
    torch: Any, workload: Conv2d | Matmul, tensors: Mapping[str, Any]
) -> Callable[[], Any]:
    """An epilogue runs as kernels of its own, as it does after the library's in NNFusion."""
    functional, epilogue = torch.nn.functional, workload.epilogue

    def call() -> Any:
        data, weights, bias = tensors["data"], tensors["weights"], tensors.get("bias")
        if isinstance(workload, Conv2d):
            top, left, bottom, right = workload.padding
            if (top, left) != (bottom, right):
                data, top, left = functional.pad(data, (left, right, top, bottom)), 0, 0
            window = workload.stride, (top, left), workload.dilation
            result = functional.conv2d(data, weights, bias, *window, workload.groups)
        else:
            result = (
                torch.matmul(data, weights) if bias is None else torch.addmm(bias, data, weights)
            )
        if epilogue.residual:
            result.add_(tensors["residual"])
        return result.clamp_(*epilogue.clip) if epilogue.clip else result

    return call


def _torch() -> Any:
    try:
        import torch
    except ImportError:
        raise AutoschedError("PyTorch is missing; run pip install 'autosched[gpu]'") from None
    if not torch.cuda.is_available():
        raise AutoschedError("this PyTorch cannot use the GPU; install a CUDA build that serves it")
    return torch
