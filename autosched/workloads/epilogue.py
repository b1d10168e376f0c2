"""Describes the elementwise work that is fused onto the end of a product."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from autosched.errors import InputError
from autosched.workloads.base import OnnxNode
from autosched.workloads.fields import Fields, join, quote
from autosched.workloads.formula import FUNCTIONS, Formula, evaluate, leaves
from autosched.workloads.post_ops import ACTIVATIONS, BIAS, RESIDUAL, PostOp, activation_of

SUM = "sum"  # The leaf that stands for the product's own result.


@dataclass(frozen=True)
class Epilogue:
    """Lists post-ops. A line has at most a bias, a residual and an activation, in that order.

    Code generators need only its `formula`.
    """

    post_ops: tuple[PostOp, ...] = ()

    @classmethod
    def of(
        cls, bias: bool = False, residual: bool = False, activation: PostOp | None = None
    ) -> Self:
        wanted = (BIAS if bias else None, RESIDUAL if residual else None, activation)
        return cls(tuple(filter(None, wanted)))

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        words = fields.words("e")
        post_ops: list[PostOp] = []
        rest = words
        for addition in (BIAS, RESIDUAL):
            if rest and rest[0] == addition.name:
                post_ops.append(addition)
                rest = rest[1:]
        if not rest:
            return cls(tuple(post_ops))
        for name, row in ACTIVATIONS.items():
            name_end = len(rest) - len(row.parameters)
            if join(rest[:name_end]) != name:
                continue
            with suppress(ValueError):
                if activation := activation_of(name, *map(float, rest[name_end:])):
                    return cls((*post_ops, activation))
        spellings = (join([name, *row.parameters]) for name, row in ACTIVATIONS.items())
        raise InputError(
            f"field {quote('e+' + join(words))} should list, in this order, any of: "
            f"bias, add, and {' or '.join(spellings)}"
        )

    @property
    def formula(self) -> Formula:
        """Returns the finished value. Its leaves are SUM, the names of `operands`, and floats."""
        value = SUM
        for post_op in self.post_ops:
            value = post_op.applied_to(value)
        return value

    @property
    def operands(self) -> tuple[str, ...]:
        """Returns the names of the tensors that it reads, in the order of a kernel's parameters."""
        named = (leaf for leaf in leaves(self.formula) if isinstance(leaf, str) and leaf != SUM)
        return tuple(dict.fromkeys(named))

    @property
    def bias(self) -> bool:
        return BIAS in self.post_ops

    @property
    def residual(self) -> bool:
        return RESIDUAL in self.post_ops

    @property
    def activation(self) -> PostOp | None:
        return next((op for op in self.post_ops if op.name in ACTIVATIONS), None)

    @property
    def only_bias(self) -> "Epilogue":
        """Returns the part that a product's sums can start from."""
        return Epilogue.of(bias=self.bias)

    @property
    def after_bias(self) -> "Epilogue":
        return Epilogue(tuple(op for op in self.post_ops if op != BIAS))

    def with_activation(self, activation: PostOp) -> "Epilogue":
        return Epilogue.of(self.bias, self.residual, activation)

    @property
    def field(self) -> str:
        words = [join([op.name, *map(repr, op.parameters)]) for op in self.post_ops]
        return f"|e+{join(words)}" if words else ""

    @property
    def label(self) -> str:
        return "".join(f"+{op.name}" for op in self.post_ops)

    @property
    def details(self) -> list[str]:
        """Returns the parameters, such as the bounds of a clip, which the label leaves out."""
        return [
            "..".join(repr(value).removesuffix(".0") for value in op.parameters)
            for op in self.post_ops
            if op.parameters
        ]

    def reference(
        self, sums: np.ndarray, tensors: Mapping[str, np.ndarray], bias_shape: tuple[int, ...]
    ) -> np.ndarray:
        arrays: dict[Any, Any] = {**tensors, SUM: sums}
        if self.bias:
            arrays["bias"] = tensors["bias"].reshape(bias_shape)
        return evaluate(
            self.formula,
            leaf=lambda leaf: arrays.get(leaf, leaf),
            step=lambda function, *operands: FUNCTIONS[function](*operands),
        )

    def onnx_nodes(self, sums: str) -> list[OnnxNode]:
        """Returns the nodes that follow the tensor named `sums`."""
        nodes: list[OnnxNode] = []

        def add_node(op_type: str, *inputs: str | float) -> str:
            nodes.append(OnnxNode(op_type, inputs, f"step{len(nodes)}"))
            return nodes[-1].output

        def add_function(function: str, *inputs: str | float) -> str:
            return add_node(function.title(), *inputs)

        last = sums
        for op in self.post_ops:
            if op.definition.onnx_op:
                last = add_node(op.definition.onnx_op, last, *op.parameters)
            else:
                last = evaluate(op.applied_to(last), lambda leaf: leaf, add_function)
        return nodes
