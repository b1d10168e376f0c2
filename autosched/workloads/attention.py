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
from autosched.workloads.view import View, read_view, row_major

FACTORS = ("queries", "keys", "values")
STORED = (*FACTORS, "output")
# A mask of the first kind is added to the scores. One of the second takes their place, where it
# is not NaN.
MASK_KINDS = ADDS, REPLACES = "add", "set"

_MOST_HEAD_AXES = 8
_SAMPLE_SHARPNESS = 8  # A few keys then decide each result, so that a wrong weight shows.
_SAMPLE_MASKED_SHARE = 0.25


@dataclass(frozen=True)
class Mask:
    kind: str
    view: View


@dataclass(frozen=True, kw_only=True)
class Attention(Workload):
    """Computes `softmax(scale * queries @ keys.T + masks) @ values` for each head.

    Every tensor lies where a model has it. Its view has a stride for each axis of the heads, and
    then one for the rows, whose own elements are side by side. Heads that share keys have a stride
    of zero there.
    """

    op = "attention"
    line_prefix = "attention_float"

    heads: Shape
    rows: int
    depth: int
    length: int
    value_columns: int
    views: tuple[View, ...] = ()  # One for each of STORED. With none, each is row-major.
    masks: tuple[Mask, ...] = ()
    clears_nan: bool = False  # Whether a row whose softmax is NaN gives zeros.

    def __post_init__(self) -> None:
        if not self.views:
            object.__setattr__(self, "views", tuple(map(self._plain_view, STORED)))

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        count, rows, depth, length, columns = fields.numbers("s", "HEADS_M_D_N_E")
        heads = fields.some_numbers("n", "SIZE", most=_MOST_HEAD_AXES) if "n" in fields else [count]
        if math.prod(heads) != count:
            raise InputError(f"the sizes of field 'n' must multiply to {count} heads; correct them")
        plain = cls(
            heads=tuple(heads), rows=rows, depth=depth, length=length, value_columns=columns
        )

        def view_of(key: str, name: str) -> View:
            *lead, width = plain.shape_of(name)
            return read_view(fields, key, tuple(lead), width)

        views = [view_of(n[0], n) if n[0] in fields else plain.view(n) for n in STORED]
        _expect_each_written_once(views[-1], plain.shape_of("output"))
        masks: list[Mask] = []
        while kinds := [kind for kind in MASK_KINDS if f"{kind}{len(masks)}" in fields]:
            masks.append(Mask(kinds[0], view_of(f"{kinds[0]}{len(masks)}", "mask")))
        types = read_types(fields, (cls.dtype,) * len(STORED), cls.dtype, FLOAT32)
        return replace(
            plain,
            views=tuple(replace(v, dtype=t) for v, t in zip(views, types, strict=True)),
            masks=tuple(masks),
            clears_nan="nan" in fields and bool(fields.choice("nan", ("zero",))),
        )

    def shape_of(self, name: str) -> Shape:
        """Returns the shape that a view of STORED, or that of a mask, stands for."""
        matrices = {
            "queries": (self.rows, self.depth),
            "keys": (self.length, self.depth),
            "values": (self.length, self.value_columns),
            "output": (self.rows, self.value_columns),
        }
        return *self.heads, *matrices.get(name, (self.rows, self.length))

    def view(self, name: str) -> View:
        masks = (mask.view for mask in self.masks)
        return dict(zip((*STORED, *self.mask_names), (*self.views, *masks), strict=True))[name]

    def _plain_view(self, name: str) -> View:
        shape = self.shape_of(name)
        return View(math.prod(shape), 0, tuple(row_major(shape)[:-1]), self.dtype)

    def storing(self, name: str) -> Self:
        """Returns it with this tensor in its own type, and no longer in float32."""
        pairs = zip(STORED, self.views, strict=True)
        views = (replace(view, dtype=self.dtype) if own == name else view for own, view in pairs)
        return replace(self, views=tuple(views))

    @property
    def float_tensors(self) -> list[str]:
        """Returns those of STORED that are float32, although its own type is another."""
        return [name for name in STORED if self.view(name).dtype != self.dtype]

    @property
    def mask_names(self) -> list[str]:
        return [f"mask{number}" for number in range(len(self.masks))]

    @property
    def scores(self) -> BatchMatmul:
        return BatchMatmul(math.prod(self.heads), self.rows, self.depth, self.length)

    @property
    def inputs(self) -> dict[str, Tensor]:
        tensors = {name: self._buffer(name) for name in (*FACTORS, *self.mask_names)}
        return tensors | {"scale": Tensor.flat(1, FLOAT32)}

    @property
    def output_shape(self) -> Shape:
        return self.output.shape

    @property
    def output(self) -> Tensor:
        return self._buffer("output")

    def _buffer(self, name: str) -> Tensor:
        return Tensor.flat(self.view(name).size, self.view(name).dtype)

    @property
    def flops(self) -> int:
        return 2 * self.scores.output.size * (self.depth + self.value_columns)

    @property
    def sizes(self) -> tuple[int, ...]:
        return *self.scores.sizes, self.value_columns

    @property
    def tensor_bytes(self) -> int:
        """Returns them with one head's scores, which the reference holds whole."""
        return super().tensor_bytes + self.rows * self.length * FLOAT32.itemsize

    @property
    def base_op(self) -> Self:
        return replace(self, heads=(math.prod(self.heads),), views=(), masks=(), clears_nan=False)

    @property
    def line(self) -> str:
        fields = [self.line_prefix, f"s+{join(self.sizes)}"]
        if len(self.heads) > 1:
            fields.append(f"n+{join(self.heads)}")
        for name, view in zip(STORED, self.views, strict=True):
            if view.words != self._plain_view(name).words:
                fields.append(f"{name[0]}+{view.words}")
        fields += (f"{mask.kind}{n}+{mask.view.words}" for n, mask in enumerate(self.masks))
        if self.clears_nan:
            fields.append("nan+zero")
        types = types_field(view.dtype for view in self.views) if self.float_tensors else ""
        return "|".join(fields) + types

    @property
    def label(self) -> str:
        heads, rows, depth, length, columns = self.sizes
        return f"attention {rows}x{depth}>{length}>{columns} n{heads}"

    @property
    def details(self) -> list[str]:
        return [] if self == self.base_op else [self._digest]

    @property
    def has_library_kernel(self) -> bool:
        return False

    def sample(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Returns factors that its own type holds exactly, and masks that hide some keys."""
        tensors = super().sample(rng)
        for name in set(self.float_tensors).intersection(FACTORS):
            tensors[name] = as_numbers(as_elements(tensors[name], self.dtype))
        tensors["scale"][:] = _SAMPLE_SHARPNESS / math.sqrt(self.depth)
        for name, mask in zip(self.mask_names, self.masks, strict=True):
            hidden = rng.random(tensors[name].shape) < _SAMPLE_MASKED_SHARE
            # Two such masks must not add up to minus infinity.
            tensors[name][hidden] = np.finfo(np.float32).min / len(self.masks)
            if mask.kind == REPLACES:
                tensors[name][~hidden] = np.nan
        return tensors

    def strided(self, name: str, buffer: np.ndarray) -> np.ndarray:
        """Returns a tensor's buffer as a matrix for each head, in the same memory."""
        view = self.view(name)
        return replace(view, strides=(*view.strides, 1)).of(buffer, self.shape_of(name))

    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        queries, keys, values, *masks = (
            self.strided(name, as_numbers(tensors[name]).astype(np.float64))
            for name in (*FACTORS, *self.mask_names)
        )
        results = np.empty(self.output_shape)
        for head in np.ndindex(self.heads):
            scores = tensors["scale"] * (queries[head] @ keys[head].T)
            for mask, terms in zip(self.masks, masks, strict=True):
                replaced = np.where(np.isnan(terms[head]), scores, terms[head])
                scores = scores + terms[head] if mask.kind == ADDS else replaced
            # SciPy has a softmax, but a batch's timer loads this file with NumPy alone.
            with np.errstate(invalid="ignore"):
                powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
            shares = powers / powers.sum(axis=-1, keepdims=True)
            shares = np.nan_to_num(shares) if self.clears_nan else shares
            self.strided("output", results)[head] = shares @ values[head]
        return results


def _expect_each_written_once(view: View, shape: Shape) -> None:
    covered = shape[-1]
    for stride, extent in sorted(zip(view.strides, shape, strict=False)):
        covered *= extent if stride == covered else 1
    if not covered == view.size == math.prod(shape):
        raise InputError("field 'o' must reach each element of the output once; correct it")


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
