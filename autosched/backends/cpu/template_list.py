"""Lists the CPU's templates. The first that serves a workload gives its default schedule."""

from autosched.backends.cpu.templates.direct.space import DirectConv2d
from autosched.backends.cpu.templates.images.space import (
    StreamedDepthToSpace,
    StreamedGroupNorm,
    StreamedResize,
)
from autosched.backends.cpu.templates.low_precision.attention.space import PanelAttention
from autosched.backends.cpu.templates.low_precision.product.space import PanelMatmul, PanelProduct
from autosched.backends.cpu.templates.low_precision.strassen.space import (
    DenseStrassen,
    PanelStrassen,
)
from autosched.backends.cpu.templates.low_precision.window.space import ChannelsLastWindow
from autosched.backends.cpu.templates.low_precision.winograd.space import PanelWinograd
from autosched.backends.cpu.templates.matmul.space import TiledMatmul
from autosched.backends.cpu.templates.pointwise.space import PointwiseConv2d
from autosched.backends.cpu.templates.sketches.products import ProductSketches
from autosched.backends.cpu.templates.sketches.space import CpuRule, CpuSketches
from autosched.backends.cpu.templates.streams.space import (
    StreamedByteRange,
    StreamedConcat,
    StreamedElementwise,
    StreamedReduction,
    StreamedRowNorm,
)
from autosched.backends.cpu.templates.transposed import (
    TransposedConv2d,
    TransposedDepthwise,
    TransposedMatmul,
    TransposedPanels,
)
from autosched.backends.cpu.templates.window.space import SlidingWindow
from autosched.backends.cpu.templates.winograd.space import WinogradConv2d
from autosched.spaces.space import Space

TEMPLATES: list[type[Space]] = [
    DirectConv2d,
    WinogradConv2d,
    PointwiseConv2d,
    TiledMatmul,
    PanelMatmul,
    DenseStrassen,
    SlidingWindow,
    StreamedElementwise,
    StreamedReduction,
    StreamedConcat,
    StreamedByteRange,
    StreamedRowNorm,
    StreamedGroupNorm,
    StreamedResize,
    StreamedDepthToSpace,
    PanelProduct,
    PanelWinograd,
    PanelStrassen,
    ChannelsLastWindow,
    PanelAttention,
    TransposedConv2d,
    TransposedDepthwise,
    TransposedMatmul,
    TransposedPanels,
    ProductSketches,
    CpuSketches,
    CpuRule,
]
