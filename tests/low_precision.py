"""Holds the generators of INT8 and BF16 workloads that the tests share."""

import math
from dataclasses import replace

from hypothesis import strategies as st

from autosched.workloads.attention import MASK_KINDS, STORED, Attention, Bfloat16Attention, Mask
from autosched.workloads.byte_range import ByteRange
from autosched.workloads.concat import Concat
from autosched.workloads.elements import TYPE_WORDS
from autosched.workloads.elementwise import Elementwise, View
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.half_precision import Bfloat16
from autosched.workloads.matmul import BatchMatmul, Dense
from autosched.workloads.pool2d import POOLINGS, Pool2d
from autosched.workloads.post_ops import RELU, activation_of
from autosched.workloads.quantized import Quantized
from autosched.workloads.tensor import CHANNELS_LAST, FLOAT16, FLOAT32, PLAIN
from tests.support import convolutions, winograd_convolutions

# Each pair is the bits of a float32, and those of the BF16 that it rounds to.
BFLOAT16_ROUNDINGS = [
    (0x3F808000, 0x3F80),  # A tie, down to even.
    (0x3F818000, 0x3F82),  # A tie, up to even.
    (0xBF818000, 0xBF82),
    (0x3F808001, 0x3F81),
    (0x3F817FFF, 0x3F81),
    (0x7F7FFFFF, 0x7F80),  # The largest float32 overflows.
    (0x7F800000, 0x7F80),
    (0xFF800000, 0xFF80),
    (0x7F800001, 0x7FC0),  # Dropping this NaN's last bits would leave an infinity.
    (0x7FFFFFFF, 0x7FC0),
    (0xFFFFFFFF, 0x7FC0),
]

TYPES = st.sampled_from([dtype for dtype in TYPE_WORDS if dtype != FLOAT16])
_CHANNELS = st.sampled_from([1, 2, 3, 7, 8, 13, 16, 31, 33, 64, 67, 130])
_LAYOUTS = st.tuples(*[st.sampled_from([CHANNELS_LAST, PLAIN])] * 2)
_EPILOGUES = st.builds(
    Epilogue.of,
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, RELU, activation_of("clip", -0.25, 0.5)]),
)
_FORMULAS = [
    (1, ()),
    (1, (("neg", (0,)),)),
    (2, (("add", (0, 1)),)),
    (2, (("max", (0, 1)),)),
    (3, (("sub", (0, 1)), ("mul", (3, 2)))),
    (3, (("div", (0, 1)), ("round", (3,)), ("add", (4, 2)), ("saturate", (5,)))),
]


@st.composite
def depthwise_convolutions(draw):
    channels = draw(_CHANNELS.filter(lambda count: count > 1))
    return replace(draw(convolutions()), channels=channels, filters=channels, groups=channels)


@st.composite
def pools(draw):
    def pair(most):
        return draw(st.tuples(st.integers(1, most), st.integers(1, most)))

    kernel, dilation = draw(st.sampled_from([(2, 2), (3, 3), (1, 4), (5, 9)])), pair(2)
    axes = zip(pair(20), kernel, dilation, strict=True)
    return Pool2d(
        draw(st.sampled_from(POOLINGS)),
        batch=draw(st.integers(1, 2)),
        channels=draw(_CHANNELS),
        image=tuple(max(size, gap, (taps - 1) * gap + 1) for size, taps, gap in axes),
        kernel=kernel,
        stride=pair(3),
        dilation=dilation,
        padding=tuple(draw(st.integers(0, taps - 1)) for taps in 2 * kernel),
    )


def dense_layers(rows=(1, 40), depth=(1, 300), columns=(1, 2, 7, 16, 33, 70)):
    sizes = st.integers(*rows), st.integers(*depth), st.sampled_from(columns)
    return st.builds(Dense, st.just(1), *sizes, _EPILOGUES)


def batched_products():
    sizes = st.integers(1, 3), st.integers(1, 40), st.integers(1, 70), st.integers(1, 70)
    return st.builds(BatchMatmul, *sizes, _EPILOGUES.map(lambda epilogue: epilogue.after_bias))


