"""Reads the function that the ONNX importer writes for a resize of images.

Relax's own operator cannot hold tables, so the importer calls a function with a name of its own.
Its arguments are the images, the places of the rows and of the columns, and then any weights.
All are float32, which is what readers take.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from autosched.graph.builder import GraphBuilder, constant
from autosched.graph.nodes import Value
from autosched.workloads.base import Workload
from autosched.workloads.resize import AXES, Resize
from autosched.workloads.tensor import INT32

RESIZE_FUNCTION = "autosched_resize"


def resized(
    graph: GraphBuilder, arguments: Sequence[Value], serves: Callable[[Workload], bool]
) -> Value | None:
    images, rows, columns, *weights = arguments
    if rows.constant is None or columns.constant is None:
        return None
    batch, channels, height, width = images.shape
    resize = Resize(
        batch=batch,
        channels=channels,
        image=(height, width),
        out_image=(rows.shape[1], columns.shape[1]),
        taps=(rows.shape[0], columns.shape[0]),
    )
    if not serves(replace(resize, batch=1)):
        return None
    weighted = (f"{axis}_weights" for axis, taps in zip(AXES, resize.taps, strict=True) if taps > 1)
    return graph.kernel(
        resize,
        resize.output_shape,
        data=images,
        row_places=constant(rows.constant, INT32),
        column_places=constant(columns.constant, INT32),
        **dict(zip(weighted, weights, strict=True)),
    )
