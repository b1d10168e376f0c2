"""Splits a fused kernel in two: the product with its bias, and the rest of the epilogue."""

from dataclasses import replace
from typing import NamedTuple

from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.elementwise import Elementwise, View
from autosched.workloads.epilogue import SUM
from autosched.workloads.formula import as_steps, leaves
from autosched.workloads.matmul import Matmul


class Unfused(NamedTuple):
    product: Workload
    tail: Elementwise  # It takes the product, then any residual, and then the constants.
    constants: list[float]


def unfused(workload: Workload) -> Unfused | None:
    # One stand-in's timing cannot settle the fusion for a whole range.
    if not isinstance(workload, Conv2d | Matmul) or workload.any_rows:
        return None
    rest = workload.epilogue.after_bias
    tensors = [SUM, *rest.operands]
    constants = [leaf for leaf in dict.fromkeys(leaves(rest.formula)) if leaf not in tensors]
    steps = as_steps(rest.formula, [*tensors, *constants])
    if not steps:
        return None
    size = workload.output.size
    whole = View(size, offset=0, strides=(1,))
    scalar = View(1, offset=0, strides=(0,))
    views = [whole] * len(tensors) + [scalar] * len(constants)
    product = replace(workload, epilogue=workload.epilogue.only_bias)
    return Unfused(product, Elementwise((size,), tuple(views), steps), constants)
