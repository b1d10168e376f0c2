"""Lists the GPU's templates. The first that serves a workload gives its default schedule."""

from autosched.backends.cuda.templates.depthwise import NarrowDepthwise
from autosched.backends.cuda.templates.pipelined.space import Pipelined, PipelinedTf32
from autosched.backends.cuda.templates.sketches.space import CudaRule, CudaSketches
from autosched.backends.cuda.templates.streams.space import PerElement, TeamReduction
from autosched.backends.cuda.templates.tensor_core.space import TensorCores
from autosched.backends.cuda.templates.tiled.space import (
    TiledBatchMatmul,
    TiledConv2d,
    TiledDense,
    TiledDepthwise,
)
from autosched.backends.cuda.templates.winograd import WinogradF2, WinogradF4
from autosched.spaces.space import Space

TEMPLATES: list[type[Space]] = [
    TiledConv2d,
    TiledDepthwise,
    TiledDense,
    TiledBatchMatmul,
    WinogradF2,
    WinogradF4,
    TensorCores,
    PipelinedTf32,
    Pipelined,
    NarrowDepthwise,
    PerElement,
    TeamReduction,
    CudaSketches,
    CudaRule,
]
