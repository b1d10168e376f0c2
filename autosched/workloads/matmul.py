"""Describes matrix products: by constant weights, and of two batches of matrices."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from autosched.errors import InputError
from autosched.workloads.base import OnnxNode, Workload
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.fields import Fields, join
from autosched.workloads.tensor import Shape, Tensor


@dataclass(frozen=True)
class Matmul(Workload):
    """Multiplies [rows, depth] by [depth, columns], both row-major, for each of a batch."""

    batch: int
    rows: int
    depth: int
    columns: int
    epilogue: Epilogue = field(default_factory=Epilogue)
    any_rows: bool = False

    @property
    def _lead(self) -> Shape:
        return (self.batch,)

    @classmethod
    def _from_shapes(cls, fields: Fields, lead: str) -> Self:
        *batch, rows, depth = fields.numbers("i", f"{lead}M_K")
        weights = fields.numbers("w", f"{lead}K_N")
        output = fields.numbers("o", f"{lead}M_N")
        columns = weights[-1]
        if (weights, output) != ((*batch, depth, columns), (*batch, rows, columns)):
            raise InputError(
                f"the shapes do not follow from i, which needs w+{join((*batch, depth, columns))} "
                f"and o+{join((*batch, rows, columns))}; correct one or the other"
            )
        any_rows = "r" in fields and bool(fields.choice("r", ("any",)))
        return cls(math.prod(batch), rows, depth, columns, Epilogue.from_fields(fields), any_rows)

    @property
    def data(self) -> Tensor:
        return self._tensor(*self._lead, self.rows, self.depth)

    @property
    def weights(self) -> Tensor:
        return self._tensor(*self._lead, self.depth, self.columns)

    @property
    def _residual(self) -> dict[str, Tensor]:
        return {"residual": self.output} if self.epilogue.residual else {}

    @property
    def output_shape(self) -> Shape:
        return (*self._lead, self.rows, self.columns)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.rows * self.depth * self.columns

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.batch, self.rows, self.depth, self.columns

    @property
    def base_op(self) -> Self:
        return replace(self, epilogue=Epilogue())

    @property
    def line(self) -> str:
        return (
            f"{self.line_prefix}|i+{join(self.data.shape)}|w+{join(self.weights.shape)}"
            f"|o+{join(self.output_shape)}{'|r+any' if self.any_rows else ''}{self.epilogue.field}"
        )

    @property
    def label(self) -> str:
        batch = f" n{self.batch}" if self.batch > 1 else ""
        label = f"{self.op} {self.rows}x{self.depth}>{self.columns}{batch} {self.epilogue.label}"
        return label.strip()

    @property
    def details(self) -> list[str]:
        return [*self.epilogue.details, *["any rows"] * self.any_rows]

    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        product = tensors["data"].astype(np.float64) @ tensors["weights"].astype(np.float64)
        return self.epilogue.reference(product, tensors, (-1,))

    def onnx_nodes(self) -> list[OnnxNode]:
        product = OnnxNode("MatMul", ("data", "weights"), "product")
        return [product, *self.epilogue.onnx_nodes(product.output)]


@dataclass(frozen=True)
class Dense(Matmul):
    op = "dense"
    line_prefix = "dense_float"

    @property
    def _lead(self) -> Shape:
        return ()

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        return cls._from_shapes(fields, "")

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {"data": self.data, **self._residual}

    @property
    def constants(self) -> dict[str, Tensor]:
        bias = {"bias": self._tensor(self.columns)} if self.epilogue.bias else {}
        return {"weights": self.weights, **bias}


@dataclass(frozen=True)
class BatchMatmul(Matmul):
    """Both sides change from call to call, so packing the right one is part of the kernel."""

    op = "matmul"
    line_prefix = "batch_matmul_float"

    def __post_init__(self) -> None:
        if self.epilogue.bias:
            raise InputError("a batched product takes no bias; remove it from field 'e'")

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        return cls._from_shapes(fields, "B_")

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {"data": self.data, "weights": self.weights, **self._residual}
