"""Copies windows of an image side by side, in the type that an instruction multiplies."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from tvm import tirx

from autosched.backends.cpu.conversions import from_float32, to_float32
from autosched.backends.cpu.dot_instructions import DotInstruction
from autosched.backends.cpu.emitter import Buffer, Emitter, Expr, cast, index, load, splat
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.elements import SIGNED_SHIFT
from autosched.workloads.low_precision import LowPrecision
from autosched.workloads.tensor import FLOAT32, INT8, INT16, INT32, UINT8, DType


def shift_for(dtype: DType) -> int:
    """Returns what is taken off a byte that becomes this type.

    Centring keeps 16-bit values small enough for Winograd's transforms.
    """
    return SIGNED_SHIFT if dtype in (INT8, INT16) else 0


@dataclass(frozen=True, kw_only=True)
class Windows:
    """Describes the windows of images that are NHWC. A copy of one is [row][column][channel]."""

    image: tuple[int, int]
    grid: tuple[int, int]  # The windows down and across an image.
    kernel: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    corner: tuple[int, ...]  # The padding at the top and on the left.
    all_channels: int
    channels: int  # So many of them are copied.
    tap_length: int  # Zeros pad each tap to this length.
    length: int  # Zeros pad the whole copy to this length.
    source: DType
    target: DType
    vector_bytes: int

    @classmethod
    def of(cls, conv: Conv2d, workload: LowPrecision, dot: DotInstruction, *, length: int) -> Self:
        """Returns the convolution's own windows, with their taps end to end."""
        return cls(
            image=conv.image,
            grid=conv.out_image,
            kernel=conv.kernel,
            stride=conv.stride,
            dilation=conv.dilation,
            corner=conv.padding[:2],
            all_channels=conv.channels,
            channels=conv.group_channels,
            tap_length=conv.group_channels,
            length=length,
            source=workload.inputs["data"].dtype,
            target=dot.broadcast,
            vector_bytes=dot.lanes * dot.sums.itemsize,
        )

    @property
    def are_pixels(self) -> bool:
        """Tells whether each window is the pixel of its own number."""
        single = self.kernel == self.stride == (1, 1)
        return single and self.grid == self.image

    @property
    def stay_inside(self) -> bool:
        axes = zip(self.grid, self.stride, self.kernel, self.dilation, self.image, strict=True)
        fit = ((n - 1) * step + (taps - 1) * gap < size for n, step, taps, gap, size in axes)
        return not any(self.corner) and all(fit)


class WindowCopier:
    def __init__(self, code: Emitter, windows: Windows, data: Buffer, zero_point: Expr) -> None:
        """Takes the float32 `zero_point`, which is the value of what lies outside the image."""
        self._code = code
        self._windows = windows
        self._data = data
        self._outside = code.constant(0, 1, windows.target)
        if windows.source == UINT8:
            shifted = cast(zero_point, INT32, 1) - shift_for(windows.target)
            self._outside = code.let(cast(shifted, windows.target, 1))

    def copy(self, number: Expr, first_channel: Expr, target: Buffer, origin: Expr) -> None:
        """Copies the window of this number, which counts over all images."""
        code, windows = self._code, self._windows
        if windows.are_pixels:
            self._copy_inside(number * windows.all_channels + first_channel, target, origin)
        else:
            self._copy_placed(number, first_channel, target, origin)
        taps = math.prod(windows.kernel)
        zero = code.constant(0, 1, windows.target)
        if spare := windows.tap_length - windows.channels:
            with code.loop(taps) as tap:
                self._fill(
                    target, origin + tap * windows.tap_length + windows.channels, spare, zero
                )
        used = taps * windows.tap_length
        self._fill(target, origin + used, windows.length - used, zero)

    def _copy_placed(self, number: Expr, first_channel: Expr, target: Buffer, origin: Expr) -> None:
        code, windows = self._code, self._windows
        height, width = windows.image
        rest, column = code.divmod(number, windows.grid[1])
        image, row = code.divmod(rest, windows.grid[0])
        top = code.let(index(row * windows.stride[0] - windows.corner[0]))
        left = code.let(index(column * windows.stride[1] - windows.corner[1]))
        pixel = (image * height + top) * width + left
        start = code.let(pixel * windows.all_channels + first_channel)
        if windows.stay_inside:
            self._copy_inside(start, target, origin)
            return
        rows, columns = (
            (n - 1) * gap for n, gap in zip(windows.kernel, windows.dilation, strict=True)
        )
        inside = code.let(
            tirx.all(top >= 0, top + rows < height, left >= 0, left + columns < width)
        )
        with code.when(inside):
            self._copy_inside(start, target, origin)
        with (
            code.when(tirx.Not(inside)),
            code.loop(code.opaque(windows.kernel[0])) as i,
            code.loop(code.opaque(windows.kernel[1])) as j,
        ):
            y, x = top + i * windows.dilation[0], left + j * windows.dilation[1]
            in_image = code.let(tirx.all(y >= 0, y < height, x >= 0, x < width))
            source, place = self._tap(i, j)
            with code.when(in_image):
                self._copy_run(start + source, target, origin + place, windows.channels)
            with code.when(tirx.Not(in_image)):
                self._fill(target, origin + place, windows.channels, self._outside)

    def _copy_inside(self, start: Expr, target: Buffer, origin: Expr) -> None:
        code, windows = self._code, self._windows
        rows, columns = windows.kernel
        joins_up = windows.dilation[1] == 1 and (
            windows.all_channels == windows.channels == windows.tap_length
        )
        runs, length = (1, columns * windows.channels) if joins_up else (columns, windows.channels)
        with code.loop(rows) as i, code.loop(runs) as j:
            source, place = self._tap(i, j)
            self._copy_run(start + source, target, origin + place, length)

    def _tap(self, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        """Returns a tap's distance from the start of its window, in the source and in the copy."""
        windows = self._windows
        pixels = row * (windows.dilation[0] * windows.image[1]) + column * windows.dilation[1]
        place = (row * windows.kernel[1] + column) * windows.tap_length
        return pixels * windows.all_channels, place

    def _copy_run(self, source: Expr, target: Buffer, place: Expr, length: int) -> None:
        for at, lanes in self._vectors(length):
            values = self._converted(load(self._data, source + at, lanes), lanes)
            self._code.store(target, place + at, values, lanes)

    def _fill(self, target: Buffer, place: Expr, length: int, value: Expr) -> None:
        for at, lanes in self._vectors(length):
            self._code.store(target, place + at, splat(value, lanes), lanes)

    def _vectors(self, length: int) -> Iterator[tuple[Expr, int]]:
        """Covers a length with vectors whose width is a power of two, which move in one piece."""
        widest = self._windows.vector_bytes // self._windows.target.itemsize
        return self._code.vectors(length, min(widest, 2 ** max(0, length.bit_length() - 1)))

    def _converted(self, values: Expr, lanes: int) -> Expr:
        code, source, target = self._code, self._windows.source, self._windows.target
        if source == target:
            return values
        if target == INT16:
            return cast(values, INT16, lanes) - code.constant(SIGNED_SHIFT, lanes, INT16)
        if target == INT8:
            return cast(values ^ code.constant(SIGNED_SHIFT, lanes, UINT8), INT8, lanes)
        if target == FLOAT32:
            return to_float32(code, values, source, lanes)
        return from_float32(code, values, target, lanes)
