"""Defines the steps that an epilogue can hold. A new activation is one row of ACTIVATIONS.

Its row gives every product its kernel list field, its reference, its CPU and CUDA code, its
vendor library call, and its fusion in a model.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from autosched.workloads.formula import Formula, apply


@dataclass(frozen=True)
class Definition:
    # It takes the value so far, and then the parameters. A string stands for the tensor of that
    # name, and a float for itself.
    formula: Callable[..., Formula]
    parameters: tuple[str, ...] = ()  # Their names, for messages.
    accepts: Callable[..., bool] = lambda *values: all(map(math.isfinite, values))
    onnx_op: str | None = None  # It takes the parameters as inputs, and ONNX Runtime fuses it.
    # Models spell some in many ways. Any formula of these functions and arithmetic that has the
    # same values is then taken for it.
    spelled_with: tuple[str, ...] = ()


def _clipped(x: Formula, low: Formula, high: Formula) -> Formula:
    floored = x if low == -math.inf else apply("max", x, low)
    return floored if high == math.inf else apply("min", floored, high)


def _gelu(x: Formula) -> Formula:
    gate = apply("add", apply("erf", apply("mul", x, math.sqrt(0.5))), 1.0)
    return apply("mul", apply("mul", x, 0.5), gate)


def _gelu_by_tanh(x: Formula) -> Formula:
    """Spells it with a sigmoid, since 1 + tanh(u) is 2 * sigmoid(2 * u)."""
    slope = 2 * math.sqrt(2 / math.pi)
    factor = apply("add", apply("mul", apply("mul", x, x), slope * 0.044715), slope)
    return apply("mul", x, apply("sigmoid", apply("mul", x, factor)))


def _hard_swish(x: Formula) -> Formula:
    return apply("mul", x, _clipped(apply("add", apply("mul", x, 1 / 6), 0.5), 0.0, 1.0))


# Name each as torch.nn.functional does, and spell its formula as graph/operators.py does.
ACTIVATIONS = {
    "relu": Definition(lambda x: apply("max", x, 0.0), onnx_op="Relu"),
    "clip": Definition(_clipped, ("LOW", "HIGH"), accepts=operator.lt, onnx_op="Clip"),
    "gelu": Definition(_gelu, spelled_with=("erf",)),
    "gelu_tanh": Definition(_gelu_by_tanh, spelled_with=("tanh", "sigmoid")),
    "silu": Definition(lambda x: apply("mul", x, apply("sigmoid", x)), spelled_with=("sigmoid",)),
    "hardswish": Definition(_hard_swish, spelled_with=("max", "min")),
}
_ADDITIONS = {
    "bias": Definition(lambda x: apply("add", x, "bias")),
    "add": Definition(lambda x: apply("add", x, "residual")),
}


@dataclass(frozen=True)
class PostOp:
    name: str
    parameters: tuple[float, ...] = ()

    @property
    def definition(self) -> Definition:
        return _ADDITIONS.get(self.name) or ACTIVATIONS[self.name]

    @property
    def bounds(self) -> tuple[float, ...] | None:
        """Returns the least and the greatest result of a step that only clips."""
        return {"relu": (0.0, math.inf), "clip": self.parameters}.get(self.name)

    def applied_to(self, value: Formula) -> Formula:
        return self.definition.formula(value, *self.parameters)


BIAS = PostOp("bias")
RESIDUAL = PostOp("add")
RELU = PostOp("relu")


def activation_of(name: str, *parameters: float) -> PostOp | None:
    """Returns the activation in its one spelling, or None if the table has no such one."""
    definition = ACTIVATIONS.get(name)
    if definition is None or len(parameters) != len(definition.parameters):
        return None
    if not definition.accepts(*parameters):
        return None
    # Adding zero gives -0.0 and 0.0 one spelling.
    activation = PostOp(name, tuple(float(value) + 0.0 for value in parameters))
    return RELU if activation.bounds == RELU.bounds else activation
