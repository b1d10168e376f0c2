"""Describes a sum, mean or maximum along one axis. Softmax and layer norm are built from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from autosched.workloads.base import OnnxNode, Workload
from autosched.workloads.fields import Fields, join
from autosched.workloads.tensor import Shape, Tensor

REDUCTIONS = ("sum", "mean", "max")


@dataclass(frozen=True)
class Reduction(Workload):
    """Reduces the middle axis of [outer, length, inner]."""

    op = "reduce"
    line_prefix = "reduce_float"
    memory_bound = True

    function: str
    outer: int
    length: int
    inner: int

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        return cls(fields.choice("f", REDUCTIONS), *fields.numbers("i", "OUTER_LENGTH_INNER"))

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {"data": self._tensor(*self.sizes)}

    @property
    def output_shape(self) -> Shape:
        return self.outer, 1, self.inner

    @property
    def flops(self) -> int:
        return self.outer * self.length * self.inner

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.outer, self.length, self.inner

    @property
    def line(self) -> str:
        return f"{self.line_prefix}|i+{join(self.sizes)}|f+{self.function}"

    @property
    def label(self) -> str:
        return f"{self.function} {self.outer}x[{self.length}]x{self.inner}"

    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        return getattr(np, self.function)(tensors["data"].astype(np.float64), 1, keepdims=True)

    def onnx_nodes(self) -> list[OnnxNode]:
        # The library reduces rows much faster if it is told to reduce a last axis of one too.
        axes = [1, 2] if self.inner == 1 else [1]
        return [
            OnnxNode("Constant", (), "axes", {"value_ints": axes}),
            OnnxNode(f"Reduce{self.function.title()}", ("data", "axes"), "reduced"),
        ]