def strassen_layers():
    return dense_layers(rows=(24, 70), depth=(128, 330), columns=(64, 66, 128, 132, 148))


def strided_winograd_convolutions():
    return winograd_convolutions().map(lambda conv: replace(conv, stride=(2, 2)))


def operations():
    return st.one_of(
        convolutions(),
        winograd_convolutions(),
        strided_winograd_convolutions(),
        depthwise_convolutions(),
        pools(),
        dense_layers(),
        strassen_layers(),
    )


@st.composite
def _in_any_layout(draw, kinds):
    operation = draw(kinds)
    return operation if isinstance(operation, Dense) else replace(operation, layouts=draw(_LAYOUTS))


def _some_of(draw, names):
    return frozenset(name for name in names if draw(st.booleans()))


@st.composite
def quantized(draw, kinds=None):
    operation = draw(_in_any_layout(operations() if kinds is None else kinds))
    if isinstance(operation, Pool2d):
        floats = _some_of(draw, [] if operation.function == "max" else ["output"])
        return Quantized(operation=operation, float_tensors=floats)
    return Quantized(
        operation=operation,
        float_tensors=_some_of(draw, [*operation.inputs, "output"]) - {"data"},
        asymmetric=draw(st.sampled_from([False, False, True])),
        requantized=draw(st.booleans()),
    )


@st.composite
def bfloat16(draw):
    operation = draw(_in_any_layout(operations()) | batched_products())
    floats = _some_of(draw, [*operation.inputs, "output"])
    return Bfloat16(operation=operation, float_tensors=floats)


@st.composite
def attentions(draw):
    """Draws heads that lie side by side or apart, and that may share their keys and masks."""
    heads = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    depth, length, columns = (draw(st.sampled_from([1, 2, 7, 16, 33, 64, 85])) for _ in range(3))
    kind = draw(st.sampled_from([Bfloat16Attention, Attention]))
    rows = draw(st.integers(1, 40))
    plain = kind(heads=heads, rows=rows, depth=depth, length=length, value_columns=columns)

    def view(name, dtype, shareable):
        *extents, covered = plain.shape_of(name)
        strides = [0, 0, 0]
        for axis in draw(st.permutations(range(3))):
            if axis not in shareable or draw(st.booleans()):
                strides[axis], covered = covered, covered * extents[axis]
        return View(covered, 0, tuple(strides), dtype)

    types = st.sampled_from([kind.dtype, FLOAT32])
    views = [view(n, draw(types), [1] if n in ("keys", "values") else []) for n in STORED]
    kinds = draw(st.lists(st.sampled_from(MASK_KINDS), max_size=2))
    masks = [Mask(each, view("mask", FLOAT32, range(3))) for each in kinds]
    return replace(plain, views=tuple(views), masks=tuple(masks), clears_nan=draw(st.booleans()))


@st.composite
def typed_formulas(draw):
    """Draws views that are in order, transposed or of one element. Some shapes are thin."""
    shape = (
        draw(st.integers(1, 3)),
        draw(st.sampled_from([1, 5, 64, 77, 131])),
        draw(st.sampled_from([1, 2, 3, 4, 9, 40])),
    )
    _, rows, columns = shape
    walks = [(rows * columns, 1, rows), (rows * columns, columns, 1), (0, 0, 0)]
    count, steps = draw(st.sampled_from(_FORMULAS))
    views = [
        View(math.prod(shape), 0, draw(st.sampled_from(walks)), draw(TYPES)) for _ in range(count)
    ]
    return Elementwise(shape, tuple(views), steps, draw(TYPES))


def typed_concats():
    widths = st.lists(st.integers(1, 150), min_size=1, max_size=4).map(tuple)
    return st.builds(Concat, st.integers(1, 9), widths, TYPES)


def workloads():
    ranges = st.builds(ByteRange, st.integers(1, 3000))
    return quantized() | bfloat16() | attentions() | typed_formulas() | typed_concats() | ranges
