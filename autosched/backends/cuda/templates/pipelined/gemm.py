"""Sees a convolution or a matrix product as `left` [rows, depth] times `right` [depth, columns].

A row of left is a pixel's window, which is gathered tap by tap from a channels-last image. A
matrix is an image of one pixel's width. A group of a convolution is one matrix of a batch.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from autosched.backends.cuda.finish import product_of
from autosched.backends.cuda.templates.pipelined.instructions import MMA_INSTRUCTIONS, Mma
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.matmul import BatchMatmul, Matmul
from autosched.workloads.sizes import round_up
from autosched.workloads.tensor import CHANNELS_LAST, Tensor

_MASK_BITS = 32  # A row has a bit for each tap of a padded axis.
_FOLDED_SHARE = 0.75  # Folding copies more, so it must shorten the sum to this share.


@dataclass(frozen=True)
class Gemm:
    workload: Workload

    @property
    def mma(self) -> Mma:
        return MMA_INSTRUCTIONS[self.workload.dtype]

    @cached_property
    def product(self) -> Conv2d | Matmul:
        return product_of(self.workload)

    @cached_property
    def conv(self) -> Conv2d:
        """Returns one matrix of the batch, as a convolution."""
        product = self.product
        if isinstance(product, Matmul):
            return Conv2d(1, product.depth, (product.rows, 1), product.columns, (1, 1))
        return replace(
            product, channels=product.group_channels, filters=product.group_filters, groups=1
        )

    @property
    def batch(self) -> int:
        return self.product.batch if isinstance(self.product, Matmul) else self.product.groups

    @property
    def rows(self) -> int:
        return self.conv.batch * math.prod(self.conv.out_image)

    @property
    def columns(self) -> int:
        return self.conv.filters

    @property
    def depth(self) -> int:
        """Returns the terms of a sum, with the zeros that make each tap whole chunks."""
        return math.prod(self.gathered.kernel) * self.gathered.channels

    @property
    def folds(self) -> bool:
        """Tells whether a copy of the data lays a window's whole width out as one tap."""
        channels, width, chunk = self.conv.channels, self.conv.kernel[1], self.mma.chunk
        apart = width * round_up(channels, chunk)
        return width == 1 or round_up(width * channels, chunk) <= _FOLDED_SHARE * apart

    @cached_property
    def copies_left(self) -> bool:
        """Tells whether the data must first be copied into whole chunks of the right type."""
        data, conv = self.workload.inputs["data"], self.conv
        padded_taps = sum(conv.kernel[axis] for axis in (0, 1) if any(conv.padding[axis::2]))
        return (
            data.dtype != self.mma.left
            or not self.has_channels_last(data)
            or conv.channels % self.mma.chunk > 0
            or padded_taps > _MASK_BITS
        )

    @cached_property
    def gathered(self) -> Conv2d:
        """Returns the convolution of the image that the main loop reads. A copy is padded."""
        conv = self.conv
        if not self.copies_left:
            return conv
        conv = replace(conv, image=conv.padded_image, padding=(0, 0, 0, 0))
        if self.folds:
            conv = replace(
                conv,
                channels=conv.channels * conv.kernel[1],
                image=(conv.image[0], conv.out_image[1]),
                kernel=(conv.kernel[0], 1),
                stride=(conv.stride[0], 1),
            )
        return replace(conv, channels=round_up(conv.channels, self.mma.chunk))

    @property
    def left(self) -> Tensor:
        return Tensor.flat(self.batch * self.gathered.data.size, self.mma.left)

    @property
    def left_strides(self) -> tuple[int, int]:
        """Returns the elements from one matrix to the next, and from one pixel to the next."""
        image = self.gathered
        if isinstance(self.product, Conv2d) and not self.copies_left:
            return image.channels, self.product.channels
        return image.data.size, image.channels

    @property
    def transposes_right(self) -> bool:
        """Tells whether right is read where it lies. `ldmatrix` transposes only 16-bit elements."""
        return (
            isinstance(self.product, BatchMatmul)
            and self.workload.inputs["weights"].dtype == self.mma.right
            and self.mma.right.itemsize == 2
            and self.columns % self.mma.chunk == 0
        )

    @property
    def copies_right(self) -> bool:
        return isinstance(self.product, BatchMatmul) and not self.transposes_right

    def has_channels_last(self, tensor: Tensor) -> bool:
        if isinstance(self.product, Matmul):
            return True
        return tensor.layout == CHANNELS_LAST or math.prod(tensor.shape[2:]) == 1
