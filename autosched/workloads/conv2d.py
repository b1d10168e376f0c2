"""Describes a two-dimensional convolution."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from autosched.errors import InputError
from autosched.workloads.base import OnnxNode
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.fields import Fields, join
from autosched.workloads.tensor import PLAIN, Shape, Tensor
from autosched.workloads.window import Windowed


@dataclass(frozen=True)
class Conv2d(Windowed):
    op = "conv2d"
    line_prefix = "cudnn_convolution_op_float"

    batch: int
    channels: int
    image: tuple[int, int]
    filters: int
    kernel: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    groups: int = 1
    layouts: tuple[str, str] = (PLAIN, PLAIN)
    epilogue: Epilogue = field(default_factory=Epilogue)

    def __post_init__(self) -> None:
        if self.channels % self.groups or self.filters % self.groups:
            raise InputError(
                f"{self.groups} groups do not divide {self.channels} channels "
                f"and {self.filters} filters"
            )
        self._check_window()

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        batch, channels, height, width = fields.numbers("i", "N_C_H_W")
        filters, depth, kernel_h, kernel_w = fields.numbers("w", "F_C_KH_KW")
        stated_output = fields.numbers("o", "N_F_OH_OW")
        window = cls._read_window(fields)
        (groups,) = fields.numbers("g", "GROUPS") if "g" in fields else (1,)
        if depth * groups != channels:
            raise InputError(
                f"the input has {channels} channels but the weights take {depth * groups}; "
                "correct i or w, or add g+GROUPS for a grouped convolution"
            )
        conv = cls(
            batch=batch,
            channels=channels,
            image=(height, width),
            filters=filters,
            kernel=(kernel_h, kernel_w),
            groups=groups,
            epilogue=Epilogue.from_fields(fields),
            **window,
        )
        conv._check_output(stated_output)
        return conv

    @property
    def depthwise(self) -> bool:
        return 1 < self.groups == self.channels == self.filters

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_filters(self) -> int:
        return self.filters // self.groups

    @property
    def inputs(self) -> dict[str, Tensor]:
        residual = {"residual": self.output} if self.epilogue.residual else {}
        return {"data": self.data, **residual}

    @property
    def constants(self) -> dict[str, Tensor]:
        bias = {"bias": self._tensor(self.filters)} if self.epilogue.bias else {}
        return {"weights": self.weights, **bias}

    @property
    def weights(self) -> Tensor:
        return self._tensor(self.filters, self.group_channels, *self.kernel)

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.filters, *self.out_image)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.output_shape) * self.group_channels * math.prod(self.kernel)

    @property
    def tensor_bytes(self) -> int:
        border = math.prod(self.padded_image) - math.prod(self.image)
        return super().tensor_bytes + self._tensor(self.batch, self.channels, border).nbytes

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        channels = (self.group_channels, self.group_filters, self.groups)
        return (self.batch, *channels, *self.out_image, *self.kernel, *self.stride)

    @cached_property
    def base_op(self) -> Self:
        return replace(self, layouts=(PLAIN, PLAIN), epilogue=Epilogue())

    @cached_property
    def line(self) -> str:
        groups = f"|g+{self.groups}" if self.groups > 1 else ""
        return (
            f"{self.line_prefix}|i+{join(self.data.shape)}|w+{join(self.weights.shape)}"
            f"{self._window_fields}{groups}{self._layout_field}{self.epilogue.field}"
        )

    @property
    def label(self) -> str:
        label = self._label(f"{self.channels}>{self.filters}", self.groups)
        return f"{label} {self.epilogue.label}".strip()

    @property
    def details(self) -> list[str]:
        return [*self.epilogue.details, *super().details]

    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        pixels = math.prod(self.out_image)
        weights = tensors["weights"].reshape(self.groups, self.group_filters, -1, *self.kernel)
        result = np.zeros((self.batch, self.groups, self.group_filters, pixels))
        for image, sums in zip(tensors["data"], result, strict=True):
            for row, column, window in self._taps(image, 0):
                taps = weights[..., row, column].astype(np.float64)
                sums += taps @ window.reshape(self.groups, -1, pixels)
        return self.epilogue.reference(result.reshape(self.output_shape), tensors, (-1, 1, 1))

    def onnx_nodes(self) -> list[OnnxNode]:
        attributes = self._onnx_window | {"group": self.groups}
        conv = OnnxNode("Conv", ("data", *self.constants), "convolved", attributes)
        return [conv, *self.epilogue.after_bias.onnx_nodes(conv.output)]
