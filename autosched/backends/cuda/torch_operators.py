"""Gives the PyTorch call that a user's own module would make for each common ONNX operator.

Each takes the attributes of a node of opset 18 or later, and then its inputs. Those that stand for
sizes, axes and bounds are NumPy arrays.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch.nn import functional

Attributes = dict[str, Any]
Operator = Callable[..., Any]

# All inputs of these but the first are sizes, axes or scalars.
TAKE_HOST_INPUTS = {
    *("Reshape", "Squeeze", "Unsqueeze", "Expand", "Slice", "Split", "Pad", "Resize", "Clip"),
    *("ReduceMean", "ReduceSum", "ReduceMax"),
}


def _window(at: Attributes, x: Any, kernel: Any, fill: float = 0.0) -> tuple[Any, Attributes]:
    """Returns the data, padded if the two ends of an axis differ, and the window's arguments."""
    rank = x.dim() - 2
    strides, gaps = at.get("strides", [1] * rank), at.get("dilations", [1] * rank)
    pads = at.get("pads", [0] * 2 * rank)
    if (mode := at.get("auto_pad", "")).startswith("SAME"):
        axes = zip(x.shape[2:], kernel, strides, gaps, strict=True)
        totals = [max(0, (k - 1) * gap - (size - 1) % step) for size, k, step, gap in axes]
        less, more = [t // 2 for t in totals], [t - t // 2 for t in totals]
        pads = less + more if mode == "SAME_UPPER" else more + less
    if pads[:rank] != pads[rank:]:
        x, pads = functional.pad(x, _last_axis_first(pads), value=fill), [0] * rank
    return x, {"stride": strides, "padding": pads[:rank], "dilation": gaps}


def _last_axis_first(pads: list[int]) -> list[int]:
    rank = len(pads) // 2
    return [pads[axis + end] for axis in reversed(range(rank)) for end in (0, rank)]


def _conv(at: Attributes, x: Any, weights: Any, bias: Any = None) -> Any:
    x, window = _window(at, x, weights.shape[2:])
    convolve = getattr(functional, f"conv{x.dim() - 2}d")
    return convolve(x, weights, bias, groups=at.get("group", 1), **window)


def _conv_transpose(at: Attributes, x: Any, weights: Any, bias: Any = None) -> Any:
    x, window = _window(at, x, weights.shape[2:])
    convolve = getattr(functional, f"conv_transpose{x.dim() - 2}d")
    extra = at.get("output_padding", 0)
    return convolve(x, weights, bias, groups=at.get("group", 1), output_padding=extra, **window)


def _max_pool(at: Attributes, x: Any) -> Any:
    x, window = _window(at, x, at["kernel_shape"], fill=-math.inf)
    pool = getattr(functional, f"max_pool{x.dim() - 2}d")
    return pool(x, at["kernel_shape"], ceil_mode=bool(at.get("ceil_mode")), **window)


def _average_pool(at: Attributes, x: Any) -> Any:
    x, window = _window(at, x, at["kernel_shape"])
    pool = getattr(functional, f"avg_pool{x.dim() - 2}d")
    flags = bool(at.get("ceil_mode")), bool(at.get("count_include_pad"))
    return pool(x, at["kernel_shape"], window["stride"], window["padding"], *flags)


def _gemm(at: Attributes, a: Any, b: Any, c: Any = None) -> Any:
    a, b = (x.t() if at.get(flag) else x for x, flag in ((a, "transA"), (b, "transB")))
    alpha = at.get("alpha", 1)
    if c is None:
        return a @ b if alpha == 1 else alpha * (a @ b)
    return torch.addmm(c, a, b, alpha=alpha, beta=at.get("beta", 1))


def _layer_norm(at: Attributes, x: Any, gain: Any, shift: Any = None) -> Any:
    shape = x.shape[at.get("axis", -1) :]
    return functional.layer_norm(x, shape, gain, shift, at.get("epsilon", 1e-5))


def _reduce(function: Operator, at: Attributes, x: Any, axes: Any = None) -> Any:
    dimensions = list(range(x.dim())) if axes is None else axes.tolist()
    return function(x, dimensions, bool(at.get("keepdims", 1)))


def _reshape(at: Attributes, x: Any, shape: Any) -> Any:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape.tolist())])


def _unsqueeze(at: Attributes, x: Any, axes: Any) -> Any:
    return reduce(torch.unsqueeze, sorted((axes.ravel() % (x.dim() + axes.size)).tolist()), x)


