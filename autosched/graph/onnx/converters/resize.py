"""Converts Resize to a table for each axis: the places that an output reads, and their weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx
from tvm.relax import op

from autosched.graph.onnx.converters.node import (
    Node,
    constant,
    converts,
    dtype_of,
    is_constant,
    is_float,
    like,
    shape_of,
)
from autosched.graph.resizing import RESIZE_FUNCTION
from autosched.workloads.resize import MOST_TAPS

_CROP = "tf_crop_and_resize"
_IMAGE_AXES = (2, 3)
_TIE = 1e-6  # Nearer than this to the middle, rounding errors must not decide.
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda place: np.ceil(place - np.float64(0.5 + _TIE)),
    "round_prefer_ceil": lambda place: np.floor(place + np.float64(0.5 + _TIE)),
}


@dataclass(frozen=True)
class _Axis:
    """Describes one resized axis. Its numbers are float32, so that ties fall as in ONNX Runtime."""

    before: int
    after: int
    scale: np.float32
    region: tuple[np.float32, np.float32]

    def places(self, transformation: str) -> np.ndarray:
        """Returns where each output lies in the input."""
        index = np.arange(self.after, dtype=np.float32)
        last = self.before - 1
        centred = (index + 0.5) / self.scale - 0.5
        start, end = self.region
        match transformation:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                offset = self.before / 2 * (1 - self.after / (self.scale * self.before))
                exact = offset + (index.astype(np.float64) + 0.5) / self.scale - 0.5
                return exact.astype(np.float32)
            case "pytorch_half_pixel":
                return centred if self.after > 1 else index
            case "tf_half_pixel_for_nn":
                return (index + 0.5) / self.scale
            case "asymmetric":
                return index / self.scale
            case "align_corners":
                return index * last / max(1, self.after - 1)
            case "tf_crop_and_resize" if self.after > 1:
                return start * last + index * (end - start) * last / (self.after - 1)
            case "tf_crop_and_resize":
                return index + (start + end) * last / 2
        raise ValueError(f"it uses coordinate_transformation_mode={transformation}")


@converts("Resize")
def _resize(node: Node) -> Any:
    x = node.inputs[0]
    mode = node.text("mode", "nearest")
    transformation = node.text("coordinate_transformation_mode", "half_pixel")
    if node.written_opset < 11:  # ONNX's converter leaves these with the new default.
        transformation = "asymmetric"
    if mode != "nearest" and not is_float(x):
        raise ValueError(f"it interpolates {dtype_of(x)} values")
    if transformation == _CROP and not is_constant(node.inputs[1]) and _suits_tvm(node):
        return node.by_tvm(x, node.inputs[1], None, node.inputs[3])
    axes = _resized_axes(node, transformation)
    if transformation != _CROP and all(axis.after == axis.before for axis in axes.values()):
        return x  # As in ONNX Runtime, even if a scale is not quite one.
    places = {number: axis.places(transformation) for number, axis in axes.items()}
    if mode == "nearest":
        x = looked_up(node, x, {n: _nearest(node, axes[n], places[n]) for n in axes})
    else:
        x = _interpolated(node, x, axes, {n: _taps(node, axes[n], places[n]) for n in axes})
    if transformation == _CROP:
        filler = like(node.attributes.get("extrapolation_value", 0.0), x)
        for number, axis in axes.items():
            outside = (places[number] < 0) | (places[number] > axis.before - 1)
            along = outside.reshape(-1, *[1] * (x.ty.ndim - 1 - number))
            x = node.emit(op.where(constant(along), filler, x))
    return x


def _suits_tvm(node: Node) -> bool:
    """Tells whether TVM, which can take a region at run time, is right for the rest of it."""
    sizes = node.constant(3)
    if sizes is None or node.attributes.get("antialias") or node.attributes.get("axes"):
        return False
    stretches = node.text("keep_aspect_ratio_policy", "stretch") == "stretch"
    return stretches and sizes.tolist()[:2] == shape_of(node.inputs[0])[:2]


def _resized_axes(node: Node, transformation: str) -> dict[int, _Axis]:
    shape = shape_of(node.inputs[0])
    numbers = [axis % len(shape) for axis in node.attributes.get("axes", range(len(shape)))]
    region = node.constant(1) if transformation == _CROP else None
    if region is None or not region.size:
        region = np.repeat([0, 1], len(numbers))
    starts, ends = region.astype(np.float32).reshape(2, -1)
    scales, sizes = node.constant(2), node.constant(3)
    if sizes is not None and sizes.size:
        scales, sizes = _fitted(node, [shape[number] for number in numbers], sizes)
    assert scales is not None
    axes = {}
    for place, (number, scale) in enumerate(zip(numbers, scales, strict=True)):
        if scale != 1 or (starts[place], ends[place]) != (0, 1):
            before = shape[number]
            if not isinstance(before, int):
                raise ValueError(f"the size of axis {number} is known only at run time")
            after = sizes[place] if sizes is not None and sizes.size else scale * before
            axes[number] = _Axis(before, int(after), scale, (starts[place], ends[place]))
    return axes


def _fitted(node: Node, before: list[int], sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the scales and the sizes that the wanted sizes come to."""
    extents = np.array(before, np.float32)
    scales = sizes.astype(np.float32) / extents
    policy = node.text("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return scales, sizes
    scale = scales.min() if policy == "not_larger" else scales.max()
    return np.full_like(scales, scale), np.floor(scale * extents + 0.5)


def _nearest(node: Node, axis: _Axis, places: np.ndarray) -> np.ndarray:
    rounding = node.text("nearest_mode", "round_prefer_floor")
    if node.written_opset < 11:
        rounding = "ceil" if axis.scale < 1 else "floor"
    return np.clip(_ROUNDINGS[rounding](places), 0, axis.before - 1)


def _taps(node: Node, axis: _Axis, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the inputs that each output reads, and their weights, with a row for each tap."""
    cubic = node.text("mode", "") == "cubic"
    stretch = max(1.0, 1 / float(axis.scale)) if node.attributes.get("antialias") else 1.0
    reach = int(np.ceil((2 if cubic else 1) * stretch))
    indices = np.floor(places) + np.arange(1 - reach, 1 + reach)[:, None]
    distance = np.abs(indices - places) / stretch
    if cubic:
        coefficient = node.attributes.get("cubic_coeff_a", -0.75)
        near = ((coefficient + 2) * distance - (coefficient + 3)) * distance**2 + 1
        far = coefficient * (((distance - 5) * distance + 8) * distance - 4)
        weights = np.select([distance <= 1, distance < 2], [near, far])
    else:
        weights = np.maximum(0, 1 - distance)
    clamped = np.clip(indices, 0, axis.before - 1)
    if node.attributes.get("exclude_outside"):
        weights = np.where(indices == clamped, weights, 0)
    totals = weights.sum(axis=0)
    return clamped, weights / np.where(totals, totals, 1)


def looked_up(node: Node, x: Any, tables: Mapping[int, np.ndarray]) -> Any:
    """Returns a tensor that reads each of these axes at the places in its table."""
    if not tables:
        return x
    one_tap = {number: table[None] for number, table in tables.items()}
    if _resizes_images(x, one_tap):
        return _resized_images(node, x, one_tap, weights={})
    shape = [len(tables[n]) if n in tables else size for n, size in enumerate(shape_of(x))]

    def element(at: list[Any], source: Any, *places: Any) -> Any:
        for number, table in zip(tables, places, strict=True):
            at[number] = table[at[number]]
        return source(*at)

    constants = [constant(table.astype(np.int64)) for table in tables.values()]
    return node.compute(node.proto.op_type.lower(), shape, element, x, *constants)


def _interpolated(
    node: Node, x: Any, axes: Mapping[int, _Axis], taps: Mapping[int, tuple[np.ndarray, np.ndarray]]
) -> Any:
    places = {number: indices for number, (indices, _) in taps.items()}
    if _resizes_images(x, places):
        return _resized_images(node, x, places, {n: weights for n, (_, weights) in taps.items()})
    # The last axis is the slow one to read across, so it goes while the tensor is smallest.
    for number in sorted(axes, key=lambda n: (axes[n].scale > 1, -n * (axes[n].scale - 1))):
        x = _along_one_axis(node, x, number, *taps[number])
    return x


def _resizes_images(x: Any, places: Mapping[int, np.ndarray]) -> bool:
    """Tells whether the `Resize` workload can stand for these tables, which have a row a tap."""
    is_image = x.ty.ndim == 4 and all(isinstance(size, int) for size in shape_of(x)[1:])
    fits = all(n in _IMAGE_AXES and len(table) <= MOST_TAPS for n, table in places.items())
    return is_image and dtype_of(x) == "float32" and bool(places) and fits


def _resized_images(
    node: Node, x: Any, places: Mapping[int, np.ndarray], weights: Mapping[int, np.ndarray]
) -> Any:
    """Returns a call of the function that `graph.resizing` reads."""
    shape = shape_of(x)
    tables = [places.get(number, np.arange(shape[number])[None]) for number in _IMAGE_AXES]
    weighted = sorted(weights)

    def element(at: list[Any], source: Any, rows: Any, columns: Any, *shares: Any) -> Any:
        def summed(number: int, table: Any, read: Callable[[Any], Any]) -> Any:
            taps = range(int(table.shape[0]))
            terms = [read(table[tap, at[number]]) for tap in taps]
            if number in weighted:
                share = shares[weighted.index(number)]
                terms = [terms[tap] * share[tap, at[number]] for tap in taps]
            return sum(terms[1:], terms[0])

        def stretched(row: Any) -> Any:
            return summed(3, columns, lambda column: source(*at[:2], row, column))

        return summed(2, rows, stretched)

    resized_shape = [*shape[:2], *(table.shape[1] for table in tables)]
    constants = [constant(table.astype(np.int64)) for table in tables]
    constants += [constant(weights[number].astype(np.float32)) for number in weighted]
    return node.compute(RESIZE_FUNCTION, resized_shape, element, x, *constants)


def _along_one_axis(node: Node, x: Any, axis: int, indices: np.ndarray, weights: np.ndarray) -> Any:
    taps, length = indices.shape
    shape = shape_of(x)
    shape[axis] = length

    def element(at: list[Any], source: Any, places: Any, shares: Any) -> Any:
        def term(tap: Any) -> Any:
            place = places[tap, at[axis]]
            return source(*at[:axis], place, *at[axis + 1 :]) * shares[tap, at[axis]]

        if taps <= MOST_TAPS:
            return sum(map(term, range(1, taps)), term(0))
        tap = te.reduce_axis((0, tirx.IntImm("int64", taps)))
        return te.sum(term(tap.var), tap)

    tables = constant(indices.astype(np.int64)), constant(weights.astype(dtype_of(x)))
    return node.compute("resize", shape, element, x, *tables)
