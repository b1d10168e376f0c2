"""Converts GridSample. TVM repeats its reflection for each tap, which takes minutes to compile."""

from typing import Any

from tvm import te, tirx

from autosched.graph.onnx.converters.node import Node, converts, dtype_of, shape_of

_CUBIC_TAPS = 4
_CUBIC_COEFFICIENT = -0.75


@converts("GridSample")
def _grid_sample(node: Node) -> Any:
    if node.text("padding_mode", "zeros") != "reflection":
        return node.by_tvm()

    def reflected(at: list[Any], grid: Any) -> Any:
        place = grid[tuple(at)]
        shifted = place - 1
        folded = tirx.abs(shifted - 4 * tirx.floor(shifted / 4) - 2) - 1
        return tirx.Select(tirx.abs(place) <= 1, place, folded)

    data, grid = node.inputs[:2]
    inside = node.compute("reflect", shape_of(grid), reflected, grid)
    if "cubic" in node.text("mode", "") and data.ty.ndim == 4:
        return _bicubic(node, data, inside)
    return node.by_tvm(data, inside, padding_mode=b"border")


def _bicubic(node: Node, data: Any, grid: Any) -> Any:
    """Samples at points inside the image, whose taps may still lie over its edge."""
    batch, channels, height, width = shape_of(data)
    columns = _taps(node, grid, coordinate=0, size=width, dtype=dtype_of(data))
    rows = _taps(node, grid, coordinate=1, size=height, dtype=dtype_of(data))

    def element(at: list[Any], image: Any, xs: Any, x_weights: Any, ys: Any, y_weights: Any) -> Any:
        sample, channel, *point = at
        taps = [te.reduce_axis((0, tirx.IntImm("int64", _CUBIC_TAPS))) for _ in range(2)]
        row, column = [(sample, *point, tap.var) for tap in taps]
        pixel = image[sample, channel, ys[row], xs[column]]
        return te.sum(pixel * y_weights[row] * x_weights[column], taps)

    shape = [batch, channels, *shape_of(grid)[1:3]]
    return node.compute("grid_sample", shape, element, data, *columns, *rows)


def _taps(node: Node, grid: Any, coordinate: int, size: Any, dtype: str) -> tuple[Any, Any]:
    """Returns the pixels that each point reads along one axis, and their weights."""
    corners = int(bool(node.attributes.get("align_corners")))
    span = tirx.Cast("int64", size) - corners
    period = tirx.max(2 * span, tirx.IntImm("int64", 1))

    def place(at: list[Any], points: Any) -> Any:
        share = (points(*at[:-1], coordinate) + 1) / 2
        return share * span.astype(points.dtype) - (0 if corners else 0.5)

    def pixel(at: list[Any], points: Any) -> Any:
        before = tirx.floor(place(at, points))
        before = tirx.Select(tirx.isnan(before), tirx.const(0, points.dtype), before)
        wrapped = tirx.floormod(before.astype("int64") + at[-1] - 1, period)
        return tirx.min(wrapped, period - wrapped - (1 - corners))

    def weight(at: list[Any], points: Any) -> Any:
        exact = place(at, points)
        distance = tirx.abs(exact - tirx.floor(exact) - (at[-1] - 1).astype(points.dtype))
        linear = (_CUBIC_COEFFICIENT + 2) * distance - (_CUBIC_COEFFICIENT + 3)
        near = linear * distance * distance + 1
        far = _CUBIC_COEFFICIENT * (((distance - 5) * distance + 8) * distance - 4)
        return tirx.Select(distance <= 1, near, far).astype(dtype)

    shape = [*shape_of(grid)[:3], _CUBIC_TAPS]
    return node.compute("taps", shape, pixel, grid), node.compute("weights", shape, weight, grid)
