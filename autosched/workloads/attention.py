"""Describes attention: a product, a softmax and a second product, as one kernel."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from autosched.errors import InputError
from autosched.workloads.base import Workload
from autosched.workloads.elements import (
    BFLOAT16_STEP,
    as_elements,
    as_numbers,
    read_types,
    types_field,
)
from autosched.workloads.fields import Fields, join
from autosched.workloads.matmul import BatchMatmul
from autosched.workloads.tensor import BFLOAT16, FLOAT32, Shape, Tensor

_FACTORS = ("queries", "keys", "values")
_STORED = (*_FACTORS, "output")
_SAMPLE_SHARPNESS = 8  # A few keys then decide each result, so that a wrong weight shows.
_SAMPLE_MASKED_SHARE = 0.25


@dataclass(frozen=True, kw_only=True)
class Attention(Workload):
    """Computes `softmax(scale * queries @ keys + mask) @ values` for each of a batch of heads."""

    op = "attention"
    line_prefix = "attention_float"

    scores: BatchMatmul
    value_columns: int
    # Neighbouring heads share a mask evenly. Each mask has one row, or one for each query.
    masks: int = 0
    mask_rows: int = 0
    # These of the factors and the output are float32, although its own type is another.
    float_tensors: frozenset[str] = frozenset()

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        batch, rows, depth = fields.numbers("q", "B_M_D")
        keys, values = fields.numbers("k", "B_D_N"), fields.numbers("v", "B_N_E")
        length, columns = keys[-1], values[-1]
        if (keys, values) != ((batch, depth, length), (batch, length, columns)):
            raise InputError(
                f"the shapes do not follow from q, which needs k+{join((batch, depth, length))} "
                f"and v+{join((batch, length, columns))}; correct one or the other"
            )
        masks, mask_rows = fields.numbers("m", "MASKS_ROWS") if "m" in fields else (0, 0)
        if masks and (batch % masks or mask_rows not in (1, rows)):
            raise InputError(
                f"field 'm' should have a count of masks that divides {batch}, "
                f"and then 1 or {rows} rows"
            )
        types = read_types(fields, (cls.dtype,) * len(_STORED), cls.dtype, FLOAT32)
        floats = (name for name, dtype in zip(_STORED, types, strict=True) if dtype != cls.dtype)
        return cls(
            scores=BatchMatmul(batch, rows, depth, length),
            value_columns=columns,
            masks=masks,
            mask_rows=mask_rows,
            float_tensors=frozenset(floats),
        )

    @classmethod
    def of(cls, scores: BatchMatmul, value_columns: int, masks: int, mask_rows: int) -> Self:
        """Returns the attention with its tensors still in float32."""
        return cls(
            scores=scores,
            value_columns=value_columns,
            masks=masks,
            mask_rows=mask_rows,
            float_tensors=frozenset(() if cls.dtype == FLOAT32 else _STORED),
        )

    def storing(self, name: str) -> Self:
        """Returns it with this tensor in its own type, and no longer in float32."""
        return replace(self, float_tensors=self.float_tensors - {name})

    @property
    def inputs(self) -> dict[str, Tensor]:
        batch, rows, depth, length = self.scores.sizes
        tensors = {
            "queries": self._stored("queries", batch, rows, depth),
            "keys": self._stored("keys", batch, depth, length),
            "values": self._stored("values", batch, length, self.value_columns),
            "scale": Tensor.flat(1, FLOAT32),
        }
        if self.masks:
            tensors["mask"] = Tensor((self.masks, self.mask_rows, length), FLOAT32)
        return tensors

    @property
    def output_shape(self) -> Shape:
        return self.scores.batch, self.scores.rows, self.value_columns

    @property
    def output(self) -> Tensor:
        return self._stored("output", *self.output_shape)

    def _stored(self, name: str, *shape: int) -> Tensor:
        return Tensor(shape, FLOAT32 if name in self.float_tensors else self.dtype)

    @property
    def flops(self) -> int:
        return 2 * self.scores.output.size * (self.scores.depth + self.value_columns)

    @property
    def sizes(self) -> tuple[int, ...]:
        return *self.scores.sizes, self.value_columns

    @property
    def tensor_bytes(self) -> int:
        """Returns them with one head's scores, which the reference holds whole."""
        return super().tensor_bytes + self.scores.output.nbytes // self.scores.batch

    @property
    def base_op(self) -> Self:
        return type(self)(scores=self.scores, value_columns=self.value_columns)

    @property
    def line(self) -> str:
        factors = {name[0]: self.inputs[name] for name in _FACTORS}
        fields = "".join(f"|{key}+{join(tensor.shape)}" for key, tensor in factors.items())
        if self.masks:
            fields += f"|m+{join((self.masks, self.mask_rows))}"
        if self.float_tensors:
            fields += types_field(tensor.dtype for tensor in (*factors.values(), self.output))
        return self.line_prefix + fields

    @property
    def label(self) -> str:
        batch, rows, depth, length = self.scores.sizes
        return f"attention {rows}x{depth}>{length}>{self.value_columns} n{batch}"

    @property
    def details(self) -> list[str]:
        mask = [f"mask {self.masks}x{self.mask_rows}"] if self.masks else []
        floats = [f"float {','.join(sorted(self.float_tensors))}"] if self.float_tensors else []
        return [*mask, *floats]

    @property
    def has_library_kernel(self) -> bool:
        return False

    def sample(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Returns factors that its own type holds exactly, and masks that hide some keys."""
        tensors = super().sample(rng)
        for name in self.float_tensors.intersection(_FACTORS):
            tensors[name] = as_numbers(as_elements(tensors[name], self.dtype))
        tensors["scale"][:] = _SAMPLE_SHARPNESS / math.sqrt(self.scores.depth)
        if self.masks:
            hidden = rng.random(tensors["mask"].shape) < _SAMPLE_MASKED_SHARE
            tensors["mask"][hidden] = np.finfo(np.float32).min
        return tensors

    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        queries, keys, values = (as_numbers(tensors[name]).astype(np.float64) for name in _FACTORS)
        results = np.empty(self.output_shape)
        for head in range(self.scores.batch):
            scores = tensors["scale"] * (queries[head] @ keys[head])
            if self.masks:
                scores += tensors["mask"][head * self.masks // self.scores.batch]
            # SciPy has a softmax, but a batch's timer loads this file with NumPy alone.
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            results[head] = weights @ values[head] / weights.sum(axis=-1, keepdims=True)
        return results


@dataclass(frozen=True, kw_only=True)
class Bfloat16Attention(Attention):
    """The factors of both products are rounded to BF16. The scores and the sums are float32."""

    line_prefix = "attention_bfloat16"
    dtype = BFLOAT16

    @property
    def label(self) -> str:
        return f"{self.precision} {super().label}"

    def inner_step(self, tensors: Mapping[str, np.ndarray]) -> float:
        return BFLOAT16_STEP / 2 * float(np.abs(as_numbers(tensors["values"])).max())
