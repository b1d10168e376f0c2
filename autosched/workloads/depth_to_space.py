"""Describes the interleaving that turns the phases of a transposed convolution into its image."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from autosched.errors import InputError
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.fields import Fields, join
from autosched.workloads.images import ScaledImageWorkload, pair_label
from autosched.workloads.tensor import Shape


@dataclass(frozen=True, kw_only=True)
class DepthToSpace(ScaledImageWorkload):
    """Spreads each pixel over a cell of `stride` pixels, and keeps a part of the large image.

    The input's channels lie as [row in the cell][column in the cell][channel of the output].
    """

    op = "depth_to_space"
    line_prefix = "depth_to_space_float"

    stride: tuple[int, int]
    out_image: tuple[int, int]
    corner: tuple[int, int] = (0, 0)  # Where the part that is kept starts.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.channels % self.phases:
            raise InputError(f"a cell of {self.phases} pixels does not divide the input's channels")
        axes = zip(self.corner, self.out_image, self.image, self.stride, strict=True)
        if any(start + kept > size * step for start, kept, size, step in axes):
            raise InputError("the output reaches past the input's last cell; correct o or p")

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        images = cls._read_images(fields)
        height, width = fields.numbers("o", "OH_OW")
        rows, columns = fields.numbers("ws", "SH_SW")
        top, left = fields.numbers("p", "TOP_LEFT", least=0)
        return cls(
            **images,
            stride=(rows, columns),
            out_image=(height, width),
            corner=(top, left),
            epilogue=Epilogue.from_fields(fields),
        )

    @property
    def phases(self) -> int:
        return math.prod(self.stride)

    @property
    def output_shape(self) -> Shape:
        return self.batch, self.channels // self.phases, *self.out_image

    @property
    def flops(self) -> int:
        return 2 * self.output.size

    @property
    def sizes(self) -> tuple[int, ...]:
        return *self.output_shape, *self.stride

    @property
    def line(self) -> str:
        own = f"|o+{join(self.out_image)}|ws+{join(self.stride)}|p+{join(self.corner)}"
        return self._line(own) + self.epilogue.field

    @property
    def label(self) -> str:
        result = f"to {pair_label(self.out_image)} s{pair_label(self.stride)}"
        return f"depth to space {self._images_label} {result} {self.epilogue.label}".strip()

    @property
    def details(self) -> list[str]:
        corner = [f"p{pair_label(self.corner)}"] if any(self.corner) else []
        return [*corner, *super().details]

    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        batch, channels, height, width = self.output_shape
        top, left = self.corner
        cells = tensors["data"].reshape(batch, *self.stride, channels, *self.image)
        whole = cells.transpose(0, 3, 4, 1, 5, 2).astype(np.float64)
        whole = whole.reshape(batch, channels, *np.multiply(self.image, self.stride))
        return self._finished(whole[..., top : top + height, left : left + width], tensors)