def _slice(
    at: Attributes, x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Any:
    index = [slice(None)] * x.dim()
    for place, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = slice(starts[place], ends[place], None if steps is None else steps[place])
    return x[tuple(index)]


def _split(at: Attributes, x: Any, sizes: Any = None) -> Any:
    axis = at.get("axis", 0)
    return x.chunk(at["num_outputs"], axis) if sizes is None else x.split(sizes.tolist(), axis)


def _gather(at: Attributes, x: Any, indices: Any) -> Any:
    axis = at.get("axis", 0) % x.dim()
    # Indexing takes negative indices, but would read one of no axes on the host.
    taken = x[(*[slice(None)] * axis, indices.reshape(-1))]
    return taken.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _pad(at: Attributes, x: Any, pads: Any, value: Any = None) -> Any:
    amounts = _last_axis_first(pads.tolist())
    if (mode := at.get("mode", "constant")) == "constant":
        return functional.pad(x, amounts, value=0 if value is None else value.item())
    return functional.pad(x, amounts[:-4], mode="replicate" if mode == "edge" else mode)


def _resize(at: Attributes, x: Any, _: Any = None, scales: Any = None, sizes: Any = None) -> Any:
    shape = sizes if sizes is not None else (scales * x.shape).astype(int)
    if at.get("mode", "nearest") == "nearest":
        return functional.interpolate(x, shape[2:].tolist())
    corners = at.get("coordinate_transformation_mode") == "align_corners"
    return functional.interpolate(
        x, shape[2:].tolist(), mode=f"bi{at['mode']}", align_corners=corners
    )


def _divide(at: Attributes, x: Any, y: Any) -> Any:
    return torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc")


def _plain(function: Operator) -> Operator:
    return lambda at, *inputs: function(*inputs)


_SAME_NAME = (
    *("Add", "Sub", "Mul", "Pow", "Neg", "Abs", "Sqrt", "Exp", "Log", "Erf", "Tanh", "Sigmoid"),
    *("Relu", "Sin", "Cos", "Reciprocal", "MatMul", "Where", "IsNaN", "Less", "Greater"),
)
OPERATORS: dict[str, Operator] = {
    **{name: _plain(getattr(torch, name.lower())) for name in _SAME_NAME},
    "And": _plain(torch.logical_and),
    "Or": _plain(torch.logical_or),
    "Not": _plain(torch.logical_not),
    "Equal": _plain(torch.eq),
    "HardSwish": _plain(functional.hardswish),
    "Softplus": _plain(functional.softplus),
    "Identity": lambda at, x: x,
    "Div": _divide,
    "Max": lambda at, *inputs: reduce(torch.maximum, inputs),
    "Min": lambda at, *inputs: reduce(torch.minimum, inputs),
    "Sum": lambda at, *inputs: reduce(torch.add, inputs),
    "Cast": lambda at, x: x.to(at["to"]),
    "Clip": lambda at, x, *ends: x.clamp(*(None if end is None else end.item() for end in ends)),
    "LeakyRelu": lambda at, x: functional.leaky_relu(x, at.get("alpha", 0.01)),
    "HardSigmoid": lambda at, x: (
        functional.hardsigmoid(x)
        if math.isclose(at.get("alpha", 0.2), 1 / 6, rel_tol=1e-3)
        else (x * at.get("alpha", 0.2) + at.get("beta", 0.5)).clamp(0, 1)
    ),
    "Gelu": lambda at, x: functional.gelu(x, approximate=at.get("approximate", "none")),
    "Softmax": lambda at, x: x.softmax(at.get("axis", -1)),
    "LogSoftmax": lambda at, x: x.log_softmax(at.get("axis", -1)),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "Linear": lambda at, x, weights, bias: functional.linear(x, weights.t(), bias),
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda at, x: x.mean(list(range(2, x.dim())), True),
    "GlobalMaxPool": lambda at, x: x.amax(list(range(2, x.dim())), True),
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": lambda at, x, gain, shift: functional.instance_norm(
        x, weight=gain, bias=shift, eps=at.get("epsilon", 1e-5)
    ),
    "BatchNormalization": lambda at, x, gain, shift, mean, variance: functional.batch_norm(
        x, mean, variance, gain, shift, eps=at.get("epsilon", 1e-5)
    ),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceSum": partial(_reduce, torch.sum),
    "ReduceMax": partial(_reduce, torch.amax),
    "Reshape": _reshape,
    "Flatten": lambda at, x: x.reshape(math.prod(x.shape[: at.get("axis", 1)]), -1),
    "Squeeze": lambda at, x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.tolist()),
    "Unsqueeze": _unsqueeze,
    "Expand": lambda at, x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Transpose": lambda at, x: x.permute(at.get("perm", list(range(x.dim()))[::-1])),
    "Concat": lambda at, *parts: torch.cat(parts, at["axis"]),
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "Pad": _pad,
    "Resize": _resize,
}
