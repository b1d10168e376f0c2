"""Describes softmax, layer norm and RMS norm, each of which scales a row by its own statistics."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from autosched.workloads.base import Workload
from autosched.workloads.fields import Fields, join
from autosched.workloads.tensor import Shape, Tensor

ROW_NORMS = SOFTMAX, LAYER, RMS = "softmax", "layer", "rms"

_STEPS = 8  # About so many operations go into each element.
_SAMPLE_EPSILON = 0.125  # It is large, so that a kernel which leaves it out is caught.


@dataclass(frozen=True)
class RowNorm(Workload):
    op = "norm"
    line_prefix = "row_norm_float"
    memory_bound = True

    function: str
    rows: int
    length: int

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        return cls(fields.choice("f", ROW_NORMS), *fields.numbers("i", "ROWS_LENGTH"))

    @property
    def inputs(self) -> dict[str, Tensor]:
        if self.function == SOFTMAX:
            return {"data": self.output}
        row = self._tensor(self.length)
        return {"data": self.output, "gain": row, "shift": row, "epsilon": self._tensor(1)}

    @property
    def output_shape(self) -> Shape:
        return self.rows, self.length

    @property
    def flops(self) -> int:
        return _STEPS * self.rows * self.length

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.rows, self.length

    @property
    def line(self) -> str:
        return f"{self.line_prefix}|i+{join(self.sizes)}|f+{self.function}"

    @property
    def label(self) -> str:
        name = self.function if self.function == SOFTMAX else f"{self.function} norm"
        return f"{name} {self.rows}x{self.length}"

    @property
    def has_library_kernel(self) -> bool:
        return False

    def sample(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        tensors = super().sample(rng)
        if self.function != SOFTMAX:
            tensors["epsilon"][:] = _SAMPLE_EPSILON
        return tensors

    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        x = tensors["data"].astype(np.float64)
        if self.function == SOFTMAX:
            powers = np.exp(x - x.max(axis=1, keepdims=True))
            return powers / powers.sum(axis=1, keepdims=True)
        if self.function == LAYER:
            x -= x.mean(axis=1, keepdims=True)
        spread = np.sqrt((x * x).mean(axis=1, keepdims=True) + tensors["epsilon"])
        return x / spread * tensors["gain"] + tensors["shift"]
