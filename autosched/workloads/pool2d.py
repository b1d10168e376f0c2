"""Describes two-dimensional pooling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np

from autosched.errors import InputError
from autosched.workloads.base import OnnxNode
from autosched.workloads.fields import Fields, join
from autosched.workloads.tensor import PLAIN, Shape, Tensor
from autosched.workloads.window import Windowed

# `mean` divides by the pixels that are inside the image, and `padmean` by the whole window.
POOLINGS = ("max", "mean", "padmean")


@dataclass(frozen=True)
class Pool2d(Windowed):
    op = "pool2d"
    line_prefix = "pool_float"
    memory_bound = True

    function: str
    batch: int
    channels: int
    image: tuple[int, int]
    kernel: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    layouts: tuple[str, str] = (PLAIN, PLAIN)

    def __post_init__(self) -> None:
        self._check_window()
        # With either of these, some windows could hold nothing but padding.
        sides = zip(self.padding, 2 * self.kernel, strict=True)
        pads_too_far = any(pad >= taps for pad, taps in sides)
        gaps_too_wide = any(gap > size for gap, size in zip(self.dilation, self.image, strict=True))
        if pads_too_far or gaps_too_wide:
            raise InputError("pooling needs p smaller than w, and wd no larger than the image")
        if self.function == "padmean" and not any(self.padding):
            object.__setattr__(self, "function", "mean")

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        batch, channels, height, width = fields.numbers("i", "N_C_H_W")
        rows, columns = fields.numbers("w", "KH_KW")
        function = fields.choice("f", POOLINGS)
        stated = fields.numbers("o", "N_C_OH_OW")
        window = cls._read_window(fields)
        pool = cls(
            function, batch, channels, image=(height, width), kernel=(rows, columns), **window
        )
        pool._check_output(stated)
        return pool

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {"data": self.data}

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.channels, *self.out_image)

    @property
    def flops(self) -> int:
        return math.prod(self.output_shape) * math.prod(self.kernel)

    @property
    def sizes(self) -> tuple[int, ...]:
        return (*self.output_shape, *self.kernel, *self.stride)

    @property
    def base_op(self) -> Self:
        return replace(self, layouts=(PLAIN, PLAIN))

    @property
    def line(self) -> str:
        return (
            f"{self.line_prefix}|i+{join(self.data.shape)}|w+{join(self.kernel)}"
            f"{self._window_fields}|f+{self.function}{self._layout_field}"
        )

    @property
    def label(self) -> str:
        return f"{self.function} pool {self._label(str(self.channels))}"

    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        def over_window(combine: np.ufunc, images: np.ndarray, border: float) -> np.ndarray:
            return reduce(combine, (pixels for _, _, pixels in self._taps(images, border)))

        if self.function == "max":
            return over_window(np.maximum, tensors["data"], -np.inf)
        padding_counts = 1 if self.function == "padmean" else 0
        counts = over_window(np.add, np.ones(self.image), border=padding_counts)
        return over_window(np.add, tensors["data"], 0) / counts

    def onnx_nodes(self) -> list[OnnxNode]:
        if self.function == "max":
            return [OnnxNode("MaxPool", ("data",), "pooled", self._onnx_window)]
        attributes = self._onnx_window | {"count_include_pad": int(self.function == "padmean")}
        return [OnnxNode("AveragePool", ("data",), "pooled", attributes)]
