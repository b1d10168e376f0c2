"""Two-dimensional convolution."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from autosched.errors import InputError
from autosched.workloads.base import OnnxNode, Shape, Workload
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.fields import Fields, join

PLAIN = "nchw"
BLOCKED = "nchwc"  # Channels in blocks of one vector of the device, innermost.


@dataclass(frozen=True)
class Conv2d(Workload):
    op = "conv2d"
    line_prefix = "cudnn_convolution_op_float"

    batch: int
    channels: int
    image: tuple[int, int]
    filters: int
    kernel: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)  # Top, left, bottom, right.
    groups: int = 1
    dtype: str = "float32"
    layouts: tuple[str, str] = (PLAIN, PLAIN)  # Of the input and of the output.
    epilogue: Epilogue = field(default_factory=Epilogue)

    def __post_init__(self) -> None:
        if self.dtype != "float32":
            raise InputError(f"dtype {self.dtype} is not supported; convert to float32")
        if self.channels % self.groups or self.filters % self.groups:
            raise InputError(
                f"{self.groups} groups do not divide {self.channels} channels "
                f"and {self.filters} filters"
            )
        if min(self.out_image) < 1:
            raise InputError(
                f"the {join(self.kernel)} kernel, dilated by {join(self.dilation)}, is larger than "
                f"the padded {join(self.padded_image)} image; correct w, wd or p"
            )

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        batch, channels, height, width = fields.numbers("i", "N_C_H_W")
        filters, depth, kernel_h, kernel_w = fields.numbers("w", "F_C_KH_KW")
        stated_output = fields.numbers("o", "N_F_OH_OW")
        stride_h, stride_w = fields.numbers("ws", "SH_SW")
        dilation_h, dilation_w = fields.numbers("wd", "DH_DW")
        pads = fields.numbers("p", "PH_PW", "TOP_LEFT_BOTTOM_RIGHT", least=0)
        (groups,) = fields.numbers("g", "GROUPS") if "g" in fields else (1,)
        layouts = fields.words("l") or [PLAIN, PLAIN]
        if len(layouts) != 2 or not set(layouts) <= {PLAIN, BLOCKED}:
            raise InputError(f"field 'l' should be l+IN_OUT, each one {PLAIN} or {BLOCKED}")
        if depth * groups != channels:
            raise InputError(
                f"the input has {channels} channels but the weights take {depth * groups}; "
                "correct i or w, or add g+GROUPS for a grouped convolution"
            )
        conv = cls(
            batch,
            channels,
            (height, width),
            filters,
            (kernel_h, kernel_w),
            (stride_h, stride_w),
            (dilation_h, dilation_w),
            (pads[0], pads[1], pads[-2], pads[-1]),
            groups,
            layouts=(layouts[0], layouts[1]),
            epilogue=Epilogue.from_fields(fields),
        )
        if stated_output != conv.output_shape:
            raise InputError(
                f"the output shape o+{join(stated_output)} does not follow from the other fields, "
                f"which give o+{join(conv.output_shape)}; correct one or the other"
            )
        return conv

    @property
    def padded_image(self) -> tuple[int, int]:
        top, left, bottom, right = self.padding
        return self.image[0] + top + bottom, self.image[1] + left + right

    @property
    def out_image(self) -> tuple[int, int]:
        axes = zip(self.padded_image, self.kernel, self.stride, self.dilation, strict=True)
        height, width = (
            (size - (taps - 1) * gap - 1) // step + 1 for size, taps, step, gap in axes
        )
        return height, width

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_filters(self) -> int:
        return self.filters // self.groups

    @property
    def inputs(self) -> dict[str, Shape]:
        residual = {"residual": self.output_shape} if self.epilogue.residual else {}
        return {"data": (self.batch, self.channels, *self.image), **residual}

    @property
    def constants(self) -> dict[str, Shape]:
        bias = {"bias": (self.filters,)} if self.epilogue.bias else {}
        return {"weights": (self.filters, self.group_channels, *self.kernel), **bias}

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.filters, *self.out_image)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.output_shape) * self.group_channels * math.prod(self.kernel)

    @property
    def tensor_bytes(self) -> int:
        border = math.prod(self.padded_image) - math.prod(self.image)
        return super().tensor_bytes + 4 * self.batch * self.channels * border

    @property
    def sizes(self) -> tuple[int, ...]:
        channels = (self.group_channels, self.group_filters, self.groups)
        return (self.batch, *channels, *self.out_image, *self.kernel, *self.stride)

    @property
    def line(self) -> str:
        symmetric = self.padding[:2] == self.padding[2:]
        line = (
            f"{self.line_prefix}|i+{join(self.inputs['data'])}|w+{join(self.constants['weights'])}"
            f"|o+{join(self.output_shape)}|ws+{join(self.stride)}|wd+{join(self.dilation)}"
            f"|p+{join(self.padding[:2] if symmetric else self.padding)}"
        )
        if self.groups > 1:
            line += f"|g+{self.groups}"
        if self.layouts != (PLAIN, PLAIN):
            line += f"|l+{join(self.layouts)}"
        return line + self.epilogue.field

    @property
    def name(self) -> str:
        height, width = self.image
        parts = [
            f"{self.kernel[0]}x{self.kernel[1]}",
            f"{self.channels}>{self.filters}",
            f"@{height}" if height == width else f"@{height}x{width}",
        ]
        for mark, values in (
            ("s", self.stride),
            ("d", self.dilation),
            ("g", (self.groups,)),
            ("n", (self.batch,)),
        ):
            if max(values) > 1:
                parts.append(mark + "x".join(map(str, dict.fromkeys(values))))
        return " ".join([*parts, self.epilogue.label]).strip()

    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        top, left, bottom, right = self.padding
        out_h, out_w = self.out_image
        weights = tensors["weights"].reshape(self.groups, self.group_filters, -1, *self.kernel)
        result = np.zeros((self.batch, self.groups, self.group_filters, out_h * out_w))
        for image, sums in zip(tensors["data"], result, strict=True):
            padded = np.pad(image, ((0, 0), (top, bottom), (left, right)))
            for row, column in np.ndindex(*self.kernel):
                window = padded[
                    :,
                    row * self.dilation[0] :: self.stride[0],
                    column * self.dilation[1] :: self.stride[1],
                ][:, :out_h, :out_w]
                pixels = window.astype(np.float64).reshape(self.groups, -1, out_h * out_w)
                sums += weights[..., row, column].astype(np.float64) @ pixels
        return self.epilogue.apply(result.reshape(self.output_shape), tensors, (-1, 1, 1))

    def onnx_nodes(self) -> list[OnnxNode]:
        attributes = {
            "kernel_shape": self.kernel,
            "strides": self.stride,
            "dilations": self.dilation,
            "pads": self.padding,
            "group": self.groups,
        }
        conv = OnnxNode("Conv", ("data", *self.constants), "convolved", attributes)
        return [conv, *self.epilogue.onnx_nodes(conv.output)]
