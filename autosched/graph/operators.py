"""Reads Relax operators as graph nodes. A reader gives None for a form that it leaves to TVM."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from autosched.graph import statistics
from autosched.graph.builder import GraphBuilder, constant
from autosched.graph.matmul import matmul
from autosched.graph.nodes import Value
from autosched.graph.transposed_convolution import (
    MOST_PHASES,
    TransposedAxis,
    transposed_convolution,
)
from autosched.spaces.sums import is_long
from autosched.workloads.base import Workload
from autosched.workloads.concat import Concat
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.formula import evaluate
from autosched.workloads.group_norm import GroupNorm
from autosched.workloads.pool2d import Pool2d
from autosched.workloads.post_ops import ACTIVATIONS
from autosched.workloads.quantized import Quantized
from autosched.workloads.ranges import UnknownSizeError, is_fixed, smallest
from autosched.workloads.reduction import REDUCTIONS
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import UINT8, DType, Shape

_MOST_JOINED = 1024  # The parts that a concat's line can hold.


@dataclass(frozen=True)
class Call:
    graph: GraphBuilder
    tensors: list[Value]  # The tensor arguments, tuples flattened.
    extras: list[Any]  # The other arguments.
    attrs: Any
    shape: Shape  # The result's shape, or its first part's if it is a tuple.
    dtype: DType
    # This tells whether the device has a template for a workload that not every device has.
    serves: Callable[[Workload], bool] = lambda workload: False

    @property
    def x(self) -> Value:
        return self.tensors[0]


Reader = Callable[[Call], Value | list[Value] | None]
READERS: dict[str, Reader] = {}


def _reads(*names: str) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        READERS.update(dict.fromkeys((f"relax.{name}" for name in names), reader))
        return reader

    return register


def _function(name: str) -> Reader:
    return lambda call: call.graph.apply(name, *call.tensors, *map(_number, call.extras))


def _number(scalar: Any) -> Any:
    return getattr(scalar, "value", scalar)


def _integers(values: Any) -> tuple[Any, ...]:
    return tuple(int(_number(value)) for value in getattr(values, "fields", values))


for _name in ("add", "abs", "sqrt", "exp", "log", "tanh", "sigmoid", "erf"):
    _reads(_name)(_function(_name))
_reads("subtract")(_function("sub"))
_reads("multiply")(_function("mul"))
_reads("divide")(_function("div"))
_reads("negative")(_function("neg"))
_reads("maximum")(_function("max"))
_reads("minimum")(_function("min"))


@_reads("reshape", "flatten", "squeeze", "expand_dims")
def _reshape(call: Call) -> Value:
    return call.graph.reshape(call.x, call.shape)


@_reads("astype")
def _cast(call: Call) -> Value | None:
    return call.x if call.x.dtype == call.dtype else None


@_reads("nn.dropout")
def _dropout(call: Call) -> list[Value]:
    mask = np.broadcast_to(np.ones((), call.dtype.name), call.shape)
    return [call.x, constant(mask, call.dtype)]


@_reads("broadcast_to")
def _broadcast(call: Call) -> Value:
    return call.graph.broadcast(call.x, call.shape)


@_reads("permute_dims")
def _transpose(call: Call) -> Value:
    rank = len(call.shape)
    order = range(rank)[::-1] if call.attrs.axes is None else _integers(call.attrs.axes)
    return call.graph.transpose(call.x, [axis % rank for axis in order])


@_reads("strided_slice")
def _slice(call: Call) -> Value | None:
    axes, starts, _, *given_steps = call.extras
    steps = _integers(given_steps[0]) if given_steps else (1,) * len(axes)
    if min(steps, default=1) < 1:
        return None
    cuts = {
        axis % len(call.shape): (_from_the_front(_number(start), call.x.shape[axis]), step)
        for axis, start, step in zip(_integers(axes), starts, steps, strict=True)
    }
    return call.graph.sliced(call.x, call.shape, cuts)


def _from_the_front(start: Any, size: Any) -> Any:
    if is_fixed(start, size):
        return range(size)[start:].start
    place = start + size if start < 0 else start
    if smallest(place) < 0:
        raise UnknownSizeError(f"only a run can tell where a slice from {start} starts")
    return place


@_reads("split")
def _split(call: Call) -> list[Value] | None:
    axis = call.attrs.axis % len(call.shape)
    cuts = _number(call.attrs.indices_or_sections)
    size = call.x.shape[axis]
    starts = (
        range(0, size, ceil_div(size, cuts)) if isinstance(cuts, int) else (0, *_integers(cuts))
    )
    parts = [range(size)[start:end] for start, end in pairwise([*starts, size])]
    return [call.graph.slice(call.x, {axis: part}) for part in parts] if all(parts) else None


@_reads("concat")
def _concat(call: Call) -> Value:
    return _joined(call.graph, call.tensors, int(call.attrs.axis or 0) % len(call.shape))


def _joined(graph: GraphBuilder, parts: list[Value], axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    arrays = [part.constant for part in parts if part.constant is not None]
    if len(arrays) == len(parts):
        return constant(np.concatenate(arrays, axis), parts[0].dtype)
    if len(parts) > _MOST_JOINED:
        groups = (parts[at : at + _MOST_JOINED] for at in range(0, len(parts), _MOST_JOINED))
        return _joined(graph, [_joined(graph, group, axis) for group in groups], axis)
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    shape = (*before, sum(part.shape[axis] for part in parts), *after)
    rows = math.prod(before)
    concat = Concat(rows, tuple(part.size // rows for part in parts), parts[0].dtype)
    return graph.kernel(concat, shape, **dict(zip(concat.inputs, parts, strict=True)))


@_reads("nn.relu")
def _relu(call: Call) -> Value:
    return call.graph.apply("max", call.x, 0.0)


@_reads("clip")
def _clip(call: Call) -> Value:
    low, high = (float(_number(bound)) for bound in call.extras)
    return call.graph.apply("min", call.graph.apply("max", call.x, low), high)


@_reads("nn.leakyrelu")
def _leaky_relu(call: Call) -> Value | None:
    if not math.isfinite(call.attrs.alpha):  # It would meet a zero above the bend.
        return None
    apply = call.graph.apply
    below = apply("mul", apply("min", call.x, 0.0), float(call.attrs.alpha))
    return apply("add", apply("max", call.x, 0.0), below)


@_reads("nn.silu")
def _silu(call: Call) -> Value:
    return call.graph.apply("mul", call.x, call.graph.apply("sigmoid", call.x))


@_reads("nn.gelu")
def _gelu(call: Call) -> Value:
    apply = call.graph.apply
    gate = apply("add", apply("erf", apply("mul", call.x, math.sqrt(0.5))), 1.0)
    return apply("mul", apply("mul", call.x, 0.5), gate)


@_reads("nn.gelu_tanh")
def _gelu_by_tanh(call: Call) -> Value:
    formula = ACTIVATIONS["gelu_tanh"].formula(call.x)
    return evaluate(formula, leaf=lambda leaf: leaf, step=call.graph.apply)


@_reads("rsqrt")
def _inverse_root(call: Call) -> Value:
    return call.graph.apply("div", 1.0, call.graph.apply("sqrt", call.x))


@_reads("power")
def _power(call: Call) -> Value | None:
    apply, x = call.graph.apply, call.x
    exponent = call.tensors[-1]
    if exponent.constant is None or exponent.size != 1 or x.shape != call.shape:
        return None
    match exponent.constant.item():
        case 2:
            return apply("mul", x, x)
        case 3:
            return apply("mul", apply("mul", x, x), x)
        case 0.5:
            return apply("sqrt", x)
        case 0.75:  # As in local response normalization.
            return apply("sqrt", apply("mul", x, apply("sqrt", x)))
    return None


def _reduction(compute: Callable[..., Value]) -> Reader:
    def read(call: Call) -> Value:
        axes = range(len(call.x.shape)) if call.attrs.axis is None else _axes(call, call.attrs.axis)
        return call.graph.reshape(compute(call.graph, x=call.x, axes=axes), call.shape)

    return read


for _name in REDUCTIONS:
    _reads(_name)(_reduction(partial(statistics.reduce, function=_name)))
_reads("min")(_reduction(statistics.minimum))
_reads("variance")(_reduction(statistics.variance))
_reads("std")(_reduction(statistics.deviation))


def _axes(call: Call, axes: Any) -> list[int]:
    return [axis % len(call.x.shape) for axis in _integers(axes)]


@_reads("nn.adaptive_avg_pool2d")
def _adaptive_pool(call: Call) -> Value | None:
    if call.attrs.layout != "NCHW":
        return None
    if call.shape == call.x.shape:
        return call.x
    if call.shape[2:] != (1, 1):
        return None
    return statistics.reduce(call.graph, "mean", call.x, [2, 3])


@_reads("nn.softmax")
def _softmax(call: Call) -> Value:
    return statistics.softmax(call.graph, call.x, call.attrs.axis)


@_reads("nn.log_softmax")
def _log_softmax(call: Call) -> Value:
    return statistics.log_softmax(call.graph, call.x, call.attrs.axis)


@_reads("nn.layer_norm")
def _layer_norm(call: Call) -> Value | None:
    if (axes := _axes(call, call.attrs.axes)) != sorted(axes):
        return None
    result = statistics.standardized(call.graph, call.x, axes, float(call.attrs.epsilon))
    return _scaled_and_shifted(call, result, axes)


@_reads("nn.instance_norm")
def _instance_norm(call: Call) -> Value:
    axes = _axes(call, call.attrs.axes)
    channel = call.attrs.channel_axis % len(call.shape)
    if whole := _image_norm(call, groups=call.shape[channel]):
        return whole
    result = statistics.standardized(call.graph, call.x, axes, float(call.attrs.epsilon))
    return _scaled_and_shifted(call, result, [channel])


@_reads("nn.group_norm")
def _group_norm(call: Call) -> Value:
    graph, shape = call.graph, call.shape
    groups = int(call.attrs.num_groups)
    if whole := _image_norm(call, groups):
        return whole
    channel = call.attrs.channel_axis % len(shape)
    split = (*shape[:channel], groups, shape[channel] // groups, *shape[channel + 1 :])
    others = [axis + 1 if axis > channel else axis for axis in _axes(call, call.attrs.axes)]
    axes = [channel + 1, *others]
    grouped = graph.reshape(call.x, split)
    result = statistics.standardized(graph, grouped, axes, float(call.attrs.epsilon))
    return _scaled_and_shifted(call, graph.reshape(result, shape), [channel])


def _image_norm(call: Call, groups: int) -> Value | None:
    """Returns a group or instance norm as one kernel, if it is over whole channels-first images."""
    attrs, rank = call.attrs, len(call.shape)
    if rank < 3 or attrs.channel_axis % rank != 1 or _axes(call, attrs.axes) != [*range(2, rank)]:
        return None
    batch, channels, *leading, width = call.shape
    if call.x.constant is not None or not is_fixed(*call.shape[1:]) or not 0 <= attrs.epsilon <= 1:
        return None
    norm = GroupNorm(
        batch=batch,
        channels=channels,
        image=(math.prod(leading), width),
        groups=groups,
        epsilon=float(attrs.epsilon),
    )
    if not call.serves(replace(norm, batch=1)):
        return None
    gain = call.tensors[1] if attrs.scale else constant(np.ones(channels))
    shift = call.tensors[2] if attrs.center else constant(np.zeros(channels))
    return call.graph.kernel(norm, call.shape, data=call.x, gain=gain, shift=shift)


@_reads("nn.rms_norm")
def _rms_norm(call: Call) -> Value | None:
    if (axes := _axes(call, call.attrs.axes)) != sorted(axes):
        return None
    result = statistics.rms_normalized(call.graph, call.x, axes, float(call.attrs.epsilon))
    return call.graph.apply("mul", result, _along(call, call.tensors[1], axes))


def _scaled_and_shifted(call: Call, result: Value, axes: Sequence[int]) -> Value:
    _, gain, shift = call.tensors
    if call.attrs.scale:
        result = call.graph.apply("mul", result, _along(call, gain, axes))
    if call.attrs.center:
        result = call.graph.apply("add", result, _along(call, shift, axes))
    return result


def _along(call: Call, value: Value, axes: Sequence[int]) -> Value:
    """Returns a value that has just these axes of the result, in a shape that broadcasts."""
    spanned = range(min(axes, default=len(call.shape)), len(call.shape))
    if list(axes) == list(spanned):
        return value
    return call.graph.reshape(value, tuple(call.shape[a] if a in axes else 1 for a in spanned))


@_reads("nn.batch_norm")
def _batch_norm(call: Call) -> list[Value] | None:
    """Reads it as a scale and a shift, which a convolution before it takes into its weights."""
    if call.attrs.training:
        return None
    graph = call.graph
    x, gain, shift, mean, variance = call.tensors
    spread = graph.apply("sqrt", graph.apply("add", variance, float(call.attrs.epsilon)))
    scale = graph.apply("div", gain if call.attrs.scale else 1.0, spread)
    scaled_mean = graph.apply("mul", mean, scale)
    offset = graph.apply("sub", shift if call.attrs.center else 0.0, scaled_mean)
    later_axes = len(x.shape) - 1 - call.attrs.axis % len(x.shape)
    along = (scale.size, *[1] * later_axes)
    scaled = graph.apply("mul", x, graph.reshape(scale, along))
    return [graph.apply("add", scaled, graph.reshape(offset, along)), mean, variance]


@_reads("nn.conv1d", "nn.conv2d")
def _convolution(call: Call) -> Value | None:
    graph, attrs = call.graph, call.attrs
    data, weights = call.tensors
    layout, filter_layout = str(attrs.data_layout), str(attrs.kernel_layout)
    stride, dilation, padding = map(_integers, (attrs.strides, attrs.dilation, attrs.padding))
    if (layout, filter_layout, attrs.out_layout) == ("NCW", "OIW", "NCW"):
        data, weights = (graph.reshape(x, (*x.shape[:2], 1, x.shape[2])) for x in (data, weights))
        stride = (1, *stride)
        dilation = (1, *dilation)
        padding = (0, padding[0], 0, padding[1])
    elif sorted(layout + filter_layout) == sorted("NCHWOIHW") and attrs.out_layout == layout:
        data = graph.transpose(data, [layout.index(axis) for axis in "NCHW"])
        weights = graph.transpose(weights, [filter_layout.index(axis) for axis in "OIHW"])
    else:
        return None
    batch, channels, height, width = data.shape
    filters, _, rows, columns = weights.shape
    conv = Conv2d(
        batch=batch,
        channels=channels,
        image=(height, width),
        filters=filters,
        kernel=(rows, columns),
        stride=stride,
        dilation=dilation,
        padding=padding,
        groups=int(attrs.groups),
    )
    result = graph.kernel(conv, data=data, weights=weights)
    if layout == "NCW":
        return graph.reshape(result, call.shape)
    return graph.transpose(result, ["NCHW".index(axis) for axis in layout])


@_reads("nn.conv1d_transpose", "nn.conv2d_transpose")
def _transposed_convolution(call: Call) -> Value | None:
    graph, attrs = call.graph, call.attrs
    data, weights = call.tensors
    layouts = str(attrs.data_layout), str(attrs.kernel_layout), str(attrs.out_layout)
    if layouts not in (("NCW", "IOW", "NCW"), ("NCHW", "IOHW", "NCHW")):
        return None
    stride, dilation, padding = map(_integers, (attrs.strides, attrs.dilation, attrs.padding))
    if weights.constant is None or math.prod(stride) > MOST_PHASES or not is_fixed(*data.shape[1:]):
        return None
    axes = [
        TransposedAxis(
            before=data.shape[2 + axis],
            after=call.shape[2 + axis],
            kernel=weights.shape[2 + axis],
            stride=stride[axis],
            dilation=dilation[axis],
            padding=padding[axis],
        )
        for axis in range(len(stride))
    ]
    if len(axes) == 1:
        axes.insert(0, TransposedAxis(before=1, after=1, kernel=1, stride=1))
        data, weights = (graph.reshape(x, (*x.shape[:2], 1, x.shape[2])) for x in (data, weights))
    groups = int(attrs.groups)
    result = transposed_convolution(graph, data, weights, axes, groups=groups, serves=call.serves)
    return graph.reshape(result, call.shape)


def _pooling(call: Call, function: str) -> Value | None:
    attrs = call.attrs
    if attrs.layout != "NCHW":
        return None
    batch, channels, height, width = call.x.shape
    long_sum = function != "max" and is_long(math.prod(_integers(attrs.pool_size)))
    if channels < statistics.LEAST_POOLED_CHANNELS and not long_sum:
        return None
    pool = Pool2d(
        function=function,
        batch=batch,
        channels=channels,
        image=(height, width),
        kernel=_integers(attrs.pool_size),
        stride=_integers(attrs.strides),
        dilation=_integers(attrs.dilation),
        padding=_integers(attrs.padding),
    )
    if pool.output_shape != call.shape:
        # Rounding the output up is the same as more padding, which must not count in a mean.
        if pool.function == "padmean":
            return None
        bottom, right = (_end_padding(pool, axis, call.shape[2 + axis]) for axis in (0, 1))
        pool = replace(pool, padding=(*pool.padding[:2], bottom, right))
    workload = Quantized(operation=pool) if call.x.dtype == UINT8 else pool
    return call.graph.kernel(workload, data=call.x)


def _end_padding(pool: Pool2d, axis: int, windows: int) -> int:
    """Returns the padding after the image that this many windows need along one axis."""
    last_start = (windows - 1) * pool.stride[axis]
    span = (pool.kernel[axis] - 1) * pool.dilation[axis] + 1
    return max(0, last_start + span - pool.image[axis] - pool.padding[axis])


@_reads("nn.max_pool2d")
def _max_pool(call: Call) -> Value | None:
    return _pooling(call, "max")


@_reads("nn.avg_pool2d")
def _mean_pool(call: Call) -> Value | None:
    return _pooling(call, "padmean" if call.attrs.count_include_pad else "mean")


@_reads("matmul")
def _matmul(call: Call) -> Value:
    left, right = call.tensors
    return matmul(call.graph, left, right, call.shape)
