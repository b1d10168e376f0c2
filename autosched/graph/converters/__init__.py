"""Our own Relax forms of the ONNX operators that TVM's importer lacks or gets wrong."""

from autosched.graph.converters import (
    detection,
    elementwise,
    indexing,
    lstm,
    norms,
    reductions,
    resize,
    shapes,
    windows,
)
from autosched.graph.converters.node import CONVERTERS

__all__ = [
    "CONVERTERS",
    "detection",
    "elementwise",
    "indexing",
    "lstm",
    "norms",
    "reductions",
    "resize",
    "shapes",
    "windows",
]
