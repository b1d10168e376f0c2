"""A fused kernel as two: the product with its bias, and the rest of the epilogue."""

import math
from dataclasses import replace

import numpy as np

from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.elementwise import Elementwise, View
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.formula import Step
from autosched.workloads.matmul import Matmul


def unfused(workload: Workload) -> tuple[Workload, Elementwise, list[np.ndarray]] | None:
    """The tail takes the product, then any residual, then the bounds that are returned with it."""
    if not isinstance(workload, Conv2d | Matmul):
        return None
    epilogue, size = workload.epilogue, workload.output.size
    limits = zip(("max", "min"), epilogue.clip or (), strict=False)
    bounds = {name: np.array([x], workload.dtype.name) for name, x in limits if math.isfinite(x)}
    functions = ["add"] * epilogue.residual + list(bounds)
    if not functions:
        return None
    views = [View(size, 0, (1,))] * (1 + epilogue.residual) + [View(1, 0, (0,))] * len(bounds)
    steps: list[Step] = []
    for operand, function in enumerate(functions, start=1):
        steps.append((function, (len(views) + len(steps) - 1 if steps else 0, operand)))
    tail = Elementwise((size,), tuple(views), tuple(steps))
    return replace(workload, epilogue=Epilogue(epilogue.bias)), tail, list(bounds.values())
