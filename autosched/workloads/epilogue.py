"""The elementwise work that is fused onto the end of a kernel."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from autosched.errors import InputError
from autosched.workloads.base import OnnxNode
from autosched.workloads.fields import Fields, join, quote

RELU = (0.0, math.inf)


@dataclass(frozen=True)
class Epilogue:
    """Add a bias, add a residual tensor, clip: each optional, always in this order."""

    bias: bool = False
    residual: bool = False
    clip: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.clip is not None:
            # Adding zero gives -0.0 and 0.0 one spelling.
            object.__setattr__(self, "clip", tuple(float(bound) + 0.0 for bound in self.clip))

    @classmethod
    def from_fields(cls, fields: Fields) -> "Epilogue":
        words = fields.words("e")
        problem = InputError(
            f"field {quote('e+' + join(words))} should list, in this order, any of: "
            "bias, add, and relu or clip_LOW_HIGH"
        )
        bias = words[:1] == ["bias"]
        residual = words[bias:][:1] == ["add"]
        match words[bias + residual :]:
            case []:
                return cls(bias, residual)
            case ["relu"]:
                return cls(bias, residual, RELU)
            case ["clip", low, high]:
                try:
                    bounds = float(low), float(high)
                except ValueError:
                    raise problem from None
                if bounds[0] < bounds[1]:
                    return cls(bias, residual, bounds)
        raise problem

    @property
    def words(self) -> list[str]:
        words = ["bias"] * self.bias + ["add"] * self.residual
        if self.clip is not None:
            words += ["relu"] if self.clip == RELU else ["clip", *map(repr, self.clip)]
        return words

    @property
    def field(self) -> str:
        return f"|e+{join(self.words)}" if self.words else ""

    @property
    def label(self) -> str:
        return "".join(f"+{word}" for word in self.words if word.isalpha() and word != "inf")

    @property
    def details(self) -> list[str]:
        """The bounds of a clip, which the label leaves out."""
        if self.clip is None or self.clip == RELU:
            return []
        return ["..".join(repr(bound).removesuffix(".0") for bound in self.clip)]

    def apply(
        self, result: np.ndarray, tensors: Mapping[str, np.ndarray], bias_shape: tuple[int, ...]
    ) -> np.ndarray:
        if self.bias:
            result = result + tensors["bias"].reshape(bias_shape)
        if self.residual:
            result = result + tensors["residual"]
        return result if self.clip is None else np.clip(result, *self.clip)

    def onnx_nodes(self, biased: str) -> list[OnnxNode]:
        """The nodes that follow the tensor `biased`, to which the bias is already added."""
        nodes = [OnnxNode("Add", (biased, "residual"), "summed")] if self.residual else []
        last = nodes[-1].output if nodes else biased
        if self.clip == RELU:
            nodes.append(OnnxNode("Relu", (last,), "clipped"))
        elif self.clip is not None:
            nodes.append(OnnxNode("Clip", (last, *self.clip), "clipped"))
        return nodes
