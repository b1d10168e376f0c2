"""Holds what the kernels between an image model's convolutions share."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from autosched.errors import InputError
from autosched.workloads.base import Workload
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.fields import Fields, join
from autosched.workloads.tensor import BLOCKED, CHANNELS_LAST, PLAIN, Shape, Tensor
from autosched.workloads.window import LAYOUT_MARKS


@dataclass(frozen=True, kw_only=True)
class ImageWorkload(Workload):
    """Works on each image of a batch alone. Its input and its output have the same layout."""

    memory_bound = True

    batch: int
    channels: int
    image: tuple[int, int]
    layout: str = PLAIN

    @staticmethod
    def _read_images(fields: Fields) -> dict[str, Any]:
        batch, channels, height, width = fields.numbers("i", "N_C_H_W")
        layout = fields.choice("l", (PLAIN, BLOCKED, CHANNELS_LAST)) if "l" in fields else PLAIN
        return {"batch": batch, "channels": channels, "image": (height, width), "layout": layout}

    @property
    def data(self) -> Tensor:
        return self._tensor(self.batch, self.channels, *self.image, layout=self.layout)

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {"data": self.data}

    @property
    def output_shape(self) -> Shape:
        return self.data.shape

    @property
    def output(self) -> Tensor:
        return self._tensor(*self.output_shape, layout=self.layout)

    @property
    def base_op(self) -> Self:
        return replace(self, layout=PLAIN)

    @property
    def has_library_kernel(self) -> bool:
        return False

    @property
    def details(self) -> list[str]:
        mark = LAYOUT_MARKS[self.layout]
        return [] if self.layout == PLAIN else [f"{mark}>{mark}"]

    def _line(self, own_fields: str) -> str:
        layout = "" if self.layout == PLAIN else f"|l+{self.layout}"
        return f"{self.line_prefix}|i+{join(self.data.shape)}{own_fields}{layout}"

    @property
    def _images_label(self) -> str:
        batch = "" if self.batch == 1 else f" n{self.batch}"
        return f"{self.channels} @{pair_label(self.image)}{batch}"


@dataclass(frozen=True, kw_only=True)
class ScaledImageWorkload(ImageWorkload):
    """Ends with a gain and a shift for each channel of the output, and then an epilogue."""

    epilogue: Epilogue = field(default_factory=Epilogue)

    def __post_init__(self) -> None:
        if self.epilogue.bias:
            raise InputError(f"{self.line_prefix} always has a shift; remove bias from field 'e'")

    @property
    def inputs(self) -> dict[str, Tensor]:
        residual = {"residual": self.output} if self.epilogue.residual else {}
        return {"data": self.data, **residual}

    @property
    def constants(self) -> dict[str, Tensor]:
        return dict.fromkeys(("gain", "shift"), self._tensor(self.output_shape[1]))

    @property
    def base_op(self) -> Self:
        return replace(self, layout=PLAIN, epilogue=Epilogue())

    @property
    def details(self) -> list[str]:
        return [*self.epilogue.details, *super().details]

    def _finished(self, images: np.ndarray, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        gain, shift = (tensors[name].reshape(-1, 1, 1) for name in self.constants)
        return self.epilogue.reference(images * gain + shift, tensors, bias_shape=())


def pair_label(pair: tuple[int, int]) -> str:
    """Returns `8` for a square of that side, and `8x4` for any other pair."""
    return "x".join(map(str, dict.fromkeys(pair)))
