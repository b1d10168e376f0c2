"""Reads the activations of a recurrent layer from its attributes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tvm.relax import op

from autosched.graph.onnx.converters.node import Node, like

Activation = Callable[[Any], Any]


def _affine(x: Any, alpha: float, beta: float) -> Any:
    return op.add(op.multiply(x, like(alpha, x)), like(beta, x))


def _elu(x: Any, alpha: float) -> Any:
    below = op.subtract(op.exp(op.minimum(x, like(0, x))), like(1, x))
    return op.add(op.nn.relu(x), op.multiply(below, like(alpha, x)))


def _hard_sigmoid(x: Any, alpha: float, beta: float) -> Any:
    return op.clip(_affine(x, alpha, beta), 0.0, 1.0)


def _scaled_tanh(x: Any, alpha: float, beta: float) -> Any:
    return op.multiply(op.tanh(op.multiply(x, like(beta, x))), like(alpha, x))


def _softplus(x: Any) -> Any:
    """Takes the exponential of a negative number, which cannot overflow."""
    return op.add(op.nn.relu(x), op.log(op.add(op.exp(op.negative(op.abs(x))), like(1, x))))


def _softsign(x: Any) -> Any:
    return op.divide(x, op.add(op.abs(x), like(1, x)))


def _thresholded_relu(x: Any, alpha: float) -> Any:
    return op.where(op.greater(x, like(alpha, x)), x, like(0, x))


# Each has the defaults of the parameters that it takes. ONNX gives None no default.
_FUNCTIONS: dict[str, tuple[Callable[..., Any], dict[str, float | None]]] = {
    "affine": (_affine, {"alpha": None, "beta": None}),
    "elu": (_elu, {"alpha": 1.0}),
    "hardsigmoid": (_hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "leakyrelu": (op.nn.leakyrelu, {"alpha": 0.01}),
    "relu": (op.nn.relu, {}),
    "scaledtanh": (_scaled_tanh, {"alpha": None, "beta": None}),
    "sigmoid": (op.sigmoid, {}),
    "softplus": (_softplus, {}),
    "softsign": (_softsign, {}),
    "tanh": (op.tanh, {}),
    "thresholdedrelu": (_thresholded_relu, {"alpha": None}),
}


def activations_of(node: Node, defaults: Sequence[str]) -> list[Activation]:
    """Returns the layer's activations. Each takes the next alpha and beta, if it has any."""
    given = [name.decode().lower() for name in node.attributes.get("activations", ())]
    unused = {key: list(node.attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    activations: list[Activation] = []
    for name in given or defaults:
        if name not in _FUNCTIONS:
            raise ValueError(f"it uses the activation {name}")
        function, usual = _FUNCTIONS[name]
        settings = {key: unused[key].pop(0) if unused[key] else usual[key] for key in usual}
        if missing := [key for key, value in settings.items() if value is None]:
            raise ValueError(f"its activation {name} has no activation_{missing[0]}")
        activations.append(partial(function, **settings))
    return activations
