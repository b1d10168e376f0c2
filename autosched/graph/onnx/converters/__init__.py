"""Holds our own Relax forms of the ONNX operators that TVM's importer lacks or gets wrong."""

from autosched.graph.onnx.converters import (
    detection,
    elementwise,
    grid_sample,
    indexing,
    lstm,
    norms,
    reductions,
    resize,
    shapes,
    windows,
)
from autosched.graph.onnx.converters.node import CONVERTERS

__all__ = [
    "CONVERTERS",
    "detection",
    "elementwise",
    "grid_sample",
    "indexing",
    "lstm",
    "norms",
    "reductions",
    "resize",
    "shapes",
    "windows",
]
