"""Lists the ways to ask cuDNN and cuBLAS for a kernel through PyTorch, on any device's tensors."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from autosched.measure.records import PLAIN_LAYOUT
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.matmul import Dense, Matmul
from autosched.workloads.transposed import Transposed

CHANNELS_LAST = "channels-last"
TRANSPOSED_WEIGHTS = "transposed weights"

Tensors = Mapping[str, Any]


class LibraryCall(NamedTuple):
    layout: str
    fused: bool  # Whether the library's own kernel applies the activation.
    run: Callable[[], Any]


def library_calls(
    torch: Any, workload: Conv2d | Matmul | Transposed, tensors: Tensors
) -> Iterator[LibraryCall]:
    """Yields each call. Its operands are already in its layout, so no conversion is timed."""
    if isinstance(workload, Transposed):
        yield from _transposed_calls(torch, workload, tensors)
        return
    separate: Callable[..., Any] = _product
    fused: Callable[..., Any] = _fused_product
    if isinstance(workload, Conv2d):
        separate, fused = _convolution, _fused_convolution
    for layout, operands in _layouts(torch, workload, tensors).items():
        yield LibraryCall(layout, fused=False, run=partial(separate, torch, workload, operands))
        if _fuses(workload):
            if "bias" not in operands:  # PyTorch would make these zeros on every call.
                zeros = operands["data"].new_zeros(workload.output_shape[1])
                operands = {**operands, "bias": zeros}
            yield LibraryCall(layout, fused=True, run=partial(fused, torch, workload, operands))


def _transposed_calls(torch: Any, workload: Transposed, tensors: Tensors) -> Iterator[LibraryCall]:
    """Yields the operation's calls. cuBLAS reads a transposed matrix where it lies."""

    def in_usual_order(name: str) -> Any:
        view = tensors[name].permute(workload.to_usual(name))
        is_matrix = isinstance(workload.operation, Matmul) and 1 in view.stride()[-2:]
        return view if is_matrix else view.contiguous()

    def in_stored_order(run: Callable[[], Any]) -> Any:
        return run().permute(workload.to_stored("output"))

    usual = {name: in_usual_order(name) for name in tensors}
    for call in library_calls(torch, workload.operation, usual):
        yield call._replace(run=partial(in_stored_order, call.run))


def _layouts(torch: Any, workload: Conv2d | Matmul, tensors: Tensors) -> dict[str, Tensors]:
    layouts = {PLAIN_LAYOUT: tensors}
    if isinstance(workload, Conv2d):
        layouts[CHANNELS_LAST] = {
            name: tensor.to(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor
            for name, tensor in tensors.items()
        }
    elif isinstance(workload, Dense):
        by_column = tensors["weights"].t().contiguous().t()
        layouts[TRANSPOSED_WEIGHTS] = {**tensors, "weights": by_column}
    return layouts


def _fuses(workload: Conv2d | Matmul) -> bool:
    """Tells whether the library fuses the epilogue: a bias, a ReLU, and in cuDNN a residual."""
    epilogue = workload.epilogue
    bounds = epilogue.activation and epilogue.activation.bounds
    if not bounds or bounds[0] != 0:
        return False
    return isinstance(workload, Conv2d) or (isinstance(workload, Dense) and not epilogue.residual)


def _convolution(torch: Any, conv: Conv2d, tensors: Tensors) -> Any:
    data, window = _evenly_padded(torch, conv, tensors["data"])
    result = torch.nn.functional.conv2d(data, tensors["weights"], tensors.get("bias"), *window)
    return _finished(torch, result, conv, tensors)


def _fused_convolution(torch: Any, conv: Conv2d, tensors: Tensors) -> Any:
    data, window = _evenly_padded(torch, conv, tensors["data"])
    weights, bias = tensors["weights"], tensors["bias"]
    if conv.epilogue.residual:
        residual = tensors["residual"]
        result = torch.cudnn_convolution_add_relu(data, weights, residual, 1, bias, *window)
    else:
        result = torch.cudnn_convolution_relu(data, weights, bias, *window)
    return _capped(result, conv)


def _evenly_padded(torch: Any, conv: Conv2d, data: Any) -> tuple[Any, tuple[Any, ...]]:
    """Returns the data and the window's arguments. cuDNN pads both ends of an axis alike."""
    top, left, bottom, right = conv.padding
    if (top, left) != (bottom, right):
        data = torch.nn.functional.pad(data, (left, right, top, bottom))
        top = left = 0
    return data, (conv.stride, (top, left), conv.dilation, conv.groups)


def _product(torch: Any, product: Matmul, tensors: Tensors) -> Any:
    if product.epilogue.bias:
        result = torch.addmm(tensors["bias"], tensors["data"], tensors["weights"])
    else:
        result = torch.matmul(tensors["data"], tensors["weights"])
    return _finished(torch, result, product, tensors)


def _fused_product(torch: Any, product: Matmul, tensors: Tensors) -> Any:
    result = torch._addmm_activation(tensors["bias"], tensors["data"], tensors["weights"])
    return _capped(result, product)


def _finished(torch: Any, result: Any, workload: Conv2d | Matmul, tensors: Tensors) -> Any:
    if workload.epilogue.residual:
        result.add_(tensors["residual"])
    activation = workload.epilogue.activation
    if activation is None:
        return result
    if activation.bounds:
        return result.clamp_(*activation.bounds)
    return getattr(torch.nn.functional, activation.name)(result, *activation.parameters)


def _capped(rectified: Any, workload: Conv2d | Matmul) -> Any:
    activation = workload.epilogue.activation
    assert activation and activation.bounds
    _, highest = activation.bounds
    return rectified if highest == math.inf else rectified.clamp_(max=highest)
