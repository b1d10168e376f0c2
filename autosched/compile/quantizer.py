"""Has ONNX Runtime quantize a float model, into the form that our kernels run fastest.

Its activations are unsigned. Its weights are signed and symmetric, with a scale for each filter.
"""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path

import onnx

from autosched.compile.guard.sample import Arrays, Sample
from autosched.errors import InputError
from autosched.graph.onnx import walk
from autosched.graph.onnx.file import in_a_known_opset, simplified, upgraded
from autosched.system.onnx_runtime import LOG_ONLY_FATAL, onnxruntime_module
from autosched.system.storage import blaming_full_disks

_PER_CHANNEL_OPSET = 13
_DENSE = ["MatMul", "Gemm"]
# These run in float whatever the file says, so rounding their results would only lose accuracy.
_LEFT_IN_FLOAT = {"Softmax", "LayerNormalization", "InstanceNormalization"}


class Method(StrEnum):
    STATIC = "static"  # Samples fix the range of each activation.
    DYNAMIC = "dynamic"  # Each run finds the range of each dense layer's input.


def suited_method(model: onnx.ModelProto) -> Method:
    """Returns the dynamic method for a model with attention, whose ranges vary too much to fix."""
    varying = walk.input_sources(model.graph)
    products = (node for node in walk.all_nodes(model.graph) if node.op_type == "MatMul")
    has_attention = any(varying.keys() >= set(node.input) for node in products)
    return Method.DYNAMIC if has_attention else Method.STATIC


def write_quantized(
    path: Path, model: onnx.ModelProto, samples: Sequence[Sample], method: Method, output: Path
) -> None:
    onnxruntime_module().set_default_logger_severity(LOG_ONLY_FATAL)
    from onnxruntime import quantization

    # Simplifying folds each batch normalization and each Pad into its convolution.
    prepared = simplified(path, upgraded(path, in_a_known_opset(path, model), _PER_CHANNEL_OPSET))
    has_convolutions = any(node.op_type == "Conv" for node in prepared.graph.node)
    settings = {"per_channel": True, "weight_type": quantization.QuantType.QInt8}
    options: dict[str, object] = {"MatMulConstBOnly": True}
    left_in_float = _named_products_of_activations(prepared.graph)
    with tempfile.TemporaryDirectory() as folder, blaming_full_disks(), _blaming(path):
        source = Path(folder, "model.onnx")
        onnx.save(prepared, source)
        if method is Method.DYNAMIC:
            quantization.quantize_dynamic(source, output, _DENSE, extra_options=options, **settings)
            return
        if not has_convolutions:
            options["OpTypesToExcludeOutputQuantization"] = _DENSE
        quantization.quantize_static(
            source,
            output,
            _SampleReader(samples),
            activation_type=quantization.QuantType.QUInt8,
            op_types_to_quantize=_static_operators() if has_convolutions else _DENSE,
            nodes_to_exclude=left_in_float,
            extra_options=options,
            **settings,
        )


def _named_products_of_activations(graph: onnx.GraphProto) -> list[str]:
    """Names and returns them. They run in float32, and rounding would keep attention apart."""
    weights = {tensor.name for tensor in graph.initializer}
    products = [n for n in graph.node if n.op_type == "MatMul" and weights.isdisjoint(n.input)]
    for node in products:
        node.name = node.name or node.output[0]
    return [node.name for node in products]


def _static_operators() -> list[str]:
    from onnxruntime.quantization.registry import QDQRegistry, QLinearOpsRegistry

    return sorted({*QDQRegistry, *QLinearOpsRegistry} - _LEFT_IN_FLOAT)


class _SampleReader:
    def __init__(self, samples: Sequence[Sample]) -> None:
        self._inputs = (sample.inputs for sample in samples)

    def get_next(self) -> Arrays | None:
        return next(self._inputs, None)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Turns the quantizer's failures into one error, and hides its advice about its own flags."""
    root = logging.getLogger()
    level, silent = root.level, logging.NullHandler()
    root.setLevel(logging.ERROR)
    root.addHandler(silent)  # With no handler there, its first message would install one.
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except OSError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class.
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(f"{path}: ONNX Runtime cannot quantize it: {cause}") from error
    finally:
        root.removeHandler(silent)
        root.setLevel(level)
