"""Describes a convolution or a matrix product whose tensors have their axes in other orders."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from autosched.errors import InputError
from autosched.workloads.base import OnnxNode, Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.fields import Fields, join
from autosched.workloads.matmul import BatchMatmul, Dense, Matmul
from autosched.workloads.tensor import Shape, Tensor

TENSORS = ("data", "weights", "output")
# A letter names each axis of those three tensors.
USUAL_ORDERS: dict[type[Workload], tuple[str, ...]] = {
    Conv2d: ("nchw", "oihw", "nchw"),
    Dense: ("mk", "kn", "mn"),
    BatchMatmul: ("bmk", "bkn", "bmn"),
}


@dataclass(frozen=True)
class Transposed(Workload):
    operation: Conv2d | Matmul  # It has plain layouts, and no epilogue.
    orders: tuple[str, ...]  # Each tensor's letters, in the order in which it stores those axes.

    @classmethod
    def of(cls, operation: Conv2d | Matmul, orders: tuple[str, ...]) -> Conv2d | Matmul | Self:
        """Returns the operation itself if the orders are its usual ones."""
        return operation if orders == USUAL_ORDERS[type(operation)] else cls(operation, orders)

    @classmethod
    def from_fields(cls, operation: Workload, fields: Fields) -> Workload:
        is_bare = operation == operation.base_op and not operation.any_rows
        if not (isinstance(operation, Conv2d | Matmul) and is_bare):
            raise InputError(
                "field 'order' is for a float32 convolution or matrix product, "
                "without the fields 'e', 'l' and 'r'; remove it"
            )
        usual = USUAL_ORDERS[type(operation)]
        orders = tuple(fields.words("order"))
        if list(map(sorted, orders)) != list(map(sorted, usual)):
            raise InputError(
                f"field 'order' should be order+{join(usual)}, with each word's letters in the "
                "order in which that tensor is stored"
            )
        return cls.of(operation, orders)

    def __post_init__(self) -> None:
        object.__setattr__(self, "op", self.operation.op)

    def to_stored(self, tensor: str) -> tuple[int, ...]:
        """Returns the transposition that takes a tensor from its usual order to its stored one."""
        place = TENSORS.index(tensor)
        return tuple(map(USUAL_ORDERS[type(self.operation)][place].index, self.orders[place]))

    def to_usual(self, tensor: str) -> tuple[int, ...]:
        return tuple(np.argsort(self.to_stored(tensor)).tolist())

    def _stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: self._tensor(*(tensor.shape[axis] for axis in self.to_stored(name)))
            for name, tensor in tensors.items()
        }

    @property
    def inputs(self) -> dict[str, Tensor]:
        return self._stored(self.operation.inputs)

    @property
    def constants(self) -> dict[str, Tensor]:
        return self._stored(self.operation.constants)

    @property
    def output_shape(self) -> Shape:
        return self._stored({"output": self.operation.output})["output"].shape

    @property
    def line(self) -> str:
        return f"{self.operation.line}|order+{join(self.orders)}"

    @property
    def label(self) -> str:
        return self.operation.label

    @property
    def details(self) -> list[str]:
        return [*self.operation.details, ",".join(self.orders)]

    @property
    def flops(self) -> int:
        return self.operation.flops

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.operation.sizes

    def distance(self, other: Workload) -> float:
        is_alike = isinstance(other, Transposed) and other.orders == self.orders
        return super().distance(other) if is_alike else math.inf

    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        usual = {name: array.transpose(self.to_usual(name)) for name, array in tensors.items()}
        return self.operation.reference(usual).transpose(self.to_stored("output"))

    def onnx_nodes(self) -> list[OnnxNode]:
        before = [
            OnnxNode("Transpose", (name,), f"usual {name}", {"perm": self.to_usual(name)})
            for name in self.operands
        ]
        (product,) = self.operation.onnx_nodes()
        after = OnnxNode(
            "Transpose", (product.output,), "stored", {"perm": self.to_stored("output")}
        )
        return [*before, replace(product, inputs=tuple(node.output for node in before)), after]


def untransposed(workload: Workload) -> Workload:
    return workload.operation if isinstance(workload, Transposed) else workload
