"""Carries out `autosched quantize`."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from autosched.compile.guard.closeness import Runs, norm_error, top1_agreement
from autosched.compile.guard.sample import Sample
from autosched.compile.guard.sample_file import read_samples, sample_shapes
from autosched.compile.quantizer import Method, suited_method, write_quantized
from autosched.devices.host import usable_cores
from autosched.errors import InputError
from autosched.graph.onnx.dimensions import fix_shapes
from autosched.graph.onnx.file import in_a_known_opset, read_model
from autosched.graph.onnx.qdq import as_qdq, has_quantized_weights, is_quantized
from autosched.report.tracking import track_other
from autosched.system.onnx_runtime import open_session
from autosched.system.output import staged_file

_AUTO = "auto"
_FEW_SAMPLES = 16

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quantization:
    """Describes a quantized file. Its figures compare it with the float model, on the samples."""

    output: str
    method: str
    samples: int
    error: float  # It is that of the output which is furthest off.
    top1_agreement: float | None
    mlflow_run_id: str | None


def quantize_model(path: Path, inputs: Path, output: Path | None, method_name: str) -> Quantization:
    started = time.time()
    output = output or Path(f"{path.stem}_int8.onnx")
    if method_name not in (_AUTO, *Method):
        raise InputError(f"unknown method {method_name!r}; choose {_AUTO}, {', '.join(Method)}")
    if output.suffix != ".onnx" or output.resolve() == path.resolve():
        raise InputError(f"the output {output} must end in .onnx, and must not be the model itself")
    model = read_model(path)
    if is_quantized(model):
        raise InputError(f"{path} is quantized already; tune and compile it as it is")
    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    fix_shapes(path, fixed.graph, sample_shapes(inputs, model))
    samples = read_samples(inputs, fixed)
    method = suited_method(model) if method_name == _AUTO else Method(method_name)
    _refuse_unusable(samples, method)
    expected = _outputs(path, in_a_known_opset(path, fixed), samples)
    with staged_file(output) as staged:
        write_quantized(path, model, samples, method, staged)
        quantized = as_qdq(onnx.load(staged, format="protobuf"))
        if not (is_quantized(quantized) and has_quantized_weights(quantized)):
            kinds = "dense layer" if method is Method.DYNAMIC else "convolution or dense layer"
            raise InputError(f"{path} has no {kinds} with constant weights, so nothing was written")
        results = _outputs(path, quantized, samples)
    if method is Method.STATIC and len(samples) < _FEW_SAMPLES:
        _log.warning(
            "only %d samples set the ranges, so other inputs may be clipped; give 100 or more",
            len(samples),
        )
    error = _largest_error(results, expected)
    agreement = top1_agreement(results, expected)
    parameters = {
        "input": path.name,
        "output": str(output),
        "method": method,
        "samples": len(samples),
    }
    metrics = {"model_error": error, "model_top1_agreement": agreement}
    logged = {name: value for name, value in metrics.items() if value is not None}
    table = {name: [value] for name, value in logged.items()}
    run_id = track_other(f"quantize {path.name}", started, parameters, logged, table)
    return Quantization(str(output), method, len(samples), error, agreement, run_id)


def _refuse_unusable(samples: Sequence[Sample], method: Method) -> None:
    for sample in samples:
        if not any(array.size for array in sample.inputs.values()):
            raise InputError(f"{sample.label} is empty; give inputs that the model usually sees")
        for name, array in sample.inputs.items():
            # An attention mask may hold minus infinity, but no fixed range can.
            is_mask = np.isneginf(array) & (method is Method.DYNAMIC)
            if not (np.isfinite(array) | is_mask).all():
                raise InputError(f"{name!r} is not finite in {sample.label}; leave that sample out")


def _outputs(path: Path, model: onnx.ModelProto, samples: Sequence[Sample]) -> Runs:
    try:
        session = open_session(
            model.SerializeToString(), usable_cores(), quiet=True, as_written=True
        )
        return [session.run(None, sample.inputs) for sample in samples]
    except Exception as error:  # ONNX Runtime's errors share no base class.
        cause = " ".join(str(error).split())[-300:]
        raise InputError(f"ONNX Runtime cannot run {path} on the samples: {cause}") from error


def _largest_error(results: Runs, expected: Runs) -> float:
    errors = []
    for number in range(len(expected[0])):
        ours, right = (
            np.concatenate([np.ravel(run[number]) for run in runs]) for runs in (results, expected)
        )
        if ours.shape == right.shape:  # Rounding can change how many things a model detects.
            errors.append(norm_error(ours, right))
    return max(errors, default=1.0)
