"""Describes a formula over strided views. It also stands for slices, transposes and broadcasts."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from autosched.errors import InputError
from autosched.workloads.base import Workload
from autosched.workloads.elements import TYPE_WORDS, as_numbers, read_types, types_field
from autosched.workloads.fields import Fields, join, quote
from autosched.workloads.formula import FUNCTIONS, UNARY, Step
from autosched.workloads.tensor import FLOAT32, INT8, LARGEST_FLOAT32, UINT8, DType, Shape, Tensor
from autosched.workloads.view import View, read_view

MOST_AXES = 16
_MOST_LABEL_FUNCTIONS = 4
_BYTE_SPREAD = 64  # Samples that end as bytes grow by this factor, so as to span many steps.
_NEAR_TIE = 1e-5  # Errors of float32 can carry a value over a tie that is within this share.


@dataclass(frozen=True)
class Elementwise(Workload):
    """Computes in float32, whatever the types of its tensors."""

    op = "elementwise"
    line_prefix = "elementwise_float"
    memory_bound = True

    shape: Shape
    views: tuple[View, ...]
    steps: tuple[Step, ...] = ()  # The last is the result. With none, it is a copy.
    output_type: DType = FLOAT32
    literals: tuple[float, ...] = ()  # They are numbered after the views, and before the steps.
    further_results: tuple[int, ...] = ()  # The numbers of other values to store, in float32.

    def __post_init__(self) -> None:
        """Drops axes of one, and joins neighbours that every view walks as one."""
        axes: list[tuple[int, tuple[int, ...]]] = []
        for axis, extent in enumerate(self.shape):
            strides = tuple(view.strides[axis] for view in self.views)
            if axes and axes[-1][1] == tuple(stride * extent for stride in strides):
                axes[-1] = (axes[-1][0] * extent, strides)
            elif extent > 1:
                axes.append((extent, strides))
        axes = axes or [(1, (0,) * len(self.views))]
        views = (
            replace(view, strides=tuple(strides[number] for _, strides in axes))
            for number, view in enumerate(self.views)
        )
        object.__setattr__(self, "views", tuple(views))
        object.__setattr__(self, "shape", tuple(extent for extent, _ in axes))

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        shape = fields.some_numbers("o", "SIZES", most=MOST_AXES)
        views = _read_views(fields, shape)
        literals = _read_literals(fields)
        operand_count = len(views) + len(literals)
        steps = _read_steps(fields, operand_count)
        further = _read_further_results(fields, operand_count + len(steps))
        if operand_count > 1 and not steps:
            raise InputError("several operands need a formula; add one, as in f+add_0_1")
        *types, output_type = read_types(fields, (FLOAT32,) * (len(views) + 1), *TYPE_WORDS)
        typed = (replace(view, dtype=dtype) for view, dtype in zip(views, types, strict=True))
        formula = cls(shape, tuple(typed), tuple(steps), output_type, literals, further)
        if further and not formula.is_float32:
            raise InputError("a kernel with several results is in float32; remove field 't'")
        return formula

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {f"x{n}": Tensor.flat(view.size, view.dtype) for n, view in enumerate(self.views)}

    @property
    def output(self) -> Tensor:
        return Tensor(self.shape, self.output_type)

    @property
    def further_outputs(self) -> dict[str, Tensor]:
        return {f"y{n}": self.output for n, _ in enumerate(self.further_results, start=1)}

    @property
    def output_shape(self) -> Shape:
        return self.shape

    @property
    def flops(self) -> int:
        return math.prod(self.shape) * max(1, len(self.steps))

    @property
    def sizes(self) -> tuple[int, ...]:
        return math.prod(self.shape), self.shape[-1], len(self.views), 1 + len(self.steps)

    @property
    def line(self) -> str:
        parts = [self.line_prefix, f"o+{join(self.shape)}"]
        parts += (f"x{n}+{view.words}" for n, view in enumerate(self.views))
        if self.literals:
            parts.append(f"c+{join(self.literals)}")
        if self.steps:
            parts.append("f+" + join(join((name, *arguments)) for name, arguments in self.steps))
        if self.further_results:
            parts.append(f"y+{join(self.further_results)}")
        types = [*(view.dtype for view in self.views), self.output_type]
        return "|".join(parts) + ("" if self.is_float32 else types_field(types))

    @property
    def label(self) -> str:
        names = list(dict.fromkeys(name for name, _ in self.steps)) or ["copy"]
        if len(names) > _MOST_LABEL_FUNCTIONS:
            names = [*names[:_MOST_LABEL_FUNCTIONS], ".."]
        return f"{','.join(names)} {'x'.join(map(str, self.shape))}"

    @property
    def details(self) -> list[str]:
        """Returns a digest of the line, unless the label says it all.

        It does for a copy of a whole buffer, and for one function of whole buffers in order.
        """
        whole = View(self.shape[0], 0, (1,))
        arguments = [arguments for _, arguments in self.steps] or [(0,)]
        in_order = arguments == [tuple(range(len(self.views)))]
        is_usual = in_order and set(self.views) == {whole} and self.is_float32
        return [] if is_usual and not (self.literals or self.further_results) else [self._digest]

    @property
    def has_library_kernel(self) -> bool:
        return False

    def sample_range(self) -> tuple[float, float]:
        """Returns bounds that keep clear of zero where a step would magnify rounding there."""
        touchy = any(name in ("div", "sqrt", "log") for name, _ in self.steps)
        return (0.5, 1.5) if touchy else (-1.0, 1.0)

    def sample(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        tensors = super().sample(rng)
        if self.output_type in (UINT8, INT8) and self.views[0].dtype == FLOAT32:
            tensors["x0"] *= _BYTE_SPREAD
        return tensors

    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        return self._values(tensors)[-1].copy()

    def further_references(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        values = self._values(tensors) if self.further_results else []
        numbered = zip(self.further_outputs, self.further_results, strict=True)
        return {name: values[number].copy() for name, number in numbered}

    def undecided(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        """Marks where a step rounds a near tie, and where a NaN has to become a byte."""
        rounded = [arguments[0] for function, arguments in self.steps if function == "round"]
        if not rounded and self.output_type not in (UINT8, INT8):
            return super().undecided(tensors)
        values = self._values(tensors)
        mask = np.isnan(values[-1])
        for number in rounded:
            ties = np.floor(values[number]) + 0.5
            mask |= np.isclose(values[number], ties, rtol=_NEAR_TIE, atol=_NEAR_TIE)
        return mask

    def _values(self, tensors: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Returns each operand and the result of each step, in float64."""
        values = [
            view.of(as_numbers(tensors[name]).astype(np.float64), self.shape)
            for name, view in zip(self.inputs, self.views, strict=True)
        ]
        values += (np.broadcast_to(number, self.shape) for number in self.literals)
        with np.errstate(all="ignore"):
            for function, arguments in self.steps:
                values.append(FUNCTIONS[function](*(values[number] for number in arguments)))
        return values


