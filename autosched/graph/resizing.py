"""Reads the function that the ONNX importer writes for a resize of images.

Relax's own operator cannot hold tables, so the importer calls a function with a name of its own.
Its arguments are the images, the places of the rows and of the columns, and then any weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tvm

from autosched.graph.builder import GraphBuilder, constant
from autosched.graph.nodes import Value
from autosched.workloads.base import Workload
from autosched.workloads.resize import AXES, Resize
from autosched.workloads.tensor import INT32

RESIZE_FUNCTION = "autosched_resize"


def is_resize(call: Any) -> bool:
    if getattr(call.op, "name", "") != "relax.call_tir":
        return False
    return call.args[0].name_hint.startswith(RESIZE_FUNCTION)


def resized(
    graph: GraphBuilder, images: Value, tables: Sequence[Any], serves: Callable[[Workload], bool]
) -> Value | None:
    if not all(isinstance(table, tvm.ir.GenericConst) for table in tables):
        return None
    rows, columns, *weights = (table.value.numpy() for table in tables)
    batch, channels, height, width = images.shape
    resize = Resize(
        batch=batch,
        channels=channels,
        image=(height, width),
        out_image=(rows.shape[1], columns.shape[1]),
        taps=(len(rows), len(columns)),
    )
    if not serves(replace(resize, batch=1)):
        return None
    weighted = (f"{axis}_weights" for axis, taps in zip(AXES, resize.taps, strict=True) if taps > 1)
    return graph.kernel(
        resize,
        resize.output_shape,
        data=images,
        row_places=constant(rows, INT32),
        column_places=constant(columns, INT32),
        **dict(zip(weighted, map(constant, weights), strict=True)),
    )
