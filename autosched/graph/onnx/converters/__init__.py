"""Holds our own Relax forms of the ONNX operators that TVM's importer lacks or gets wrong."""

from autosched.graph.onnx.converters import (
    arithmetic,
    attention,
    detection,
    elementwise,
    grid_sample,
    image_norms,
    indexing,
    norms,
    patches,
    rearranging,
    recurrent,
    reductions,
    resize,
    rotary,
    shapes,
    signals,
    windows,
)
from autosched.graph.onnx.converters.node import CONVERTERS

__all__ = [
    "CONVERTERS",
    "arithmetic",
    "attention",
    "detection",
    "elementwise",
    "grid_sample",
    "image_norms",
    "indexing",
    "norms",
    "patches",
    "rearranging",
    "recurrent",
    "reductions",
    "resize",
    "rotary",
    "shapes",
    "signals",
    "windows",
]
