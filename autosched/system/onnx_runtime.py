"""Opens ONNX Runtime's sessions, with its telemetry off."""

import os
from pathlib import Path
from typing import Any

from autosched.system.spinning import SPIN_S

_PROVIDERS = ["CPUExecutionProvider"]
_LOG_ERRORS = 3
LOG_ONLY_FATAL = 4


def library_name() -> str:
    return f"ONNX Runtime {onnxruntime_module().__version__}"


def open_session(
    model: bytes | str,
    threads: int,
    *,
    quiet: bool = False,
    as_written: bool = False,
    exact_int8: bool = False,
) -> Any:
    """Returns a session, with every graph optimization on unless it runs the model `as_written`.

    A quiet one prints no failures. With `exact_int8`, its products of bytes never saturate.
    """
    onnxruntime = onnxruntime_module()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if exact_int8:
        options.add_session_config_entry("session.x64quantprecision", "1")
    options.log_severity_level = LOG_ONLY_FATAL if quiet else _LOG_ERRORS
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(int(SPIN_S * 1e6)))
    return onnxruntime.InferenceSession(model, options, _PROVIDERS)


def write_simplified(model: bytes, path: Path) -> None:
    """Saves the model after the optimizations that stay within standard ONNX operators."""
    onnxruntime = onnxruntime_module()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = os.fsencode(path)
    options.intra_op_num_threads = 1
    options.log_severity_level = LOG_ONLY_FATAL
    options.add_session_config_entry("session.disable_prepacking", "1")
    # This one wraps a product in reshapes, which would hide its epilogue.
    skipped = ["MatMulAddFusion"]
    # These round a quantized model in other places than its file does.
    skipped += ["DoubleQDQPairsRemover", "QDQPropagationTransformer", "WeightBiasQuantization"]
    onnxruntime.InferenceSession(model, options, _PROVIDERS, disabled_optimizers=skipped)


def onnxruntime_module() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime
