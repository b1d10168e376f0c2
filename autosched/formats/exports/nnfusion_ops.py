"""Names our workloads as NNFusion does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.matmul import Dense
from autosched.workloads.post_ops import RELU
from autosched.workloads.tensor import Shape
from autosched.workloads.uses import nnfusion_can_name

MAIN, OSDI20 = "main", "osdi20"
CONV_RELU, CONV_ADD_RELU = "Fused_Convolution_Relu", "Fused_Convolution_Add_Relu"


@dataclass(frozen=True)
class Operator:
    op_type: str
    workload: Conv2d | Dense

    @property
    def input_shapes(self) -> list[Shape]:
        workload = self.workload
        added = [workload.output_shape] if self.op_type == CONV_ADD_RELU else []
        return [workload.data.shape, workload.weights.shape, *added]

    @property
    def parameters(self) -> dict[str, Any]:
        workload = self.workload
        data, weights, *_ = self.input_shapes
        if isinstance(workload, Dense):
            shapes = {"arg0_shape": data, "arg1_shape": weights, "out_shape": workload.output_shape}
            return _listed(shapes) | {"transpose_A": False, "transpose_B": False}
        return _listed(
            {
                "input_shape": data,
                "filter_shape": weights,
                "output_shape": workload.output_shape,
                "window_movement_strides": workload.stride,
                "window_dilation_strides": workload.dilation,
                "padding_below_diff": workload.padding[:2],
            }
        )

    def identifier(self, branch: str) -> str:
        node = partial(_node, branch)
        workload = self.workload
        output = workload.output_shape
        tensors = [*self.input_shapes[:2], output]
        if isinstance(workload, Dense):
            return node("Dot", tensors)
        attributes = (
            ("Strides", workload.stride),
            ("Strides", workload.dilation),
            ("CoordinateDiff", workload.padding),
        )
        text = node("Convolution", tensors) + "".join(
            f"{kind}{{{pair[0]}, {pair[1]}}}" for kind, pair in attributes
        )
        if "Add" in self.op_type:
            text += node("Add", [output] * 3)
        if "Relu" in self.op_type:
            text += node("Relu", [output] * 2)
        return text

    def stands_for_transposed(self, branch: str) -> bool:
        """Tells whether this is a Dot whose identifier a transposed product has too."""
        if not isinstance(self.workload, Dense):
            return False
        left, right = self.input_shapes
        output = self.workload.output_shape
        transposed = [(left[::-1], right), (left, right[::-1]), (left[::-1], right[::-1])]
        identifiers = (_node(branch, "Dot", [*operands, output]) for operands in transposed)
        return self.identifier(branch) in identifiers


def _node(branch: str, op_type: str, shapes: Sequence[Shape]) -> str:
    within, between = (",", ";") if branch == MAIN else ("", "")
    sizes = between.join(within.join(map(str, shape)) for shape in shapes)
    return f"{op_type}{sizes}{'float' * len(shapes)}"


def operators_of(workload: Workload, *, adds_bias: bool) -> list[Operator]:
    """Returns every form of its product that NNFusion can look up, the plain one first."""
    base_op = workload.base_op
    if isinstance(base_op, Dense):
        return [Operator("Dot", base_op)]
    if not isinstance(base_op, Conv2d) or not nnfusion_can_name(base_op):
        return []
    add_relu = Epilogue.of(bias=adds_bias, residual=not adds_bias, activation=RELU)
    return [
        Operator("Convolution", base_op),
        Operator(CONV_RELU, replace(base_op, epilogue=Epilogue.of(activation=RELU))),
        Operator(CONV_ADD_RELU, replace(base_op, epilogue=add_relu)),
    ]


def _listed(shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    return {name: list(shape) for name, shape in shapes.items()}
