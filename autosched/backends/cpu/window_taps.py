"""Cuts a sliding window at the borders of its image."""

from autosched.backends.cpu.emitter import Emitter, Expr, larger, smaller
from autosched.workloads.window import Windowed


def taps_inside(code: Emitter, window: Windowed, axis: int, position: Expr) -> tuple[Expr, Expr]:
    """Returns the count and the first of the window's rows or columns inside the image."""
    gap = window.dilation[axis]
    before = window.padding[axis] - position * window.stride[axis]
    first, _ = code.divmod(larger(0, before + (gap - 1)), gap)
    end, _ = code.divmod(larger(0, before + (window.image[axis] + gap - 1)), gap)
    return code.let(larger(0, smaller(end, window.kernel[axis]) - first)), code.let(first)
