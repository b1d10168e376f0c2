"""Describes the maps that turn numbers into bytes and back.

Every byte in a graph is unsigned. A signed tensor is shifted by 128 where it enters and where it
leaves, and so is its zero point, which leaves what it stands for unchanged.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from autosched.graph.builder import constant
from autosched.graph.nodes import Axis, Map, Read, Value
from autosched.workloads.elements import SIGNED_SHIFT
from autosched.workloads.formula import Formula, apply
from autosched.workloads.tensor import INT8, UINT8, DType


@dataclass(eq=False)
class Conversion(Map):
    """Converts a whole tensor with one scale and one zero point, which `quantization` holds."""

    source: Value
    quantization: Value

    @staticmethod
    def formula_of(x: Read, scale: Read, zero: Read) -> Formula:
        raise NotImplementedError

    @classmethod
    def of(cls, source: Value, quantization: Value, output: Value) -> Self:
        scale, zero = (Read(quantization, (Axis(start=place),)) for place in (0, 1))
        formula = cls.formula_of(Read.broadcast(source, source.shape), scale, zero)
        return cls(output, formula, source, quantization)

    def has_steps(self, quantization: Value) -> bool:
        """Tells whether its scale and its zero point are these."""
        if self.quantization.constant is None or quantization.constant is None:
            return self.quantization is quantization
        return np.array_equal(self.quantization.constant, quantization.constant)


class Quantize(Conversion):
    @staticmethod
    def formula_of(x: Read, scale: Read, zero: Read) -> Formula:
        return apply("saturate", apply("add", apply("round", apply("div", x, scale)), zero))


class Dequantize(Conversion):
    @staticmethod
    def formula_of(x: Read, scale: Read, zero: Read) -> Formula:
        return apply("mul", apply("sub", x, zero), scale)


def unsigned_constant(array: np.ndarray) -> Value:
    return constant(array.view(np.uint8) ^ SIGNED_SHIFT if array.dtype == np.int8 else array, UINT8)


def shifted(source: Value, dtype: DType) -> Map:
    """Returns the map that gives bytes the other sign."""
    shift = constant(-SIGNED_SHIFT if dtype == INT8 else SIGNED_SHIFT)
    reads = (Read.broadcast(value, source.shape) for value in (source, shift))
    return Map(Value(source.shape, dtype), apply("add", *reads))
