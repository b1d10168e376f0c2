"""Describes an operation on bytes, as a quantized ONNX model means it.

A byte q stands for (q - zero point) * scale. Each operand that is named `..._quantization` holds
that scale and that zero point. Activations are unsigned, and weights are signed.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autosched.errors import InputError
from autosched.workloads.base import OnnxNode
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.elements import MOST_BYTE
from autosched.workloads.fields import Fields, join
from autosched.workloads.low_precision import LowPrecision
from autosched.workloads.matmul import Dense
from autosched.workloads.pool2d import Pool2d
from autosched.workloads.qdq_graph import qdq_nodes, runs_on_bytes
from autosched.workloads.tensor import FLOAT32, INT8, UINT8, Tensor

QUANTIZATION = Tensor.flat(2, FLOAT32)
# Past this many products, a sum of the largest bytes no longer fits 32 bits.
MOST_TERMS = 2**31 // MOST_BYTE**2

_OPTIONS = ("asymmetric", "requantized")
# These are the scales and zero points that a kernel is checked with. Some results saturate.
_SAMPLES = {
    "data_quantization": (0.0157, 117),
    "sum_quantization": (0.0191, 131),
    "residual_quantization": (0.0083, 90),
    "output_quantization": (0.0223, 101),
}
_BYTE_DEVIATION = 74  # The standard deviation of a random byte.


def quantization_of(tensor: str) -> str:
    """Returns the name of the operand that holds a tensor's scale and zero point."""
    return f"{tensor}_quantization"


@dataclass(frozen=True, kw_only=True)
class Quantized(LowPrecision):
    """Its sums are exact. The bias is float32, and the weights have a scale for each filter."""

    dtype = INT8
    stored = UINT8
    operations = (Conv2d, Dense, Pool2d)

    asymmetric: bool = False  # Whether the weights have a zero point for each filter too.
    requantized: bool = False  # Whether the biased sum is rounded to a byte before the rest.

    @classmethod
    def _read_own(cls, fields: Fields) -> dict[str, Any]:
        words = fields.words("q")
        if words != [option for option in _OPTIONS if option in words]:
            raise InputError(f"field 'q' should list, in this order, any of: {', '.join(_OPTIONS)}")
        return dict.fromkeys(words, True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if "data" in self.float_tensors:
            raise InputError("an INT8 kernel reads bytes; start field 't' with uint8")
        if self.is_max_pool and self.float_tensors:
            raise InputError("the maximum of bytes is a byte; remove field 't'")
        if isinstance(self.operation, Pool2d):
            if self._options:
                raise InputError("pooling has neither weights nor an epilogue; remove field 'q'")
        elif self.terms > MOST_TERMS:
            raise InputError(
                f"an INT8 kernel sums at most {MOST_TERMS} products, and this one has "
                f"{self.terms:.0f}; split it, or use float32"
            )

    @property
    def is_max_pool(self) -> bool:
        return isinstance(self.operation, Pool2d) and self.operation.function == "max"

    @property
    def constants(self) -> dict[str, Tensor]:
        """Returns the weights, what has a value for each filter, and each quantization."""
        if self.is_max_pool:
            return {}
        tensors = dict(self.operation.constants)
        if "weights" in tensors:
            tensors["weights"] = replace(tensors["weights"], dtype=INT8)
            tensors["weight_scales"] = Tensor.flat(self.output_channels, FLOAT32)
        if self.asymmetric:
            tensors["weight_zeros"] = Tensor.flat(self.output_channels, INT8)
        on_bytes = [name for name in (*self.inputs, "output") if name not in self.float_tensors]
        if self.requantized:
            on_bytes.append("sum")
        return tensors | {quantization_of(name): QUANTIZATION for name in on_bytes}

    def check_constants(self, constants: Mapping[str, np.ndarray]) -> None:
        for name in sorted(constants.keys() & _SAMPLES):
            scale, zero = constants[name].tolist()
            if not 0 < scale < math.inf or zero not in range(MOST_BYTE + 1):
                raise InputError(
                    f"{name} should hold a positive scale and then a whole zero point "
                    f"from 0 to {MOST_BYTE}, but holds {scale:g} and {zero:g}"
                )

    @property
    def _options(self) -> list[str]:
        return [option for option in _OPTIONS if getattr(self, option)]

    @property
    def _own_fields(self) -> str:
        return f"|q+{join(self._options)}" if self._options else ""

    @property
    def details(self) -> list[str]:
        return [*super().details, *self._options]

    def sample(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        tensors = super().sample(rng)
        for name in tensors.keys() & _SAMPLES:
            tensors[name] = np.array(_SAMPLES[name], np.float32)
        if "weight_scales" in tensors:
            data_scale, _ = _SAMPLES["data_quantization"]
            usual_sum = _BYTE_DEVIATION**2 * math.sqrt(self.terms) * data_scale
            tensors["weight_scales"] = (1 + tensors["weight_scales"] / 2) / usual_sum
        return tensors

    def inner_step(self, tensors: Mapping[str, np.ndarray]) -> float:
        return float(tensors["sum_quantization"][0]) if self.requantized else 0.0

    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        if self.is_max_pool:
            return self.operation.reference({"data": tensors["data"].astype(np.float32)})
        scale, zero = tensors["data_quantization"].tolist()
        # Float64 holds these sums of whole numbers exactly.
        operands = {"data": tensors["data"] - zero}
        if isinstance(self.operation, Pool2d):
            result = self.operation.reference(operands) * scale
        else:
            operands["weights"] = self._centred_weights(tensors)
            result = self._finished(self.operation.base_op.reference(operands) * scale, tensors)
        if "output" in self.float_tensors:
            return result
        return _quantized(result, tensors["output_quantization"])

    def _centred_weights(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        weights = tensors["weights"].astype(np.float64)
        if not self.asymmetric:
            return weights
        along = (-1, 1, 1, 1) if isinstance(self.operation, Conv2d) else (-1,)
        return weights - tensors["weight_zeros"].reshape(along)

    def _finished(self, sums: np.ndarray, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        along = (-1, 1, 1) if isinstance(self.operation, Conv2d) else (-1,)
        scaled = sums * tensors["weight_scales"].reshape(along)
        result = self.epilogue.only_bias.reference(scaled, tensors, along)
        if self.requantized:
            quantization = tensors["sum_quantization"]
            result = _dequantized(_quantized(result, quantization), quantization)
        operands = dict(tensors)
        if "residual_quantization" in tensors:
            quantization = tensors["residual_quantization"]
            operands["residual"] = _dequantized(tensors["residual"], quantization)
        return self.epilogue.after_bias.reference(result, operands, along)

    @property
    def has_library_kernel(self) -> bool:
        return self.is_plain and runs_on_bytes(self.operation, self.operands)

    def onnx_nodes(self) -> list[OnnxNode]:
        return qdq_nodes(self.operation, self.operands)


def _quantized(numbers: np.ndarray, quantization: np.ndarray) -> np.ndarray:
    scale, zero = quantization.tolist()
    return np.clip(np.rint(numbers / scale) + zero, 0, MOST_BYTE)


def _dequantized(codes: np.ndarray, quantization: np.ndarray) -> np.ndarray:
    scale, zero = quantization.tolist()
    return (codes - zero) * scale
