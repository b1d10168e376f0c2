"""Joins tensors along one axis."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from autosched.workloads.base import OnnxNode, Workload
from autosched.workloads.elements import HALF_STEPS, TYPE_WORDS, as_numbers, read_types, types_field
from autosched.workloads.fields import Fields, join
from autosched.workloads.tensor import FLOAT32, DType, Shape, Tensor

_MOST_PARTS = 1024


@dataclass(frozen=True)
class Concat(Workload):
    """Joins matrices side by side. Their rows are all the axes before the joined one."""

    op = "concat"
    line_prefix = "concat_float"
    memory_bound = True

    rows: int
    widths: tuple[int, ...]
    dtype: DType = FLOAT32

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        (rows,) = fields.numbers("n", "ROWS")
        widths = fields.some_numbers("i", "WIDTHS", most=_MOST_PARTS)
        return cls(rows, widths, *read_types(fields, (FLOAT32,), *TYPE_WORDS))

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {f"x{n}": self._tensor(self.rows, width) for n, width in enumerate(self.widths)}

    @property
    def output_shape(self) -> Shape:
        return self.rows, sum(self.widths)

    @property
    def flops(self) -> int:
        return self.rows * sum(self.widths)

    @property
    def sizes(self) -> tuple[int, ...]:
        return *self.output_shape, len(self.widths)

    @property
    def line(self) -> str:
        types = "" if self.is_float32 else types_field([self.dtype])
        return f"{self.line_prefix}|n+{self.rows}|i+{join(self.widths)}{types}"

    @property
    def label(self) -> str:
        return f"concat {len(self.widths)}>{self.rows}x{sum(self.widths)}"

    @property
    def details(self) -> list[str]:
        types = [] if self.is_float32 else [TYPE_WORDS[self.dtype]]
        return [*types, self._digest] if len(set(self.widths)) > 1 else types

    @property
    def has_library_kernel(self) -> bool:
        return self.dtype not in HALF_STEPS

    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([as_numbers(tensors[name]) for name in self.inputs], axis=1)

    def onnx_nodes(self) -> list[OnnxNode]:
        return [OnnxNode("Concat", tuple(self.inputs), "joined", {"axis": 1})]
