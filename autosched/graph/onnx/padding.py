"""Spells out the padding of an ONNX window."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any


def explicit_padding(
    attributes: Mapping[str, Any], sizes: Sequence[int], kernel: Sequence[int]
) -> list[int]:
    """Returns what `auto_pad` or `pads` comes to, in the order of `pads`."""
    mode = attributes.get("auto_pad", b"NOTSET")
    no_padding = [0] * 2 * len(sizes)
    if mode == b"VALID":
        return no_padding
    if not mode.startswith(b"SAME"):
        return list(attributes.get("pads", no_padding))
    steps, gaps = (attributes.get(name, [1] * len(sizes)) for name in ("strides", "dilations"))
    totals = [
        max(0, (taps - 1) * gap - _past_last_step(size, step))
        for size, taps, step, gap in zip(sizes, kernel, steps, gaps, strict=True)
    ]
    less = [total // 2 for total in totals]
    more = [total - total // 2 for total in totals]
    return less + more if mode == b"SAME_UPPER" else more + less


def _past_last_step(size: Any, step: int) -> int:
    """Returns how many elements follow the last one that a window starts at."""
    if step == 1:
        return 0
    if not isinstance(size, Integral):
        raise ValueError("its auto_pad depends on a size with a range, so it needs explicit pads")
    return (int(size) - 1) % step
