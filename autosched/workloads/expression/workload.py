"""Describes any operator as stages of index expressions. Its line is its whole definition."""

import base64
import io
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from autosched.errors import InputError
from autosched.workloads.base import Workload
from autosched.workloads.elements import PRECISIONS, as_elements, as_numbers
from autosched.workloads.expression.checks import check_stages
from autosched.workloads.expression.evaluate import results_of
from autosched.workloads.expression.terms import (
    DIVISIONS,
    TYPE_NAMES,
    TYPES,
    Call,
    Load,
    Stage,
    operations_of,
    parts_of,
)
from autosched.workloads.expression.text import parse_stages, stage_text
from autosched.workloads.fields import Fields, join
from autosched.workloads.tensor import FLOAT32, Shape, Tensor

MOST_CHARACTERS = 10_000
_MOST_GIVEN_BYTES = 64 * 2**20
_SMALL_INTEGERS = 16
_NEED_POSITIVE = {"log", "log2", "log10", "sqrt", "rsqrt", "pow"}
_SIZE = re.compile(r"(?<![a-z0-9])[0-9]+")


@dataclass(frozen=True, eq=False)
class Expression(Workload):
    op = "expression"
    line_prefix = "expression"

    tensors: Mapping[str, Tensor]  # Inputs are `x0` and on, outputs `y0`, and the others `t0`.
    stages: tuple[Stage, ...]
    given: str = field(default="", repr=False)  # A user's inputs, encoded. They are not in `line`.

    def __post_init__(self) -> None:
        check_stages(self.stages, self.tensors)
        if len(self.line) > MOST_CHARACTERS:
            raise InputError(f"its definition is over {MOST_CHARACTERS:,} characters; split it")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and other.line == self.line

    def __hash__(self) -> int:
        return hash(self.line)

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        text = join(fields.words("f"))
        if len(text) > MOST_CHARACTERS:
            raise InputError(f"field 'f' is over {MOST_CHARACTERS:,} characters; split it")
        tensors = {name: _declared(name, fields.words(name)) for name in fields.unread}
        return cls(tensors, parse_stages(text, tensors))

    @cached_property
    def line(self) -> str:
        declared = (
            f"{name}+{join([TYPE_NAMES[tensor.dtype], *tensor.shape])}"
            for kind in "xty"
            for name, tensor in self._named(kind).items()
        )
        return "|".join(
            [self.line_prefix, *declared, f"f+{';'.join(map(stage_text, self.stages))}"]
        )

    def _named(self, kind: str) -> dict[str, Tensor]:
        names = (name for name in self.tensors if name.startswith(kind))
        return {name: self.tensors[name] for name in sorted(names, key=lambda name: int(name[1:]))}

    @cached_property
    def heaviest(self) -> Stage:
        return max(self.stages, key=operation_count)

    @property
    def label(self) -> str:
        stage = self.heaviest
        label = "x".join(map(str, stage.shape)) or "scalar"
        if not stage.reduced:
            return f"map {label}"
        kind = "reduce" if stage.summand is None else "sum"
        return f"{kind} {label} over {'x'.join(map(str, stage.reduced))}"

    @property
    def details(self) -> list[str]:
        return [self._digest]

    @cached_property
    def flops(self) -> int:
        return sum(map(operation_count, self.stages))

    @cached_property
    def memory_bound(self) -> bool:  # type: ignore[override]
        return self.flops <= self.tensor_bytes

    @property
    def inputs(self) -> dict[str, Tensor]:
        return self._named("x")

    @property
    def outputs(self) -> dict[str, Tensor]:
        return self._named("y")

    @property
    def output(self) -> Tensor:
        return self.tensors["y0"]

    @property
    def further_outputs(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.outputs.items() if name != "y0"}

    @property
    def output_shape(self) -> Shape:
        return self.output.shape

    @property
    def activation_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def precision(self) -> str:
        """Returns `float32` for any types, since no INT8 or BF16 instruction is chosen for it."""
        return PRECISIONS[FLOAT32]

    @property
    def has_library_kernel(self) -> bool:
        return False

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.heaviest.axes.values())

    @cached_property
    def _without_sizes(self) -> tuple[str, str]:
        return _SIZE.sub("", self.line), self.heaviest.name

    def distance(self, other: Workload) -> float:
        is_alike = isinstance(other, Expression) and other._without_sizes == self._without_sizes
        return super().distance(other) if is_alike else math.inf

    def reference(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        return self.evaluate(tensors)["y0"]

    def evaluate(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns every tensor by NumPy, which is slow for a long reduction."""
        known = {name: as_numbers(array) for name, array in inputs.items()}
        for stage in self.stages:
            known |= results_of(stage, known, self.tensors)
        return known

    def checked_on(self, inputs: Mapping[str, np.ndarray]) -> Self:
        """Returns the same workload, whose candidates are checked and timed on these inputs."""
        if sum(array.nbytes for array in inputs.values()) > _MOST_GIVEN_BYTES:
            raise InputError(
                f"the inputs of {self.name} take over {_MOST_GIVEN_BYTES >> 20} MiB; "
                "leave them out, and random ones are used"
            )
        packed = io.BytesIO()
        np.savez(packed, allow_pickle=False, **inputs)
        return replace(self, given=base64.b64encode(packed.getvalue()).decode())

    def sample_range(self) -> tuple[float, float]:
        parts = (part for stage in self.stages for part in stage.parts)
        functions = {part.function for part in parts if isinstance(part, Call)}
        return (0.1, 1.0) if functions & _NEED_POSITIVE else (-1.0, 1.0)

    def sample(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        if self.given:
            return dict(np.load(io.BytesIO(base64.b64decode(self.given)), allow_pickle=False))
        tensors = {}
        for name, tensor in self.inputs.items():
            if "float" in TYPE_NAMES[tensor.dtype]:
                numbers = rng.uniform(*self.sample_range(), tensor.shape)
                tensors[name] = as_elements(numbers, tensor.dtype)
            else:
                bound = 2 if tensor.dtype.name == "bool" else self._integer_bound(name)
                least = int(bound > 1 and self._divides_by(name))
                tensors[name] = rng.integers(least, bound, tensor.shape).astype(tensor.dtype.name)
        return tensors

    def _divides_by(self, name: str) -> bool:
        calls = (part for stage in self.stages for part in stage.parts if isinstance(part, Call))
        divisors = (call.operands[1] for call in calls if call.function in DIVISIONS)
        parts = (part for divisor in divisors for part in parts_of(divisor))
        return any(isinstance(part, Load) and part.tensor == name for part in parts)

    def _integer_bound(self, name: str) -> int:
        """Returns a bound that keeps an input's values inside any axis that they index."""
        derived = {name}
        for stage in self.stages:
            if any(load.tensor in derived for load in stage.loads):
                derived.update(n for n in stage.results if "int" in self.tensors[n].dtype.name)
        sizes = [
            size
            for stage in self.stages
            for load in stage.loads
            for index, size in zip(load.indices, self.tensors[load.tensor].shape, strict=True)
            if any(isinstance(part, Load) and part.tensor in derived for part in parts_of(index))
        ]
        most = np.iinfo(self.tensors[name].dtype.name).max
        return min(*sizes, most) if sizes else _SMALL_INTEGERS


def operation_count(stage: Stage) -> int:
    each = sum(len(operations_of(value)) for value in stage.values)
    return max(1, each) * stage.steps


def _declared(name: str, words: list[str]) -> Tensor:
    type_name, *sizes = words
    if type_name not in TYPES or not all(re.fullmatch("[1-9][0-9]{0,11}", size) for size in sizes):
        raise InputError(
            f"field {name[:20]!r} should be a type and sizes, as in x0+float32_8_64; "
            f"the types are {', '.join(TYPES)}"
        )
    return Tensor(tuple(map(int, sizes)), TYPES[type_name])
