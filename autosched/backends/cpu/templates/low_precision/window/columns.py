"""Cuts a row of results into tiles, and tells those at the image's edges from the others."""

from dataclasses import dataclass

from autosched.workloads.sizes import ceil_div
from autosched.workloads.window import Windowed


@dataclass(frozen=True)
class ColumnTiles:
    window: Windowed
    pixels: int

    def input_column(self, column: int, tap: int) -> int:
        window = self.window
        return column * window.stride[1] + tap * window.dilation[1] - window.padding[1]

    @property
    def inner(self) -> range:
        """Returns the first column of each whole tile whose windows lie inside the image."""
        window, pixels = self.window, self.pixels
        first = ceil_div(ceil_div(window.padding[1], window.stride[1]), pixels) * pixels
        room = window.image[1] - 1 - self.input_column(0, window.kernel[1] - 1)
        last_column = min(room // window.stride[1], window.out_image[1] - 1)
        return range(first, last_column - pixels + 2, pixels)

    @property
    def edges(self) -> list[range]:
        """Returns the columns of each other tile."""
        width, inner = self.window.out_image[1], self.inner
        starts = (start for start in range(0, width, self.pixels) if start not in inner)
        return [range(start, min(width, start + self.pixels)) for start in starts]
