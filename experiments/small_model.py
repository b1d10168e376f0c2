"""Builds a residual network that is small enough to compile in seconds, with ONNX alone."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

_TEXT = """
<ir_version: 9, opset_import: ["" : 18]>
small (float[1, 3, 64, 64] image) => (float[1, 10] scores) {
    stem = Conv <pads = [3, 3, 3, 3], strides = [2, 2]> (image, w0)
    lit = Relu(stem)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (lit)
    wide = Conv <pads = [1, 1, 1, 1]> (pooled, w1)
    inner = Relu(wide)
    narrow = Conv <pads = [1, 1, 1, 1]> (inner, w2)
    added = Add(narrow, pooled)
    mean = GlobalAveragePool(added)
    flat = Flatten(mean)
    scores = Gemm <transB = 1> (flat, w3)
}
"""
_WEIGHTS = [(64, 3, 7, 7), (512, 64, 3, 3), (64, 512, 3, 3), (10, 64)]


def save_small_model(path: Path) -> Path:
    model = parser.parse_model(_TEXT)
    rng = np.random.default_rng(0)
    for number, shape in enumerate(_WEIGHTS):
        weights = rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        tensor = numpy_helper.from_array(weights.astype(np.float32), f"w{number}")
        model.graph.initializer.append(tensor)
    onnx.save(model, path)
    return path
