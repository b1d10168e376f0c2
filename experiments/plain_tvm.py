"""Runs a compiled library in plain TVM, with autosched barred, and compares with ONNX Runtime.

Usage: python plain_tvm.py MODEL.onnx MODEL.so. Prints the relative error, and how far the
output moves between two inputs.
"""

import json
import os
import sys
from typing import Any

import numpy as np

_DYNAMIC_SIZES = {"batch_size": 1, "sequence_length": 128}
_VOCABULARY = 30000


def random_input(entry: Any, rng: np.random.Generator) -> np.ndarray:
    """Returns values for one of a session's inputs: floats, tokens or a mask."""
    shape = [_DYNAMIC_SIZES.get(size, size) for size in entry.shape]
    if entry.type == "tensor(float)":
        return rng.standard_normal(shape, dtype=np.float32)
    return rng.integers(_VOCABULARY if entry.name == "input_ids" else 2, size=shape)


def main(model: str, library: str) -> None:
    sys.modules["autosched"] = None  # type: ignore[assignment]
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    import tvm
    from tvm import relax

    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(model)
    compiled = relax.VirtualMachine(tvm.runtime.load_module(library), tvm.cpu())["main"]
    rng = np.random.default_rng(1)
    errors = []
    firsts = []
    for _ in range(2):
        inputs = {entry.name: random_input(entry, rng) for entry in session.get_inputs()}
        expected = session.run(None, inputs)
        results = compiled(*map(tvm.runtime.tensor, inputs.values()))
        if len(expected) == 1:
            results = [results]
        for result, reference in zip(results, expected, strict=True):
            errors.append(np.abs(result.numpy() - reference).max() / np.abs(reference).max())
        firsts.append(expected[0])
    moved = np.abs(firsts[0] - firsts[1]).max() / np.abs(firsts[0]).max()
    print(json.dumps({"error": float(np.max(errors)), "moved": float(moved)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
