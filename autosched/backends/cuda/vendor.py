"""Times cuDNN and cuBLAS through PyTorch, in each of their forms and precisions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from autosched.backends.cuda.driver import Driver
from autosched.backends.cuda.executable import GraphTimer
from autosched.backends.cuda.vendor_calls import library_calls
from autosched.devices.gpu import Gpu
from autosched.devices.precision import Precision, Products
from autosched.errors import AutoschedError
from autosched.measure.measurer import LibraryTimers, describe
from autosched.measure.records import LibraryForm
from autosched.measure.reference import ReferenceData
from autosched.measure.timing import Timer
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.elements import as_numbers
from autosched.workloads.half_precision import HalfPrecision
from autosched.workloads.low_precision import operation_of
from autosched.workloads.matmul import Matmul
from autosched.workloads.transposed import Transposed, untransposed

_WARM_UP_RUNS = 3


def library_timers(reference: ReferenceData, gpu: Gpu, driver: Driver) -> LibraryTimers:
    """Checks each form, and times it as our kernels are timed: in graphs, by device events."""
    workload = reference.workload
    is_half = isinstance(workload, HalfPrecision)
    operation = operation_of(workload) if is_half else workload
    if not isinstance(operation, Conv2d | Matmul | Transposed):
        return {}
    torch = usable_torch(driver)
    torch.cuda.set_device(driver.ordinal)
    torch.backends.cudnn.benchmark = True
    if isinstance(untransposed(operation), Conv2d):
        name = f"cuDNN {torch.backends.cudnn.version()}"
        settings = torch.backends.cudnn
    else:
        name = f"cuBLAS of CUDA {torch.version.cuda}"
        settings = torch.backends.cuda.matmul
    precisions = [Precision()]
    if "tf32" in gpu.features:
        precisions.append(Precision(tf32=True))
    if is_half:
        precisions = [Precision(products=Products(workload.precision))]
    default = precisions[-1] if settings.allow_tf32 else precisions[0]

    floats = torch_type(torch, default)
    tensors = {
        key: torch.from_numpy(as_numbers(array)).cuda().to(floats)
        for key, array in reference.tensors.items()
    }
    calls = list(library_calls(torch, operation, tensors))
    timers: dict[LibraryForm, Timer | None] = {}
    for precision in precisions:
        for layout, fused, run in calls:
            form = LibraryForm(
                library=f"{name} ({precision.label})",
                precision=precision.label,
                is_default_precision=precision == default,
                layout=layout,
                fused=fused,
            )
            try:
                with library_precision(settings, precision):
                    timers[form] = _checked_timer(
                        torch, run, reference, precision.library_tolerance
                    )
            except (AutoschedError, RuntimeError) as error:
                timers[replace(form, failure=describe(error))] = None
    return timers


def usable_torch(driver: Driver) -> Any:
    """Returns PyTorch, or raises an error that names the install which would serve this GPU."""
    fix = f"run {driver.install_command}"
    try:
        import torch
    except ImportError:
        raise AutoschedError(f"PyTorch is missing; {fix}") from None
    if not torch.cuda.is_available():
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU alone"
        raise AutoschedError(
            f"PyTorch {torch.__version__} is built for {build}, and cannot use this GPU; "
            f"uninstall it, and {fix}"
        )
    gpu = driver.describe()
    built_for = [int(arch.partition("_")[2].rstrip("af")) for arch in torch.cuda.get_arch_list()]
    if gpu.capability < min(built_for, default=0):
        raise AutoschedError(f"PyTorch {torch.__version__} has no kernels for {gpu.arch}; {fix}")
    return torch


def torch_type(torch: Any, precision: Precision) -> Any:
    names = {Products.FLOAT32: "float32", Products.BF16: "bfloat16", Products.FP16: "float16"}
    return getattr(torch, names[precision.products])


def warmed_up(torch: Any, call: Callable[[], Any]) -> tuple[Any, Any]:
    """Returns a stream on which a call has run, and its result.

    cuDNN picks its algorithm in the first runs, which cannot be part of a graph.
    """
    torch.cuda.synchronize()  # Another stream has laid out the call's tensors.
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_RUNS):
            result = call()
    torch.cuda.synchronize()
    return stream, result


@contextmanager
def library_precision(settings: Any, precision: Precision) -> Iterator[None]:
    """Sets the library's precision for a while. A graph keeps the kernels chosen under it."""
    before = settings.allow_tf32
    settings.allow_tf32 = precision.tf32
    try:
        yield
    finally:
        settings.allow_tf32 = before


def _checked_timer(
    torch: Any, call: Callable[[], Any], reference: ReferenceData, tolerance: float
) -> Timer:
    stream, result = warmed_up(torch, call)
    if mismatch := reference.mismatch(result.float().cpu().numpy(), tolerance):
        raise AutoschedError(f"its result {mismatch}")

    def record(count: int) -> Any:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(count):
                call()
        return graph, call  # The graph does not keep the call's tensors alive.

    def time_graph(recorded: Any, runs: int) -> float:
        graph, _ = recorded
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        for _ in range(runs):
            graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    return GraphTimer(record, time_graph)
