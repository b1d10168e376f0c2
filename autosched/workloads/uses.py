"""Describes how a model's graph, as it is written, uses its convolutions and matrix products.

Another compiler looks kernels up by this, and not by the way that we fuse them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.matmul import Dense
from autosched.workloads.post_ops import RELU


class Use(StrEnum):
    PLAIN = "plain"
    RELU = "Relu(Conv)"
    BIAS_RELU = "Relu(Conv + a bias)"
    TENSOR_RELU = "Relu(Conv + a whole tensor)"
    SECOND_RELU = "Relu(x + Conv)"
    TRANSPOSED = "a Gemm with transA or transB"


@dataclass(frozen=True)
class Product:
    workload: Workload | None  # It has no epilogue, and is None if the sizes cannot be inferred.
    use: Use


@dataclass(frozen=True)
class ModelGraph:
    path: str
    dimensions: Mapping[str, int]  # The sizes that its named dimensions were given.
    products: Mapping[Product, int]  # The values count layers.
    listed: frozenset[Workload]  # The kernels that were listed for it, without their epilogues.


def product_of(workload: Workload) -> Product:
    """Returns the use that a kernel list line implies, for a list whose graph is not known."""
    use = Use.PLAIN
    if isinstance(workload, Conv2d) and workload.epilogue.activation == RELU:
        uses = {
            (False, False): Use.RELU,
            (True, False): Use.BIAS_RELU,
            (False, True): Use.TENSOR_RELU,
        }
        use = uses.get((workload.epilogue.bias, workload.epilogue.residual), Use.PLAIN)
    return Product(workload.base_op, use)


def nnfusion_can_name(workload: Workload) -> bool:
    """Tells whether NNFusion has an identifier for the workload.

    Its identifiers have no room for groups, trailing padding or a batch of matrices.
    """
    if isinstance(workload, Conv2d):
        return workload.groups == 1 and workload.padding[:2] == workload.padding[2:]
    return isinstance(workload, Dense)