def _read_views(fields: Fields, shape: Shape) -> list[View]:
    """Reads the fields x0, x1 and so on, of which the first must be there."""
    views: list[View] = []
    while not views or f"x{len(views)}" in fields:
        views.append(read_view(fields, f"x{len(views)}", shape))
    return views


def _read_literals(fields: Fields) -> tuple[float, ...]:
    with suppress(ValueError):
        literals = tuple(map(float, fields.words("c")))
        if all(abs(number) <= LARGEST_FLOAT32 for number in literals):
            return literals
    raise InputError("field 'c' should list finite float32 numbers, as in c+0.0_6.0")


def _read_further_results(fields: Fields, value_count: int) -> tuple[int, ...]:
    words = fields.words("y")
    if set(words) - set(map(str, range(value_count))):
        raise InputError("field 'y' should list the numbers of operands or of steps, as in y+2")
    return tuple(map(int, words))


def _read_steps(fields: Fields, operand_count: int) -> list[Step]:
    words = fields.words("f")
    steps: list[Step] = []
    while words:
        function, *words = words
        count = 1 if function in UNARY else 2
        arguments, words = words[:count], words[count:]
        known = [str(number) for number in range(operand_count + len(steps))]
        if function not in FUNCTIONS or len(arguments) < count or set(arguments) - set(known):
            raise InputError(
                f"cannot read the step {quote(join([function, *arguments]))}; write one of "
                f"{', '.join(FUNCTIONS)}, then the numbers of operands or of earlier steps"
            )
        steps.append((function, tuple(map(int, arguments))))
    return steps
