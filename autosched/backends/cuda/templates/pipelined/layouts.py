"""Arranges the factors for the main loop: weights ahead of time, and others by a kernel of copies.

Packed, right is [matrix][step][column][term]. Its columns are reordered, so that the sums which a
lane gets from several instructions are those of neighbouring columns.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from autosched.backends.cuda.elements import narrowed, pack_type
from autosched.backends.cuda.source import CudaKernel, typed_kernel
from autosched.backends.cuda.templates.pipelined.blocking import PAIR, Blocking
from autosched.backends.cuda.templates.pipelined.gemm import Gemm
from autosched.backends.cuda.templates.pipelined.instructions import QUAD
from autosched.backends.cuda.text import Text, digits, flat_index, thread_index, total
from autosched.spaces.program import Packing, PackingStep, rounding_to
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.quantized import QUANTIZATION
from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import DType, Tensor

_COPYING_THREADS = 128

# It takes an element's index on each axis, and gives its source and the conditions that it has one.
Locate = Callable[[Text, Sequence[str]], tuple[str, list[str]]]


@dataclass(frozen=True, kw_only=True)
class StepTiles(Packing):
    dtype: DType
    matrices: int
    taps: int
    tap_terms: int  # This and the counts below include the padding.
    columns: int
    step_count: int
    depth: int
    run: int

    @classmethod
    def of(cls, blocking: Blocking) -> Self:
        gemm = blocking.gemm
        return cls(
            dtype=gemm.mma.right,
            matrices=gemm.batch,
            taps=math.prod(gemm.gathered.kernel),
            tap_terms=gemm.gathered.channels,
            columns=blocking.tiles[1] * blocking.columns,
            step_count=blocking.all_steps,
            depth=blocking.depth,
            run=blocking.run,
        )

    @property
    def packed(self) -> Tensor:
        groups = self.columns // (QUAD * self.run)
        shape = self.matrices, self.step_count, groups, self.run // PAIR, QUAD, PAIR, self.depth
        return Tensor(shape, self.dtype)

    def steps(self, shape: tuple[int, ...]) -> list[PackingStep]:
        """Takes a dense layer's weights or a convolution's."""
        is_dense = len(shape) == 2
        filters = shape[1] if is_dense else shape[0] // self.matrices
        tap_terms = math.prod(shape) // (self.matrices * filters * self.taps)
        terms = self.taps * self.tap_terms
        _, _, groups, pairs, *_ = self.packed.shape
        return [
            *rounding_to(self.dtype),
            ("transpose", (1, 0) if is_dense else (0, 2, 3, 1)),
            ("reshape", (self.matrices, filters, self.taps, tap_terms)),
            ("pad", (0, self.columns - filters, 0, self.tap_terms - tap_terms)),
            ("reshape", (self.matrices, self.columns, terms)),
            ("pad", (0, 0, self.step_count * self.depth - terms)),
            ("reshape", (self.matrices, groups, QUAD, pairs, PAIR, self.step_count, self.depth)),
            ("transpose", (0, 5, 1, 3, 2, 4, 6)),
        ]


def right_copy(blocking: Blocking) -> CudaKernel:
    """Returns the kernel that packs the right side of a batched product."""
    gemm, tiles = blocking.gemm, StepTiles.of(blocking)
    source = gemm.workload.inputs["weights"]
    _, depth, columns = source.shape

    def locate(text: Text, index: Sequence[str]) -> tuple[str, list[str]]:
        matrix, step, group, pair, lane, own, term = index
        terms = [(group, QUAD * tiles.run), (lane, tiles.run), (pair, PAIR), (own, 1)]
        text.add(f"const unsigned n = {total(terms)};")
        text.add(f"const unsigned k = {total([(step, tiles.depth), (term, 1)])};")
        return flat_index([matrix, "k", "n"], source.shape), [f"k < {depth}", f"n < {columns}"]

    return _copying_kernel(source, tiles.packed, gemm.mma.chunk, locate, fills_zero_point=False)


def left_copy(gemm: Gemm) -> CudaKernel:
    """Returns the kernel that writes the image of `Gemm.gathered`. Bytes need their zero point."""
    conv, image, product = gemm.conv, gemm.gathered, gemm.product
    source = gemm.workload.inputs["data"]
    folded_taps = conv.kernel[1] if gemm.folds else 1

    def locate(text: Text, index: Sequence[str]) -> tuple[str, list[str]]:
        matrix, batch, row, column, term = index
        tap, channel = digits(term, [folded_taps, conv.channels])
        across = [(column, conv.stride[1] if gemm.folds else 1), (tap, conv.dilation[1])]
        text.add(f"const unsigned y = {total([(row, 1)], -conv.padding[0])};")
        text.add(f"const unsigned x = {total(across, -conv.padding[1])};")
        text.add(f"const unsigned c = {channel};")
        conditions = [f"{term} < {folded_taps * conv.channels}"]
        conditions += (f"{name} < {size}" for name, size in zip("yx", conv.image, strict=True))
        if not isinstance(product, Conv2d):
            extents = [gemm.batch, gemm.rows, conv.channels]
            return flat_index([matrix, "y", "c"], extents), conditions
        axes = [(batch, conv.batch), (matrix, gemm.batch), ("c", conv.channels)]
        pixel_place = 1 if gemm.has_channels_last(source) else len(axes)
        axes[pixel_place:pixel_place] = zip("yx", conv.image, strict=True)
        return flat_index(*zip(*axes, strict=True)), conditions

    copy = Tensor((gemm.batch, image.batch, *image.image, image.channels), gemm.mma.left)
    return _copying_kernel(
        source, copy, gemm.mma.chunk, locate, fills_zero_point=gemm.mma.is_integer
    )


def _copying_kernel(
    source: Tensor, copy: Tensor, chunk: int, locate: Locate, *, fills_zero_point: bool
) -> CudaKernel:
    """Returns a kernel in which each thread writes one chunk."""
    text = Text()
    count = copy.size // chunk
    text.add(f"const auto at = {thread_index(_COPYING_THREADS, count)};")
    text.add(f"if (at >= {count}) return;")
    *index, part = digits("at", [*copy.shape[:-1], copy.shape[-1] // chunk])
    kind = pack_type(text, copy.dtype, chunk)
    text.add(f"{kind} chunk;")
    with text.loop("own", chunk, unrolled=True):
        text.add(f"const unsigned last = {total([(part, chunk), ('own', 1)])};")
        place, conditions = locate(text, [*index, "last"])
        element = f"input0[{place}]"
        if source.dtype != copy.dtype:
            element = narrowed(text, element, copy.dtype)
        padding = "(unsigned char)input1[1]" if fills_zero_point else "0"
        text.add(f"chunk.at[own] = {' && '.join(conditions)} ? {element} : {padding};")
    text.add(f"(({kind}*)output0)[at] = chunk;")
    tensors = [source, QUANTIZATION, copy] if fills_zero_point else [source, copy]
    return typed_kernel(text, tensors, ceil_div(count, _COPYING_THREADS), _COPYING_THREADS)
