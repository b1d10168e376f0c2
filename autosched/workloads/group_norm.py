"""Describes group normalization. With a group for each channel, it is instance normalization."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from autosched.errors import InputError
from autosched.workloads.epilogue import Epilogue
from autosched.workloads.fields import Fields, join
from autosched.workloads.images import ScaledImageWorkload

_USUAL_EPSILON = 1e-5
_FLOPS_PER_ELEMENT = 6


@dataclass(frozen=True, kw_only=True)
class GroupNorm(ScaledImageWorkload):
    op = "group_norm"
    line_prefix = "group_norm_float"

    groups: int
    epsilon: float = _USUAL_EPSILON

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.channels % self.groups:
            raise InputError(f"{self.groups} groups do not divide {self.channels} channels")
        if not 0 <= self.epsilon <= 1:
            raise InputError("field 'eps' should be a number from 0 to 1, as in eps+1e-05")
        # ONNX holds it in float32, whose shortest spelling is the one that its author wrote.
        object.__setattr__(self, "epsilon", float(str(np.float32(self.epsilon))))

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        images = cls._read_images(fields)
        (groups,) = fields.numbers("g", "GROUPS")
        epsilon = _read_epsilon(fields)
        return cls(**images, groups=groups, epsilon=epsilon, epilogue=Epilogue.from_fields(fields))

    @property
    def flops(self) -> int:
        return _FLOPS_PER_ELEMENT * self.output.size

    @property
    def sizes(self) -> tuple[int, ...]:
        return *self.output_shape, self.groups

    @property
    def line(self) -> str:
        epsilon = "" if self.epsilon == _USUAL_EPSILON else f"|eps+{self.epsilon!r}"
        return self._line(f"|g+{self.groups}{epsilon}") + self.epilogue.field

    @property
    def label(self) -> str:
        return f"group norm {self._images_label} g{self.groups} {self.epilogue.label}".strip()

    @property
    def details(self) -> list[str]:
        epsilon = [] if self.epsilon == _USUAL_EPSILON else [f"eps{self.epsilon!r}"]
        return [*epsilon, *super().details]

    def sample(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Gives each channel a mean of its own, so that a mix-up of channels stands out."""
        tensors = super().sample(rng)
        tensors["data"] += rng.random((self.batch, self.channels, 1, 1), dtype=np.float32)
        return tensors

    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        groups = tensors["data"].astype(np.float64).reshape(self.batch, self.groups, -1)
        centred = groups - groups.mean(axis=2, keepdims=True)
        spread = np.sqrt(groups.var(axis=2, keepdims=True) + self.epsilon)
        return self._finished((centred / spread).reshape(self.output_shape), tensors)


def _read_epsilon(fields: Fields) -> float:
    """Reads the optional field `eps`. What is no number becomes NaN, which no workload takes."""
    if "eps" not in fields:
        return _USUAL_EPSILON
    try:
        return float(join(fields.words("eps")))
    except ValueError:
        return math.nan
