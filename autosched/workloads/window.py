"""Holds what convolution and pooling share: a window that slides over padded images."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from autosched.errors import InputError
from autosched.workloads.base import Workload
from autosched.workloads.fields import Fields, join
from autosched.workloads.tensor import BLOCKED, CHANNELS_LAST, PLAIN, Tensor

LAYOUT_MARKS = {PLAIN: "p", BLOCKED: "b", CHANNELS_LAST: "c"}


def read_layouts(fields: Fields, other: str) -> tuple[str, str]:
    """Reads the field `l`, in which the input and the output are each plain or in `other`."""
    words = fields.words("l") or [PLAIN, PLAIN]
    if len(words) != 2 or not set(words) <= {PLAIN, other}:
        raise InputError(f"field 'l' should be l+IN_OUT, each one {PLAIN} or {other}")
    return words[0], words[1]


class Windowed(Workload):
    batch: int
    channels: int
    image: tuple[int, int]
    kernel: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    padding: tuple[int, int, int, int]  # Top, left, bottom, right.
    layouts: tuple[str, str]  # The input's layout, and the output's.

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
    def data(self) -> Tensor:
        return self._tensor(self.batch, self.channels, *self.image, layout=self.layouts[0])

    @property
    def output(self) -> Tensor:
        return self._tensor(*self.output_shape, layout=self.layouts[1])

    @property
    def has_library_kernel(self) -> bool:
        return self.is_plain

    @property
    def details(self) -> list[str]:
        """Returns marks for the padding and for any blocked layout.

        Padding that is half of the window on each side gets none.
        """
        axes = zip(self.kernel, self.dilation, strict=True)
        half = tuple((taps - 1) * gap // 2 for taps, gap in axes)
        details = []
        if self.padding != 2 * half:
            sides = self.padding if len(set(self.padding)) > 1 else self.padding[:1]
            details.append("p" + ",".join(map(str, sides)))
        if not self.is_plain:
            details.append(">".join(LAYOUT_MARKS[layout] for layout in self.layouts))
        return details

    @staticmethod
    def _read_window(fields: Fields) -> dict[str, Any]:
        stride = fields.numbers("ws", "SH_SW")
        dilation = fields.numbers("wd", "DH_DW")
        pads = fields.numbers("p", "PH_PW", "TOP_LEFT_BOTTOM_RIGHT", least=0)
        layouts = read_layouts(fields, BLOCKED)
        padding = (*pads[:2], *pads[-2:])
        return {"stride": stride, "dilation": dilation, "padding": padding, "layouts": layouts}

    def _check_window(self) -> None:
        if min(self.out_image) < 1:
            raise InputError(
                f"the {join(self.kernel)} kernel, dilated by {join(self.dilation)}, is larger than "
                f"the padded {join(self.padded_image)} image; correct w, wd or p"
            )

    def _check_output(self, stated: tuple[int, ...]) -> None:
        if stated != self.output_shape:
            raise InputError(
                f"the output shape o+{join(stated)} does not follow from the other fields, "
                f"which give o+{join(self.output_shape)}; correct one or the other"
            )

    @property
    def _window_fields(self) -> str:
        symmetric = self.padding[:2] == self.padding[2:]
        return (
            f"|o+{join(self.output_shape)}|ws+{join(self.stride)}|wd+{join(self.dilation)}"
            f"|p+{join(self.padding[:2] if symmetric else self.padding)}"
        )

    @property
    def _layout_field(self) -> str:
        return "" if self.layouts == (PLAIN, PLAIN) else f"|l+{join(self.layouts)}"

    def _label(self, channels: str, groups: int = 1) -> str:
        height, width = self.image
        parts = [
            f"{self.kernel[0]}x{self.kernel[1]}",
            channels,
            f"@{height}" if height == width else f"@{height}x{width}",
        ]
        marked = {"s": self.stride, "d": self.dilation, "g": (groups,), "n": (self.batch,)}
        for mark, values in marked.items():
            if max(values) > 1:
                parts.append(mark + "x".join(map(str, dict.fromkeys(values))))
        return " ".join(parts)

    @property
    def _onnx_window(self) -> dict[str, Any]:
        return {
            "kernel_shape": self.kernel,
            "strides": self.stride,
            "dilations": self.dilation,
            "pads": self.padding,
        }

    def _taps(self, images: np.ndarray, border: float) -> Iterator[tuple[int, int, np.ndarray]]:
        """Yields each tap's row and column, with the input that it meets at every output pixel."""
        top, left, bottom, right = self.padding
        widths = [(0, 0)] * (images.ndim - 2) + [(top, bottom), (left, right)]
        padded = np.pad(images, widths, constant_values=border)
        out_h, out_w = self.out_image
        for row, column in np.ndindex(*self.kernel):
            rows = slice(row * self.dilation[0], None, self.stride[0])
            columns = slice(column * self.dilation[1], None, self.stride[1])
            yield row, column, padded[..., rows, columns][..., :out_h, :out_w].astype(np.float64)
