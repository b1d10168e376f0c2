"""Describes a stage's two windows as a convolution or a pool states them."""

from collections.abc import Sequence
from typing import Any

from autosched.workloads.expression.terms import Stage
from autosched.workloads.expression.windows import Window


def window_fields(windows: Sequence[Window], image: Sequence[int], stage: Stage) -> dict[str, Any]:
    """Returns the fields of `Windowed` that follow from the rows' and the columns' windows."""
    kernel = tuple(stage.axes[window.tap] if window.tap else 1 for window in windows)
    ends = map(_trailing_padding, windows, image, kernel)
    return {
        "image": tuple(image),
        "kernel": kernel,
        "stride": tuple(window.stride for window in windows),
        "dilation": tuple(window.dilation for window in windows),
        "padding": (*(window.padding[0] for window in windows), *ends),
    }


def _trailing_padding(window: Window, size: int, taps: int) -> int:
    """Pads both ends alike where that gives the same results, as the model and the library do."""
    leading, trailing = window.padding
    room = size + leading - window.dilation * (taps - 1) - 1
    is_same = (room + leading) // window.stride == (room + trailing) // window.stride
    return leading if is_same else trailing
