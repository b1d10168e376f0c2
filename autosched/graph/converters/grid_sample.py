"""GridSample, whose reflection TVM takes minutes to compile, since it repeats it for each tap."""

from typing import Any

from tvm import tirx

from autosched.graph.converters.node import Node, converts, shape_of


@converts("GridSample")
def _grid_sample(node: Node) -> Any:
    # Cubic interpolation reflects each tap, and not the point that is sampled.
    if node.text("padding_mode", "zeros") != "reflection" or "cubic" in node.text("mode", ""):
        return node.by_tvm()

    def reflected(at: list[Any], grid: Any) -> Any:
        place = grid[tuple(at)]
        shifted = place - 1
        folded = tirx.abs(shifted - 4 * tirx.floor(shifted / 4) - 2) - 1
        return tirx.Select(tirx.abs(place) <= 1, place, folded)

    data, grid = node.inputs[:2]
    inside = node.compute("reflect", shape_of(grid), reflected, grid)
    return node.by_tvm(data, inside, padding_mode=b"border")
