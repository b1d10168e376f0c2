"""Converts the window functions, and the Fourier transforms as products with a constant basis."""

import math
from typing import Any

import numpy as np
from onnx import TensorProto, helper
from tvm import tirx
from tvm.relax import op

from autosched.graph.onnx.converters.node import Node, constant, converts, dtype_of, shape_of
from autosched.graph.onnx.converters.shapes import symbols

# Each window is a sum of cosines, of rising frequencies and with these weights.
_COSINE_WEIGHTS = {
    "HannWindow": (0.5, -0.5),
    "HammingWindow": (25 / 46, -21 / 46),
    "BlackmanWindow": (0.42, -0.5, 0.08),
}
_MOST_POINTS = 4096  # The basis grows with the square of a transform's length.


@converts(*_COSINE_WEIGHTS)
def _window(node: Node) -> Any:
    (size,) = symbols(node, op.reshape(op.astype(node.tensor(0), "int64"), [1]))
    code = node.attributes.get("output_datatype", TensorProto.FLOAT)

    def element(at: list[Any], points: Any) -> Any:
        period = points if node.attributes.get("periodic", 1) else points - 1
        angle = at[0].astype("float64") * _double(2 * math.pi) / period.astype("float64")
        first, *others = map(_double, _COSINE_WEIGHTS[node.proto.op_type])
        value = sum((w * tirx.cos(angle * n) for n, w in enumerate(others, start=1)), first)
        return value.astype(helper.tensor_dtype_to_np_dtype(code).name)

    return node.compute("window", [size], element, size)


def _double(number: float) -> Any:
    return tirx.const(number, "float64")


@converts("DFT")
def _fourier_transform(node: Node) -> Any:
    x = node.inputs[0]
    rank = x.ty.ndim
    usual_axis = -2 if node.opset >= 20 else node.attributes.get("axis", 1)
    axis = _integer(node, 2, usual_axis) % rank
    is_inverse = bool(node.attributes.get("inverse"))
    is_onesided = bool(node.attributes.get("onesided"))
    if is_inverse and is_onesided:
        raise ValueError("it is both inverse and onesided")
    order = [*(other for other in range(rank - 1) if other != axis), axis, rank - 1]
    signals = node.emit(op.permute_dims(x, order))
    points = _integer(node, 1, shape_of(x)[axis])
    spectra = _transformed(node, signals, points, inverse=is_inverse, onesided=is_onesided)
    return op.permute_dims(spectra, np.argsort(order).tolist())


@converts("STFT")
def _short_time_transform(node: Node) -> Any:
    signal, window = node.inputs[0], node.inputs[2]
    if signal.ty.ndim == 2:
        signal = node.emit(op.expand_dims(signal, -1))
    batch, length, parts = shape_of(signal)
    hop = _integer(node, 1, None)
    points = _integer(node, 3, length if window is None else shape_of(window)[0])

    def element(at: list[Any], source: Any, taper: Any = None) -> Any:
        sample, frame, point, part = at
        value = source[sample, frame * hop + point, part]
        return value if taper is None else value * taper[point]

    shape = [batch, (length - points) // hop + 1, points, parts]
    frames = node.compute("frames", shape, element, signal, *([] if window is None else [window]))
    is_onesided = bool(node.attributes.get("onesided", 1))
    return _transformed(node, frames, points, inverse=False, onesided=is_onesided)


def _integer(node: Node, number: int, default: Any) -> Any:
    given = node.constant(number)
    return default if given is None else int(given.item())


def _transformed(node: Node, signals: Any, points: Any, *, inverse: bool, onesided: bool) -> Any:
    """Transforms the last axis but one. The last holds the real part, and any imaginary one."""
    *rows, length, parts = shape_of(signals)
    if not (isinstance(length, int) and isinstance(points, int)):
        raise ValueError("the length of its transform is known only at run time")
    if max(length, points) > _MOST_POINTS:
        raise ValueError(f"its transform has more than {_MOST_POINTS} points")
    bins = points // 2 + 1 if onesided else points
    turns = np.outer(np.arange(length), np.arange(bins)) % points / points
    waves = np.exp(2j * np.pi * turns) / points if inverse else np.exp(-2j * np.pi * turns)
    waves[points:] = 0  # A longer signal is cut off.
    by_part = np.stack([waves, 1j * waves][:parts], axis=1)
    basis = np.stack([by_part.real, by_part.imag], axis=-1).reshape(length * parts, 2 * bins)
    flat = op.reshape(signals, [*rows, length * parts])
    spectra = op.matmul(flat, constant(basis.astype(dtype_of(signals))))
    return node.emit(op.reshape(spectra, [*rows, bins, 2]))
