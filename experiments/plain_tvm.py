"""Runs a compiled library in plain TVM, with autosched barred, and compares with ONNX Runtime.

Usage: python plain_tvm.py MODEL.onnx MODEL.so. Prints the relative error, and how far the
output moves between two inputs.
"""

import json
import os
import sys

import numpy as np


def main(model: str, library: str) -> None:
    sys.modules["autosched"] = None  # type: ignore[assignment]
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    import tvm
    from tvm import relax

    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(model)
    compiled = relax.VirtualMachine(tvm.runtime.load_module(library), tvm.cpu())["main"]
    rng, errors, firsts = np.random.default_rng(1), [], []
    for _ in range(2):
        inputs: dict[str, np.ndarray] = {}
        for entry in session.get_inputs():
            shape = [{"batch_size": 1, "sequence_length": 128}.get(n, n) for n in entry.shape]
            if entry.type == "tensor(float)":
                inputs[entry.name] = rng.standard_normal(shape, dtype=np.float32)
            else:
                inputs[entry.name] = rng.integers(
                    30000 if entry.name == "input_ids" else 2, size=shape
                )
        expected = session.run(None, inputs)
        results = compiled(*map(tvm.runtime.tensor, inputs.values()))
        for result, right in zip(
            results if len(expected) > 1 else [results], expected, strict=True
        ):
            errors.append(np.abs(result.numpy() - right).max() / np.abs(right).max())
        firsts.append(expected[0])
    moved = np.abs(firsts[0] - firsts[1]).max() / np.abs(firsts[0]).max()
    print(json.dumps({"error": float(np.max(errors)), "moved": float(moved)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
