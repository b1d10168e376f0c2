"""Describes the resizing of images by tables, which stand for every mode of interpolation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from autosched.errors import InputError
from autosched.workloads.fields import Fields, join
from autosched.workloads.images import ImageWorkload, pair_label
from autosched.workloads.tensor import INT32, Shape, Tensor

MOST_TAPS = 4  # As many as a cubic has.
AXES = ("row", "column")


@dataclass(frozen=True, kw_only=True)
class Resize(ImageWorkload):
    """Each row of the output is a weighted sum of neighbouring rows, and so is each column.

    An axis has a table of those places, and one of their weights unless it has a single tap.
    Both have a row for each tap.
    """

    op = "resize"
    line_prefix = "resize_float"

    out_image: tuple[int, int]
    taps: tuple[int, int]

    def __post_init__(self) -> None:
        if max(self.taps) > MOST_TAPS:
            raise InputError(f"a resize reads at most {MOST_TAPS} places on each axis; correct w")

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        images = cls._read_images(fields)
        height, width = fields.numbers("o", "OH_OW")
        rows, columns = fields.numbers("w", "ROWS_COLUMNS")
        return cls(**images, out_image=(height, width), taps=(rows, columns))

    @property
    def constants(self) -> dict[str, Tensor]:
        tables = {}
        for axis, taps, size in zip(AXES, self.taps, self.out_image, strict=True):
            tables[f"{axis}_places"] = Tensor((taps, size), INT32)
            if taps > 1:
                tables[f"{axis}_weights"] = self._tensor(taps, size)
        return tables

    def check_constants(self, constants: Mapping[str, np.ndarray]) -> None:
        for axis, taps, size in zip(AXES, self.taps, self.image, strict=True):
            places = constants[f"{axis}_places"]
            if places.min() < 0 or places.max() >= size:
                raise InputError(f"{axis}_places must lie from 0 to {size - 1}")
            if np.ptp(places, axis=0).max() >= taps:
                raise InputError(f"each column of {axis}_places must hold neighbouring places")

    @property
    def output_shape(self) -> Shape:
        return self.batch, self.channels, *self.out_image

    @property
    def flops(self) -> int:
        return self.output.size * sum(self.taps)

    @property
    def sizes(self) -> tuple[int, ...]:
        return *self.output_shape, math.prod(self.image), *self.taps

    @property
    def line(self) -> str:
        return self._line(f"|o+{join(self.out_image)}|w+{join(self.taps)}")

    @property
    def label(self) -> str:
        rows, columns = self.taps
        return f"resize {rows}x{columns} {self._images_label} to {pair_label(self.out_image)}"

    def sample(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Returns evenly spaced places, since the time depends on them."""
        tensors = super().sample(rng)
        axes = zip(AXES, self.taps, self.image, self.out_image, strict=True)
        for axis, taps, before, after in axes:
            firsts = np.arange(after) * before // after - taps // 2
            places = np.clip(firsts + np.arange(taps)[:, None], 0, before - 1)
            tensors[f"{axis}_places"] = places.astype(INT32.name)
        return tensors

    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        images = tensors["data"].astype(np.float64)
        for axis in AXES:
            # Each turn brings one axis to the end, and two turns restore their order.
            taps = images.swapaxes(2, 3)[..., tensors[f"{axis}_places"]]
            images = (taps * tensors.get(f"{axis}_weights", 1.0)).sum(axis=3)
        return images
