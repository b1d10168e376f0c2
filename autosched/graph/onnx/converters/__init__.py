"""Holds our own Relax forms of the ONNX operators that TVM's importer lacks or gets wrong."""

from autosched.graph.onnx.converters import (
    attention,
    detection,
    elementwise,
    grid_sample,
    indexing,
    norms,
    recurrent,
    reductions,
    resize,
    rotary,
    shapes,
    windows,
)
from autosched.graph.onnx.converters.node import CONVERTERS

__all__ = [
    "CONVERTERS",
    "attention",
    "detection",
    "elementwise",
    "grid_sample",
    "indexing",
    "norms",
    "recurrent",
    "reductions",
    "resize",
    "rotary",
    "shapes",
    "windows",
]
