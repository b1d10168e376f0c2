"""Reads the Relax operators that convert to bytes and back."""

import numpy as np

from autosched.graph import byte_range
from autosched.graph.builder import constant
from autosched.graph.conversions import Conversion, Dequantize, Quantize
from autosched.graph.nodes import Axis, Map, Read, Value
from autosched.graph.operators import READERS, Call, Reader
from autosched.workloads.byte_range import ByteRange
from autosched.workloads.tensor import FLOAT32, UINT8, DType


def _quantize(call: Call) -> Value | None:
    return _converted(call, Quantize, UINT8)


def _dequantize(call: Call) -> Value | None:
    codes, scale, zero = (value.constant for value in _broadcastable(call))
    if codes is None or scale is None or zero is None:
        return _converted(call, Dequantize, FLOAT32)
    weights = constant((codes.astype(np.float32) - zero) * scale)
    weights.scales = np.broadcast_to(scale, weights.shape)
    return weights


def _converted(call: Call, kind: type[Conversion], dtype: DType) -> Value | None:
    x, scale, zero = call.tensors
    if x.dtype == dtype or (scale.dtype, zero.dtype) != (FLOAT32, UINT8):
        return None
    output = Value(call.shape, dtype)
    quantization = call.graph.quantizations.get((scale, zero)) or _constant_pair(scale, zero)
    if quantization:
        call.graph.nodes.append(kind.of(x, quantization, output))
    else:
        reads = (Read.broadcast(value, call.shape) for value in _broadcastable(call))
        call.graph.nodes.append(Map(output, kind.formula_of(*reads)))
    return output


def _constant_pair(scale: Value, zero: Value) -> Value | None:
    """Returns them as one tensor, if they are single constants and keep the bytes' order."""
    if scale.constant is None or zero.constant is None or max(scale.size, zero.size) > 1:
        return None
    pair = constant(np.array([scale.constant.item(), zero.constant.item()]))
    return pair if np.finfo(np.float32).tiny <= scale.constant.item() < np.inf else None


def _broadcastable(call: Call) -> list[Value]:
    """Returns the tensor, and its scale and zero point in a shape that lies along their axis."""
    later_axes = len(call.shape) - 1 - call.attrs.axis % max(1, len(call.shape))
    x, *others = call.tensors
    shapes = [(value.size, *[1] * later_axes) if value.size > 1 else () for value in others]
    return [x, *map(call.graph.reshape, others, shapes)]


def _byte_range(call: Call) -> list[Value]:
    graph = call.graph
    pair = graph.kernel(ByteRange(call.x.size), data=call.x)
    scale, zero = Value((), FLOAT32), Value((), UINT8)
    for place, value in enumerate((scale, zero)):
        graph.nodes.append(Map(value, Read(pair, (Axis(start=place),))))
    graph.quantizations[scale, zero] = pair
    return [scale, zero]


BYTE_READERS: dict[str, Reader] = {
    "relax.quantize": _quantize,
    "relax.dequantize": _dequantize,
    f"relax.{byte_range.NAME}": _byte_range,
}
# These only move or pick values, so their usual readers serve bytes too.
_MOVES = """
    reshape flatten squeeze expand_dims broadcast_to permute_dims strided_slice split concat
    nn.max_pool2d
"""
BYTE_READERS |= {f"relax.{name}": READERS[f"relax.{name}"] for name in _MOVES.split()}
